"""Puts a run together. Everything that can be refused is refused before the run folder is touched."""

import contextlib
import dataclasses
import logging
import secrets
import shutil
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from jaxlm.config import Config, load_config, updated
from jaxlm.console import show_logs
from jaxlm.errors import UserError
from jaxlm.launch.device_plan import fitted_to_devices
from jaxlm.launch.outputs import outputs, tidy_up
from jaxlm.launch.plan import Phase, open_phases
from jaxlm.launch.request import Lock, place
from jaxlm.launch.resolve import Start, resolve
from jaxlm.launch.restore import restore
from jaxlm.launch.resume import announce_schedule
from jaxlm.parallel import hosts
from jaxlm.parallel.devices import enable_compilation_cache
from jaxlm.reporting.log_file import hold_log
from jaxlm.reporting.records import last_validated
from jaxlm.reporting.wandb import require_acceptable
from jaxlm.runs.folder import RunFolder
from jaxlm.training.interrupts import Interrupts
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
    if not isinstance(config, Config | str | Path | None):
        raise UserError(
            f"config is a Config, a file or a preset, and not a {type(config).__name__}. Settings go second."
        )
    show_logs()
    enable_compilation_cache()
    given = load_config(config) if isinstance(config, str | Path) else config
    parallel = updated(given or Config(), overrides or {}).parallel
    with contextlib.ExitStack() as stack:
        write_log_to = stack.enter_context(hold_log())
        stack.enter_context(hosts.connect(parallel))
        interrupts = stack.enter_context(Interrupts(parallel.timeout_seconds))
        with hosts.barrier(interrupts.watchdog):
            run, overrides = place(given, overrides or {})
            lock = stack.enter_context(Lock(run, fresh))
            if hosts.is_leader() and not (smoke and (given or run.is_run())):
                lock.take_if_run()
                restore(run, given, overrides, fresh)
                lock.take_if_run()
        with hosts.barrier(interrupts.watchdog):
            start = resolve(run, given, overrides, fresh, allow_changes)
            if start.origin or given is None:
                start = dataclasses.replace(start, config=fitted_to_devices(start.config, overrides))
        if smoke:
            start = _for_smoke(start, stack.enter_context(_scratch_beside(run)))
        _train(start, interrupts, (lambda: None) if smoke else lock.claim, write_log_to)
    return run.path


def _train(
    start: Start, interrupts: Interrupts, claim: Callable[[], None], write_log_to: Callable[[Path], None]
) -> None:
    in_epochs = any(stage.epochs for stage in start.config.all_stages[start.progress.stage :])
    if not in_epochs and _nothing_to_do(start):
        tidy_up(start)
        return
    with contextlib.ExitStack() as stack:
        with hosts.barrier(interrupts.watchdog):
            if start.config.wandb.project:
                require_acceptable(start.config.wandb)
            config, phases = open_phases(start, stack)
            _require_same_on_all_hosts(start, phases)
        if _nothing_to_do(start := dataclasses.replace(start, config=config)):
            tidy_up(start)
            return
        with hosts.barrier(interrupts.watchdog):
            if start.origin:
                announce_schedule(start.origin.config(), config, start.progress)
            trainer = Trainer(start, phases, interrupts)
        with interrupts.deferred(), outputs(start, phases[0], interrupts.watchdog, claim, write_log_to) as opened:
            trainer.run(*opened)


def _require_same_on_all_hosts(start: Start, phases: list[Phase]) -> None:
    """Paths may differ, but not what is in them."""
    configs = [
        (x.model, x.train, x.optimizer, x.schedule, x.parallel.fsdp, x.parallel.fsdp_gather)
        for x in (phase.config for phase in phases)
    ]
    for name, value in {
        "the step to start from; the run folder must be on a file system that all share": start.progress.step,
        "the settings": configs,
        "the tokenizer": phases[0].corpus.tokenizer.fingerprint,
        "the training data": [phase.data for phase in phases],
    }.items():
        if len(set(hosts.gather(zlib.crc32(repr(value).encode()) >> 1))) > 1:
            raise hosts.CollectiveError(f"The hosts differ in {name}. Give each the same command and the same files.")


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


@contextlib.contextmanager
def _scratch_beside(run: RunFolder) -> Iterator[RunFolder]:
    """So that a smoke run tries the disk that the real run would use."""
    parent = next(folder for folder in run.path.resolve().parents if folder.is_dir())
    folder = parent / f".smoke-{hosts.broadcast(secrets.randbits(31))}"
    try:
        yield RunFolder(folder)
    finally:
        if hosts.is_leader():
            shutil.rmtree(folder, ignore_errors=True)
