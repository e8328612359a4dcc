import itertools

import pytest
import torch
import transformers
from hypothesis import assume, given
from hypothesis import strategies as st

from jaxlm.config import ScheduleConfig
from jaxlm.optimizers.schedule import Schedule


def rates(build, steps):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.5)
    scheduler, found = build(optimizer), []
    for _ in range(steps):
        found.append(scheduler.get_last_lr()[0])
        optimizer.step()
        scheduler.step()
    return found


def ours(steps, **settings):
    return [*map(Schedule(ScheduleConfig(**settings), 0.5, steps), range(steps))]


@given(st.integers(3, 60), st.floats(0.01, 0.49), st.floats(1, 100), st.floats(1, 1e5), st.booleans(), st.booleans())
def test_one_cycle_is_torchs(steps, pct_start, div_factor, final_div_factor, three_phase, linear):
    assume(pct_start * steps != 1)  # where torch divides by zero
    shared = {"pct_start": pct_start, "div_factor": div_factor, "final_div_factor": final_div_factor}
    shared["three_phase"] = three_phase
    theirs = {"total_steps": steps, "anneal_strategy": "linear" if linear else "cos", "cycle_momentum": False}
    expected = rates(lambda optimizer: torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.5, **theirs, **shared), steps)
    assert ours(steps, kind="one_cycle", shape="linear" if linear else "auto", **shared) == pytest.approx(expected)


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
    def build(optimizer):
        options = {"num_stable_steps": stable, "decay_type": decay_type, "min_lr_ratio": 0.3}
        return transformers.get_wsd_schedule(optimizer, 10, 30 - stable, **options)

    rise = [0.05 * step for step in range(1, 11)]  # transformers starts at 0, and wastes a step
    assert ours(40, warmup=warmup, final_ratio=0.3, **settings) == pytest.approx(rise + rates(build, 40)[10:])


@pytest.mark.parametrize(("steps", "warmup"), [(200, 100), (199, 19), (5, 0), (1, 0)])
def test_warm_up_shrinks_in_a_run_too_short_for_it(steps, warmup):
    assert Schedule(ScheduleConfig(warmup=100), 0.5, steps).warmup == warmup
    assert max(ours(steps, warmup=100)) == 0.5


@given(st.integers(1, 12), st.sampled_from(["cosine", "wsd", "one_cycle"]), st.sampled_from([0.1, 0.25, 0.5, 0.99]))
def test_the_shortest_runs_have_a_usable_rate(steps, kind, fraction):
    assert all(0 < rate <= 0.5 for rate in ours(steps, kind=kind, warmup=fraction, decay=fraction, pct_start=fraction))


@given(
    kind=st.sampled_from(["cosine", "linear", "wsd"]),
    warmup=st.sampled_from([0, 0.05, 20]),
    more=st.integers(400, 2000),
    again=st.integers(1, 30),
)
def test_an_extended_run_warms_up_again_and_joins_the_new_schedule(kind, warmup, more, again):
    settings = ScheduleConfig(kind=kind, warmup=warmup, final_ratio=0)
    first, plain = Schedule(settings, 0.5, 100), Schedule(settings, 0.5, 100 + more)
    longer = plain.after(first, 100)
    found = [first(99), *map(longer, range(100, 100 + more))]
    assert max(after - before for before, after in itertools.pairwise(found)) <= 0.5 / 20
    assert found[-more // 2 :] == [plain(step) for step in range(100, 100 + more)][-more // 2 :]
    resumed = plain.after(longer, 100 + again)
    assert [resumed(step) for step in range(100 + again, 300)] == [longer(step) for step in range(100 + again, 300)]


def test_a_run_that_is_extended_at_its_peak_needs_no_warm_up():
    settings = ScheduleConfig(kind="wsd", warmup=10)
    assert Schedule(settings, 0.5, 400).after(Schedule(settings, 0.5, 100), 50).rewarm is None
