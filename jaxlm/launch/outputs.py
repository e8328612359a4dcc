"""Makes a folder the run that is about to train, and opens everything that the run writes to.

Gives a run its identity, and writes what its folder holds besides records and arrays.
"""

import contextlib
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path

from jaxlm.config import Config
from jaxlm.convert.from_run import FrozenRef, write_bases
from jaxlm.convert.stored import StoredModel
from jaxlm.errors import UserError
from jaxlm.files import append_line, is_disk_error, write_bytes
from jaxlm.launch.plan.data import require_same_data
from jaxlm.launch.plan.summary import describe_run
from jaxlm.launch.request import sweep_trial
from jaxlm.launch.session import Session, claim_mirror
from jaxlm.launch.settings.objective import read_kept_models
from jaxlm.launch.settings.resolve import ResolvedRun
from jaxlm.parallel.hosts import is_leader
from jaxlm.reporting.logs import begin_log, launch, rewind_log
from jaxlm.reporting.records import Sink, last_validated, rewind
from jaxlm.reporting.summary import write_summary
from jaxlm.reporting.tensorboard import TensorBoard
from jaxlm.reporting.wandb import WeightsAndBiases
from jaxlm.runs.folder import (
    CATALOG,
    FIRST_RELEASE_SETTINGS,
    SETTINGS,
    Description,
    RunFolder,
    new_id,
    persistent_config,
)
from jaxlm.runs.mirror import Mirror
from jaxlm.runs.store import CheckpointWriter
from jaxlm.tokenizer.base import Tokenizer
from jaxlm.training.monitor import Diverged
from jaxlm.training.run import Run
from jaxlm.training.stage import ActiveStage

log = logging.getLogger(__name__)


class FolderKeeper:
    """A new run is written down at once. A resume waits for its first checkpoint, so one that fails changes nothing."""

    def __init__(self, resolved: ResolvedRun, tokenizer: Tokenizer, rival: Description | None) -> None:
        """`rival` is the start that holds the mirror, and has no checkpoint there."""
        self._resolved, self._tokenizer = resolved, tokenizer
        self._is_written = False
        self.description = _describe_resume(resolved) if resolved.is_resume else _describe_start(resolved, rival)

    def begin(self) -> None:
        run, origin = self._resolved.run, self._resolved.origin
        if self._resolved.is_resume:
            kept = read_kept_models(run)
            if self._resolved.frozen_models.keys() - kept.keys():  # now, as its source may be gone by the first save
                self._write_bases(kept | self._resolved.frozen_models)
            return
        if run.is_run():
            run.clear()
        self._write()
        self._write_bases(self._resolved.frozen_models)
        if origin.generation_config:
            run.write_generation_config(origin.generation_config)
        layout = origin.models[0].layout if origin.models else None
        run.write_layout(origin.folder.layout() if origin.folder else layout and layout.keys_alone())
        if origin.folder and origin.stored and not (origin.folder.checkpoint(origin.progress.step) / SETTINGS).exists():
            write_bytes(run.path / FIRST_RELEASE_SETTINGS, origin.stored.to_bytes())

    def require_folder(self) -> None:
        self._resolved.run.require_id(self.description.id)

    def collect_files(self) -> Mapping[str, bytes]:
        self.require_folder()
        return {SETTINGS: self.description.to_bytes(), CATALOG: self._resolved.catalog.to_bytes()}

    def prepare_folder(self) -> None:
        self.require_folder()
        if not self._is_written:
            self._write()

    def _write(self) -> None:
        resolved, tokenizer = self._resolved, self._tokenizer
        run, origin, is_new = resolved.run, resolved.origin, not resolved.is_resume
        run.write_description(self.description)
        run.write_pins(resolved.pins)
        if is_new or origin.tokenizer is None or origin.tokenizer.chat_template != tokenizer.chat_template:
            run.write_tokenizer(tokenizer)
        self._is_written = True

    def _write_bases(self, frozen: Mapping[FrozenRef, StoredModel]) -> None:
        resolved = self._resolved
        write_bases(resolved.run, resolved.origin.models if resolved.config.adapter.kind != "none" else (), frozen)


def _describe_resume(resolved: ResolvedRun) -> Description:
    before, step = resolved.run.description(), resolved.progress.step
    config, code = persistent_config(resolved.config), resolved.request.code.names
    since = min(before.since, step) if (config, code) == (before.config, before.code) else step
    return Description(config, before.id, code, resolved.uncut_stages, since, before.failed_starts, before.hub_base)


def _describe_start(resolved: ResolvedRun, rival: Description | None) -> Description:
    """The same command again is the same run, in this folder or on a new machine."""
    run, fresh = resolved.run, resolved.request.fresh
    config, code = persistent_config(resolved.config), resolved.request.code.names
    run_id, failed = sweep_trial() or new_id(), []
    if run.is_run() and not (fresh and run.steps()):
        before = run.description()
        is_same = (config, code) == (before.config, before.code) and not fresh
        run_id = before.id if is_same else run_id
        failed = [one for one in (*before.failed_starts, before.id) if one != run_id]
    if rival and rival.id not in (run_id, *failed):
        if (config, code) != (rival.config, rival.code):
            raise UserError(
                f"{config.checkpoint.mirror} holds another run, which has no checkpoint yet. "
                "Choose another --checkpoint.mirror or, if that run was given up, delete what is there."
            )
        run_id = rival.id
    origin = resolved.origin
    hub_base = origin.stored.hub_base if origin.stored else next((model.hub_id for model in origin.models), None)
    return Description(config, run_id, code, resolved.uncut_stages, resolved.progress.step, tuple(failed), hub_base)


