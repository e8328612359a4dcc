"""Times a few real steps, for `train.minutes` and `--time-steps`. The state that they train is thrown away."""

import contextlib
import dataclasses
import logging
import statistics
import time
from collections.abc import Iterator, Sequence

import jax
import numpy as np

from jaxlm.config import Config, updated
from jaxlm.console import LOGGERS, duration
from jaxlm.data.stream import UNLIMITED
from jaxlm.launch.build import build_run
from jaxlm.launch.length import estimate_seconds_spent, last_step_of_budget
from jaxlm.launch.plan import plan_run
from jaxlm.launch.resolve import ResolvedRun
from jaxlm.objectives.base import Rollout
from jaxlm.parallel import hosts
from jaxlm.runs.folder import Description, persistent_config
from jaxlm.training.interrupts import Interrupts
from jaxlm.training.out_of_memory import explain_out_of_memory
from jaxlm.training.run import Run
from jaxlm.training.trainer import Trainer

log = logging.getLogger(__name__)

_WARM_STEPS = 2
_TIMED_STEPS = 5
_TICKS_PER_SECOND = 1e5  # hosts exchange whole numbers


def resolve_minutes(
    resolved: ResolvedRun, interrupts: Interrupts, unsaved_starts: Sequence[Description]
) -> ResolvedRun:
    """Completes the settings of a run whose length is in minutes, by turning those into steps.

    If the same command was killed before its first checkpoint, its number of steps is used again.
    """
    earlier = [start.config for start in unsaved_starts if _takes_same_steps(start.config, resolved.config)]
    total = hosts.broadcast(earlier[0].train.steps if earlier else 0)
    if not total:
        total = steps_for_minutes(resolved, time_steps(resolved, interrupts, _TIMED_STEPS))
    return resolved.with_total_steps(total)


def steps_for_minutes(resolved: ResolvedRun, step_seconds: Sequence[float]) -> int:
    """The total steps that fit into `train.minutes`, given the result of `time_steps`."""
    progress = resolved.progress
    stored = resolved.origin.stored_config
    whole_budget = 60 * (resolved.config.train.minutes or 0)
    budget = whole_budget
    first_step = 0
    if progress.before_first_step:  # the steps of an imported checkpoint took none of these minutes
        first_step = progress.step
    elif stored and stored.train.minutes:  # the steps so far may have taken more or less time than those to come
        budget -= estimate_seconds_spent(stored, progress)
        first_step = progress.step
    total = last_step_of_budget(resolved.config, budget, step_seconds, first_step)
    seconds = step_seconds[progress.stage]
    log.info("A step takes %s, so %s are %s steps.", duration(seconds), duration(whole_budget), f"{total:,}")
    return total


def time_steps(resolved: ResolvedRun, interrupts: Interrupts, count: int) -> list[float]:
    """Returns the seconds of a step in each stage, as the leader host measures them.

    Finished stages are not timed, and get the figure of the current one.
    """
    log.info("Compiling the step, and timing it %d times.", count)
    changes: dict[str, object] = {"train.stop_at": None, "checkpoint.best_metric": None}
    if not resolved.config.stages:  # so that no epoch has to be counted
        changes |= {"train.epochs": None, "train.steps": resolved.progress.step + 1}
    trial = dataclasses.replace(resolved, config=updated(resolved.config, changes), pins=dict(resolved.pins))

    measured = []
    with contextlib.ExitStack() as stack, _errors_only():
        plan = plan_run(trial, stack)
        trainer = Trainer(plan.stages, trial.objective, trial.request.code.optimizer)
        run = build_run(trial, plan, trainer, interrupts)
        for stage in plan.stages:
            run.stage = stage
            run.state = run.state.unstacked()
            for moment in jax.tree.leaves(run.state.optimizer):  # makes room for this stage's optimizer
                moment.delete()
            with explain_out_of_memory(lambda: run.stage):
                run.state = trainer.steps[stage.index].make_state(run.state.weights)
                kinds = trial.objective.step_kinds()
                measured.append(sum(share * _time_step(run, trainer, rollout, count) for share, rollout in kinds))

    ticks = [hosts.broadcast(max(round(seconds * _TICKS_PER_SECOND), 1)) for seconds in measured]
    step_seconds = [number / _TICKS_PER_SECOND for number in ticks]
    return [step_seconds[0]] * resolved.progress.stage + step_seconds


def _time_step(run: Run, trainer: Trainer, rollout: Rollout | None, count: int) -> float:
    """Takes the stage's next steps at a learning rate of 0."""
    stage = dataclasses.replace(run.stage, end_row=UNLIMITED)
    if trainer.reference_scores:  # in a later epoch, a new process would catch up on the scores of many batches
        stage = dataclasses.replace(stage, corpus=stage.corpus.after({}))
        run.progress = dataclasses.replace(run.progress, positions={})
    run.stage = stage
    seconds = []
    for _ in range(_WARM_STEPS + count):
        batch = stage.next_batch(run.progress)
        trainer.compile_for_next_batch(run)
        began = time.perf_counter()
        batch = trainer.prepare_batch(run, batch, rollout).batch
        run.state, metrics = trainer.step_for(run, batch)(run.state, batch, np.float32(0))
        jax.block_until_ready(metrics)
        seconds.append(time.perf_counter() - began)
        run.progress = stage.advance(run.progress)
    if rollout or stage.packer:  # some steps are slower than others, which a median would miss
        return statistics.mean(seconds[_WARM_STEPS:])
    return statistics.median(seconds[_WARM_STEPS:])


def _takes_same_steps(stored: Config, config: Config) -> bool:
    """Compares what decides the time of a step. The token ids are left out, since only the stored config has them."""

    def describe(config: Config) -> object:
        model = dataclasses.replace(config.model, bos_token_id=None, eos_token_id=(), pad_token_id=None)
        return model, config.data, dataclasses.replace(config.train, steps=1), config.objective, config.parallel

    return describe(stored) == describe(persistent_config(config))


@contextlib.contextmanager
def _errors_only() -> Iterator[None]:
    """Silences the log of the trial, since the real run logs the same."""
    levels = [logger.level for logger in LOGGERS]
    try:
        for logger in LOGGERS:
            logger.setLevel(logging.ERROR)
        yield
    finally:
        for logger, level in zip(LOGGERS, levels, strict=True):
            logger.setLevel(level)
