"""Puts a run together. Everything that can be refused is refused before the run folder is touched."""

import contextlib
import dataclasses
import logging
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from jaxlm.checkpoints.artifacts import require_wandb
from jaxlm.checkpoints.run_folder import RunFolder
from jaxlm.config import Config, load_config, updated
from jaxlm.console import show_logs
from jaxlm.errors import UserError
from jaxlm.parallel.devices import enable_compilation_cache
from jaxlm.reporting.log_file import log_kept
from jaxlm.reporting.records import last_validated
from jaxlm.training.changes import announce_schedule
from jaxlm.training.interrupts import Interrupts
from jaxlm.training.outputs import outputs, tidy_up
from jaxlm.training.phases import open_phases
from jaxlm.training.placement import place, restore
from jaxlm.training.start import Start, resolve
from jaxlm.training.trainer import Trainer

log = logging.getLogger(__name__)


def train(
    config: Config | str | Path | None = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    fresh: bool = False,
    allow_changes: bool = False,
    smoke: bool = False,
) -> Path:
    """Trains a model, or resumes the run that the run folder or its mirror holds, and returns that folder.

    Args:
        config: A `Config`, a config file or a preset's name. None takes the settings from the run folder.
        overrides: Settings by dotted name, such as `{"run_dir": "runs/a", "train.steps": 100}`. They win over
            `config`, and over what `init_from` brings.
        fresh: Rename an existing run folder and start again.
        allow_changes: Let a resume change the optimizer, the schedule, the batch size or the seed.
        smoke: Take one step of each stage, validate, sample and save, all in a temporary folder.
    """
    show_logs()
    enable_compilation_cache()
    with Interrupts() as interrupts, log_kept() as write_log_to, contextlib.ExitStack() as lock:
        given = load_config(config) if isinstance(config, str | Path) else config
        run, overrides = place(given, overrides or {})
        if smoke:
            with tempfile.TemporaryDirectory(prefix=".smoke-", dir=_nearest_folder(run.path)) as folder:
                start = _for_smoke(resolve(run, given, overrides, fresh=True), RunFolder(Path(folder)))
                _train(start, interrupts, write_log_to, claim=lambda: None)
            return run.path

        def lock_if_run() -> bool:
            lock.close()
            if is_run := run.is_run():
                lock.enter_context(run.locked())
            return is_run

        def claim() -> None:
            if fresh and existed:
                log.info("The earlier run is now in %s.", run.set_aside())
            if fresh or not existed:
                lock.close()
                lock.enter_context(run.locked())
                if run.is_run():
                    raise UserError(f"Another process has trained in {run.path} in the meantime. Try again.")

        lock_if_run()
        restore(run, given, overrides, fresh)
        existed = lock_if_run()
        _train(resolve(run, given, overrides, fresh, allow_changes), interrupts, write_log_to, claim)
    return run.path


def _train(
    start: Start, interrupts: Interrupts, write_log_to: Callable[[Path], None], claim: Callable[[], None]
) -> None:
    in_epochs = any(stage.epochs for stage in start.config.all_stages[start.progress.stage :])
    if not in_epochs and _nothing_to_do(start):
        return tidy_up(start)
    if start.config.wandb.project:
        require_wandb()
    with contextlib.ExitStack() as stack:
        config, phases = open_phases(start, stack)
        if _nothing_to_do(start := dataclasses.replace(start, config=config)):
            return tidy_up(start)
        if start.origin:
            announce_schedule(start.origin.config(), config, start.progress)
        trainer = Trainer(start, phases, interrupts)
        claim()
        with interrupts.deferred(), outputs(start, phases[0], write_log_to) as (records, writer):
            return trainer.run(records, writer)


def _nothing_to_do(start: Start) -> bool:
    train, step = start.config.train, start.progress.step
    if start.origin not in (None, start.run) and step >= train.last_step:
        raise UserError(f"The branch would start at step {step} and end at {train.last_step}. Raise --train.steps.")
    if start.progress.untouched and step >= train.steps:
        raise UserError(f"{start.run.path} was imported at step {step}. Say where it ends, with --train.steps.")
    if done := step > train.last_step or (step == train.last_step and last_validated(start.run) >= step):
        reached = "is finished" if step >= train.steps else "has reached --train.stop-at"
        log.info("%s %s, at step %d. There is nothing to do.", start.run.path, reached, step)
    return done


def _for_smoke(start: Start, folder: RunFolder) -> Start:
    """The same start, with one step left in each stage, one batch of validation, and nothing sent anywhere."""
    config, progress = start.config, start.progress
    lengths = [*config.lengths[: progress.stage], *[1] * (len(config.lengths) - progress.stage)]
    lengths[progress.stage] += progress.step - sum(lengths[: progress.stage])
    brief = {"validation.batches": 1, "checkpoint.every_epochs": 0}
    stages = [dataclasses.replace(stage, epochs=None, settings=stage.settings | brief) for stage in config.stages]
    local = {"train.epochs": None, "train.stop_at": None, "checkpoint.mirror": None, "wandb.project": None}
    config = updated(config, brief | local | {"stages": stages}).with_lengths(lengths)
    return dataclasses.replace(start, config=config, run=folder)


def _nearest_folder(path: Path) -> Path:
    """So that a smoke run tries the disk that the real run would use."""
    return next(folder for folder in path.resolve().parents if folder.is_dir())