@contextlib.contextmanager
def open_outputs(resolved: ResolvedRun, run: Run, session: Session) -> Iterator[CheckpointWriter]:
    """On the way out, the last save ends, then the summary is written, and then the remote copies catch up."""
    config, folder = resolved.config, resolved.run
    with _explain_disk_errors(folder), contextlib.ExitStack() as stack:
        sinks: list[Sink] = []
        listeners, keeper = [], None
        with session.barrier(), _explain_disk_errors(folder):
            if is_leader():
                keeper = FolderKeeper(resolved, run.tokenizer, session.mirror.rival)
                session.claim()
                keeper.begin()
                if config.checkpoint.mirror and session.mirror.is_vacant:
                    claim_mirror(config.checkpoint.mirror, keeper.description)
                _rewind(resolved, run.stage)
                session.write_log_to(folder.path / "train.log")
                sinks.append(stack.enter_context(TensorBoard(folder)))
                if config.checkpoint.mirror:
                    listeners.append(stack.enter_context(Mirror(folder, config.checkpoint.mirror)).saved)
                if config.wandb.project:
                    recorded = run.step - 1 if resolved.origin.folder else -1
                    wandb = stack.enter_context(WeightsAndBiases(folder, config, recorded))
                    sinks.append(wandb)
                    listeners.append(wandb.saved)
                stack.enter_context(_summarize_at_the_end(config, run, keeper))
        stack.enter_context(session.interrupts.watchdog)
        run.records.open(sinks, keeper.require_folder if keeper else lambda: None)
        if run.progress.measured_on not in ({}, run.stage.stamp["measured_on"]) and not run.is_over:
            run.records.validated = run.step  # the checkpoint would be ranked as if on the rows that it knows
        yield stack.enter_context(CheckpointWriter(folder, keeper, listeners))


def finish_if_done(resolved: ResolvedRun) -> bool:
    """If there is nothing to train, says so, and does what a kill or an outage may have kept the run from doing."""
    config, run, progress = resolved.config, resolved.run, resolved.progress
    train, step = config.train, progress.step
    if resolved.origin.folder and not resolved.is_resume and step >= train.last_step:
        raise UserError(f"The branch would start at step {step} and end at {train.last_step}. Raise --train.steps.")
    if progress.untouched and step >= train.steps:
        raise UserError(f"{run.path} was imported at step {step}. Say where it ends, with --train.steps.")
    if step < train.last_step:
        return False
    stored = resolved.origin.stored
    if stored and step > train.steps and train.steps != stored.config.train.steps:
        raise UserError(
            f"{run.path} is at step {step}, beyond the {train.steps} steps of this command. For a run of that length, "
            "choose another --run-dir, or branch from an earlier --step."
        )
    owes_callbacks = progress.callbacks_waiting and resolved.request.code.callbacks
    if step == train.last_step and (last_validated(run) < step or owes_callbacks):
        return False
    require_same_data(resolved, range(progress.stage + 1))
    reached = "is finished" if step >= train.steps else "has reached --train.stop-at"
    log.info("%s %s, at step %d. There is nothing to do.", run.path, reached, step)
    if is_leader() and not (run.path / "summary.txt").exists():
        write_summary(run, _name_outcome(config, step, None))
    if is_leader() and config.checkpoint.mirror:
        with Mirror(run, config.checkpoint.mirror):
            pass
    return True


@contextlib.contextmanager
def _summarize_at_the_end(config: Config, run: Run, keeper: FolderKeeper) -> Iterator[None]:
    failure = None
    try:
        yield
    except BaseException as error:
        failure = type(error)
        raise
    finally:
        with contextlib.suppress(UserError):
            keeper.require_folder()
            write_summary(run.folder, _name_outcome(config, run.step, failure))


def _rewind(resolved: ResolvedRun, stage: ActiveStage) -> None:
    """Leaves the folder with the records and the checkpoint of the step that the run starts from."""
    run, past, step = resolved.run, resolved.origin.folder, resolved.progress.step
    parent = None if resolved.is_resume else past
    for name in ("summary.txt", "plot.png"):
        (run.path / name).unlink(missing_ok=True)
    stored = resolved.origin.stored
    other_data = bool(parent and stored and stored.config.in_stage(stage.index).data != stage.config.data)
    rewind(run, past or run, step if past else -1, other_data)
    if resolved.is_resume and not resolved.progress.untouched and (run.path / "train.log").exists():
        rewind_log(run.path / "train.log", step)
    else:
        begin_log(run.path / "train.log", describe_run(resolved.config, stage.plan.model))
    for damaged in (later for later in run.steps() if later > step):
        log.warning("The damaged checkpoint is now in %s.", run.set_step_aside(damaged))
    if parent:  # last, as a folder with a checkpoint is resumed and not branched again
        run.copy_step(parent, step)
    append_line(run.path / "launches.jsonl", launch(step))


def _name_outcome(config: Config, step: int, failure: type[BaseException] | None) -> str:
    if failure is None:
        return "Finished" if step >= config.train.steps else "Stopped"
    if issubclass(failure, KeyboardInterrupt):
        return "Interrupted"
    return "Diverged" if failure is Diverged else "Failed"


@contextlib.contextmanager
def _explain_disk_errors(run: RunFolder) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        of_the_run = error.filename and Path(str(error.filename)).resolve().is_relative_to(run.path.resolve())
        if not (of_the_run or is_disk_error(error)):
            raise  # such as a file that a callback did not find
        raise UserError(
            f"Writing to {run.path} failed: {error}\n"
            "Earlier checkpoints are whole. Make room on the disk, and run the same command again."
        ) from error
