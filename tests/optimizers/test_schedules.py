import itertools

import pytest
import torch
import transformers
from hypothesis import assume, given
from hypothesis import strategies as st
from torch.optim.lr_scheduler import OneCycleLR

from jaxlm.config import ScheduleConfig
from jaxlm.optimizers.schedule import Schedule


def torch_rates(make_scheduler, steps):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.5)
    scheduler = make_scheduler(optimizer)
    rates = []
    for _ in range(steps):
        rates.append(scheduler.get_last_lr()[0])
        optimizer.step()
        scheduler.step()
    return rates


def rates_of(schedule, start, stop):
    return [schedule(done) for done in range(start, stop)]


def our_rates(steps, **settings):
    return rates_of(Schedule(ScheduleConfig(**settings), 0.5, steps), 0, steps)


@given(st.integers(3, 60), st.floats(0.01, 0.49), st.floats(1, 100), st.floats(1, 1e5), st.booleans(), st.booleans())
def test_one_cycle_matches_torch(steps, pct_start, div_factor, final_div_factor, three_phase, linear):
    assume(pct_start * steps != 1)  # where torch divides by zero
    shared = {"pct_start": pct_start, "div_factor": div_factor, "final_div_factor": final_div_factor}
    shared["three_phase"] = three_phase
    theirs = {"total_steps": steps, "anneal_strategy": "linear" if linear else "cos", "cycle_momentum": False}
    expected = torch_rates(lambda optimizer: OneCycleLR(optimizer, 0.5, **theirs, **shared), steps)
    assert our_rates(steps, kind="one_cycle", shape="linear" if linear else "auto", **shared) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("settings", "stable", "decay_type"),
    [
        ({"kind": "cosine"}, 0, "cosine"),
        ({"kind": "linear"}, 0, "linear"),
        ({"kind": "constant"}, 30, "linear"),
        ({"kind": "wsd"}, 22, "linear"),
        ({"kind": "wsd", "decay": 5, "shape": "cosine"}, 25, "cosine"),
        ({"kind": "wsd", "decay": 500}, 0, "linear"),
    ],
)
@pytest.mark.parametrize("warmup", [10, 0.25])
def test_the_rate_rises_and_then_follows_transformers(settings, stable, decay_type, warmup):
    def make_scheduler(optimizer):
        options = {"num_stable_steps": stable, "decay_type": decay_type, "min_lr_ratio": 0.3}
        return transformers.get_wsd_schedule(optimizer, 10, 30 - stable, **options)

    rise = [0.05 * step for step in range(1, 11)]  # transformers starts at 0, and wastes a step
    expected = rise + torch_rates(make_scheduler, 40)[10:]
    assert our_rates(40, warmup=warmup, final_ratio=0.3, **settings) == pytest.approx(expected)


@pytest.mark.parametrize(("steps", "warmup"), [(200, 100), (199, 19), (5, 0), (1, 0)])
def test_warm_up_shrinks_in_a_run_too_short_for_it(steps, warmup):
    assert Schedule(ScheduleConfig(warmup=100), 0.5, steps).warmup == warmup
    assert max(our_rates(steps, warmup=100)) == 0.5


@given(st.integers(1, 12), st.sampled_from(["cosine", "wsd", "one_cycle"]), st.sampled_from([0.1, 0.25, 0.5, 0.99]))
def test_the_shortest_runs_have_a_usable_rate(steps, kind, fraction):
    rates = our_rates(steps, kind=kind, warmup=fraction, decay=fraction, pct_start=fraction)
    assert all(0 < rate <= 0.5 for rate in rates)


@given(
    kind=st.sampled_from(["cosine", "linear", "wsd"]),
    warmup=st.sampled_from([0, 0.05, 20]),
    steps=st.integers(500, 2100),
    resumed_at=st.integers(101, 130),
)
def test_an_extended_run_warms_up_again_and_joins_the_new_schedule(kind, warmup, steps, resumed_at):
    settings = ScheduleConfig(kind=kind, warmup=warmup, final_ratio=0)
    short = Schedule(settings, 0.5, 100)
    long = Schedule(settings, 0.5, steps)
    extended = long.after(short, 100)
    rates = [short(99), *rates_of(extended, 100, steps)]
    assert max(after - before for before, after in itertools.pairwise(rates)) <= 0.5 / 20
    halfway = (100 + steps) // 2
    assert rates_of(extended, halfway, steps) == rates_of(long, halfway, steps)
    resumed = long.after(extended, resumed_at)
    assert rates_of(resumed, resumed_at, 300) == rates_of(extended, resumed_at, 300)


def test_a_run_that_is_extended_at_its_peak_needs_no_warm_up():
    settings = ScheduleConfig(kind="wsd", warmup=10)
    long = Schedule(settings, 0.5, 400)
    extended = long.after(Schedule(settings, 0.5, 100), 50)
    assert extended.rewarm is None
    assert rates_of(extended, 50, 400) == rates_of(long, 50, 400)
