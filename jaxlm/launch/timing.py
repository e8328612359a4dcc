"""Times a few real steps on a state that is then thrown away."""

import contextlib
import dataclasses
import itertools
import logging
import statistics
import time
from collections.abc import Iterator

import jax
import numpy as np

from jaxlm.config import Config, updated
from jaxlm.console import LOGGERS, duration
from jaxlm.launch.build import build_run
from jaxlm.launch.plan.stages import plan_stages
from jaxlm.launch.settings.budget import end_at, estimate_seconds_spent, spend
from jaxlm.launch.settings.resolve import ResolvedRun
from jaxlm.parallel import hosts
from jaxlm.runs.folder import Description, persistent_config
from jaxlm.training.interrupts import Interrupts
from jaxlm.training.on_policy import OnPolicyDistillation
from jaxlm.training.out_of_memory import explain_out_of_memory
from jaxlm.training.run import Run
from jaxlm.training.trainer import Rollout, Trainer

log = logging.getLogger(__name__)

_WARM_STEPS = 2
_TIMED_STEPS = 5


def spend_minutes(resolved: ResolvedRun, interrupts: Interrupts, rival: Description | None) -> ResolvedRun:
    """With its minutes turned into steps. A start that was killed before its first checkpoint has done that already."""
    config, progress, run = resolved.config, resolved.progress, resolved.request.run
    minutes = config.train.minutes or 0
    starts = [rival, run.description() if run.is_run() and not (run.steps() or resolved.request.fresh) else None]
    recorded = next((one.config.train.steps for one in starts if one and _is_same_work(one.config, config)), 0)
    if not (total := hosts.broadcast(recorded)):
        seconds = time_steps(resolved, interrupts, _TIMED_STEPS)
        first = progress.step if progress.untouched else 0  # an import's steps were not this run's
        budget, stored = 60 * minutes, resolved.origin.stored
        if stored and stored.config.train.minutes and not progress.untouched:  # its steps so far had other costs
            budget, first = budget - estimate_seconds_spent(stored.config, progress), progress.step
        total = spend(config, budget, seconds[:1] * progress.stage + seconds, first)
        log.info("A step takes %s, so %s are %s steps.", duration(seconds[0]), duration(60 * minutes), f"{total:,}")
    cut = end_at(config, total)
    uncut = config.stages if len(cut.stages) < len(config.stages) else ()
    return dataclasses.replace(resolved, config=cut, uncut_stages=uncut)


def time_steps(resolved: ResolvedRun, interrupts: Interrupts, count: int) -> list[float]:
    """The seconds that a step takes in each stage from the current one on. All hosts get the first one's figures."""
    log.info("Timing %d steps. The data is opened and the step compiled for that.", count)
    config = updated(resolved.config, {"train.stop_at": None, "checkpoint.best_metric": None})
    if not config.stages:
        config = updated(config, {"train.epochs": None, "train.steps": resolved.progress.step + 1})
    with contextlib.ExitStack() as stack, _say_nothing():
        trial, stages = plan_stages(dataclasses.replace(resolved, config=config, pins=dict(resolved.pins)), stack)
        trainer = Trainer(stages, trial.objective, trial.request.code.optimizer)
        run, seconds = build_run(trial, trainer, interrupts), []
        for stage in stages:
            weights, run.stage = run.state.weights, stage
            for moment in jax.tree.leaves(run.state.optimizer):  # to make room for the stage's own
                moment.delete()
            with explain_out_of_memory(lambda: run.stage):
                run.state = trainer.steps[stage.index].make_state(weights)
                kinds = _list_kinds_of_step(trainer)
                seconds.append(sum(share * _time_step(run, trainer, rollout, count) for share, rollout in kinds))
    return [hosts.broadcast(max(round(1e5 * each), 1)) / 1e5 for each in seconds]


def _list_kinds_of_step(trainer: Trainer) -> list[tuple[float, Rollout | None]]:
    """Each with its share of the steps. A few steps in a row may all sample, or none."""
    if not isinstance(trainer.objective, OnPolicyDistillation):
        return [(1, trainer.rollout)]
    settings = trainer.objective.config
    always, never = (OnPolicyDistillation(dataclasses.replace(settings, on_policy=x)).rollout for x in (1, 0))
    return [(settings.on_policy, always), (1 - settings.on_policy, never)]


def _time_step(run: Run, trainer: Trainer, rollout: Rollout | None, count: int) -> float:
    laps = itertools.islice(_take_steps(run, trainer, rollout), _WARM_STEPS, _WARM_STEPS + count)
    return (statistics.mean if rollout else statistics.median)(laps)  # a rollout may take its time on some steps only


def _take_steps(run: Run, trainer: Trainer, rollout: Rollout | None) -> Iterator[float]:
    """Yields the seconds of each. They are all on the stage's next batch, at a rate of 0."""
    stage = run.stage
    position = stage.position(run.progress)
    rows = stage.corpus.batch(position + stage.local_rows.start, position + stage.local_rows.stop)
    while True:
        began = time.perf_counter()
        batch = jax.device_get(rollout(run, rows)) if rollout else rows
        run.forget_model()
        batch = stage.place(batch, run.step)
        run.state, metrics = trainer.step_for(run, batch)(run.state, batch, np.float32(0))
        jax.block_until_ready(metrics)
        run.progress = dataclasses.replace(run.progress, step=run.step + 1)
        yield time.perf_counter() - began


def _is_same_work(stored: Config, wanted: Config) -> bool:
    """The model's token ids and an adapter's tokens are settled later."""

    def describe(config: Config) -> object:
        model = dataclasses.replace(config.model, bos_token_id=None, eos_token_id=(), pad_token_id=None)
        return model, config.data, dataclasses.replace(config.train, steps=1), config.objective, config.parallel

    return describe(stored) == describe(persistent_config(wanted))


@contextlib.contextmanager
def _say_nothing() -> Iterator[None]:
    """The run itself will say all of it."""
    levels = [logger.level for logger in LOGGERS]
    try:
        for logger in LOGGERS:
            logger.setLevel(logging.ERROR)
        yield
    finally:
        for logger, level in zip(LOGGERS, levels, strict=True):
            logger.setLevel(level)
