"""Writes a run into its folder, and opens everything else that it writes to: logs, TensorBoard, W&B and the mirror."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from jaxlm.config import Config
from jaxlm.convert.from_run import write_bases
from jaxlm.errors import UserError
from jaxlm.files import append_line, is_disk_error
from jaxlm.launch.data import require_same_data
from jaxlm.launch.frozen_models import FrozenModels, read_copies_in_use
from jaxlm.launch.plan import Plan, check_length
from jaxlm.launch.request import sweep_trial
from jaxlm.launch.resolve import ResolvedRun
from jaxlm.launch.session import Session
from jaxlm.launch.summary import describe_run
from jaxlm.parallel.hosts import is_leader
from jaxlm.reporting.logs import begin_log, describe_launch, rewind_log
from jaxlm.reporting.records import Sink, last_validated, rewind
from jaxlm.reporting.summary import write_summary
from jaxlm.reporting.tensorboard import TensorBoard
from jaxlm.reporting.wandb import WeightsAndBiases
from jaxlm.runs.folder import CATALOG, SETTINGS, Description, RunFolder, new_id, persistent_config
from jaxlm.runs.mirror import Mirror
from jaxlm.runs.store import CheckpointWriter
from jaxlm.runs.uploader import Uploader
from jaxlm.training.monitor import Diverged
from jaxlm.training.run import Run

log = logging.getLogger(__name__)


@contextlib.contextmanager
def open_outputs(resolved: ResolvedRun, plan: Plan, run: Run, session: Session) -> Iterator[CheckpointWriter]:
    """On exit, waits for the last checkpoint, then writes the summary, and then finishes the uploads."""
    config = plan.final_config
    folder = resolved.folder
    with _explain_disk_errors(folder), contextlib.ExitStack() as stack:
        metadata = None
        sinks: list[Sink] = []
        on_save: list[Callable[[int], None]] = []
        with session.barrier(), _explain_disk_errors(folder):
            if is_leader():
                metadata = RunMetadata(resolved, plan, session.mirror)
                session.claim_folder()
                metadata.write_at_start()
                session.mirror.claim(metadata.description)
                _rewind_to_first_step(resolved, plan)
                session.write_log_to(folder.path / "train.log")
                sinks.append(stack.enter_context(TensorBoard(folder)))
                if config.checkpoint.mirror:
                    uploader = stack.enter_context(Uploader(folder, config.checkpoint.mirror))
                    on_save.append(uploader.saved)
                if config.wandb.project:
                    last_logged_step = run.step - 1 if resolved.origin.folder else -1
                    wandb = stack.enter_context(WeightsAndBiases(folder, config, last_logged_step))
                    sinks.append(wandb)
                    on_save.append(wandb.saved)
                stack.enter_context(_summarize_on_exit(config, run, metadata))

        stack.enter_context(session.interrupts.watchdog)
        run.records.open(sinks, metadata.require_folder if metadata else lambda: None)
        validation_rows_changed = run.progress.measured_on not in ({}, run.stage.progress_fields["measured_on"])
        if validation_rows_changed and not run.is_over:
            # Skip validation at this step. Its score would be credited to the old checkpoint, which is ranked among
            # those that were scored on the old rows.
            run.records.validated = run.step
        yield stack.enter_context(CheckpointWriter(folder, metadata, on_save))


def finish_if_done(resolved: ResolvedRun, config: Config) -> bool:
    """Returns whether there is nothing left to train. If so, completes the summary and the mirror, if they need it.

    It refuses a length that the run has passed, and a finished run that is given other data.
    """
    check_length(resolved, config)
    folder = resolved.folder
    progress = resolved.progress
    if progress.step < config.train.last_step:
        return False
    if progress.step == config.train.last_step:  # a kill may have come between the last step and its callbacks
        owes_callbacks = progress.callbacks_waiting and resolved.request.code.callbacks
        if owes_callbacks or last_validated(folder) < progress.step:
            return False

    require_same_data(resolved, range(progress.stage + 1))
    state = "is finished" if progress.step >= config.train.steps else "has reached --train.stop-at"
    log.info("%s %s, at step %d. There is nothing to do.", folder.path, state, progress.step)
    if is_leader() and not (folder.path / "summary.txt").exists():
        write_summary(folder, _name_outcome(config, progress.step, None))
    if is_leader() and config.checkpoint.mirror:
        with Uploader(folder, config.checkpoint.mirror):
            pass  # closing it uploads whatever the mirror lacks
    return True


class RunMetadata:
    """Writes what a run folder holds besides logs and checkpoints: config.json, the tokenizer, pins and frozen models.

    A new run is written at once. A resume writes its settings with its first checkpoint, so that a command which
    fails before then changes nothing.
    """

    def __init__(self, resolved: ResolvedRun, plan: Plan, mirror: Mirror) -> None:
        self._resolved = resolved
        self._tokenizer = plan.stages[0].corpus.tokenizer
        self._has_written_settings = False
        config = persistent_config(plan.final_config)
        if resolved.is_resume:
            self.description = _describe_resume(resolved, config)
        else:
            self.description = _describe_new_run(resolved, config, mirror)

    def write_at_start(self) -> None:
        resolved = self._resolved
        folder = resolved.folder
        origin = resolved.origin
        if resolved.is_resume:
            copies = read_copies_in_use(folder)
            if resolved.frozen_models.keys() - copies.keys():
                # A newly named model is copied now, since its source may be deleted before the next checkpoint.
                self._write_frozen_models(copies | resolved.frozen_models)
            return

        if folder.is_run():  # a failed start
            folder.clear()
        self._write_settings()
        self._write_frozen_models(resolved.frozen_models)
        if origin.generation_config:
            folder.write_generation_config(origin.generation_config)
        if origin.folder:
            folder.write_layout(origin.folder.layout())
        elif origin.models and origin.models[0].layout:
            folder.write_layout(origin.models[0].layout.keys_alone())

    def require_folder(self) -> None:
        """Refuses to write if the folder has been moved or replaced during training."""
        self._resolved.folder.require_id(self.description.id)

    def collect_files(self) -> Mapping[str, bytes]:
        """The files that go into each checkpoint, beside its arrays."""
        self.require_folder()
        return {SETTINGS: self.description.to_bytes(), CATALOG: self._resolved.catalog.to_bytes()}

    def prepare_folder(self) -> None:
        """Is called just before a finished checkpoint gets its final name."""
        self.require_folder()
        if not self._has_written_settings:
            self._write_settings()

    def _write_settings(self) -> None:
        resolved = self._resolved
        resolved.folder.write_description(self.description)
        resolved.folder.write_pins(resolved.pins)
        stored_tokenizer = resolved.origin.tokenizer if resolved.is_resume else None
        if stored_tokenizer is None or stored_tokenizer.chat_template != self._tokenizer.chat_template:
            resolved.folder.write_tokenizer(self._tokenizer)
        self._has_written_settings = True

    def _write_frozen_models(self, frozen_models: FrozenModels) -> None:
        resolved = self._resolved
        adapter_bases = resolved.origin.models if resolved.config.adapter.kind != "none" else ()
        write_bases(resolved.folder, adapter_bases, frozen_models)


def _describe_resume(resolved: ResolvedRun, config: Config) -> Description:
    previous = resolved.folder.description()
    code = resolved.request.code.names
    since = resolved.progress.step
    if (config, code) == (previous.config, previous.code):
        since = min(previous.since, since)
    return dataclasses.replace(previous, config=config, code=code, uncut_stages=resolved.uncut_stages, since=since)


def _describe_new_run(resolved: ResolvedRun, config: Config, mirror: Mirror) -> Description:
    origin = resolved.origin
    code = resolved.request.code.names
    run_id = sweep_trial() or new_id()
    failed_starts: tuple[str, ...] = ()
    if not resolved.request.smoke:
        run_id, failed_starts = mirror.choose_id(run_id, config, code)
    hub_base = None
    if origin.stored:
        hub_base = origin.stored.hub_base
    elif origin.models:
        hub_base = origin.models[0].hub_id
    return Description(config, run_id, code, resolved.uncut_stages, resolved.progress.step, failed_starts, hub_base)


def _rewind_to_first_step(resolved: ResolvedRun, plan: Plan) -> None:
    """Leaves the folder with the logs and the checkpoint of the step that this command starts from, and none later."""
    folder = resolved.folder
    origin = resolved.origin
    step = resolved.progress.step
    stage = plan.stages[0]
    parent = None if resolved.is_resume else origin.folder
    for name in ("summary.txt", "plot.png"):
        (folder.path / name).unlink(missing_ok=True)

    has_other_data = False
    if parent and origin.stored:
        has_other_data = origin.stored.config.in_stage(stage.index).data != plan.final_config.in_stage(stage.index).data
    rewind(folder, origin.folder or folder, step if origin.folder else -1, has_other_data)

    log_file = folder.path / "train.log"
    if resolved.is_resume and not resolved.progress.before_first_step and log_file.exists():
        rewind_log(log_file, step)
    else:
        begin_log(log_file, describe_run(plan.final_config, stage.plan.model))

    for saved_step in folder.steps():
        if saved_step > step:  # the run would have resumed from it, had it been intact
            log.warning("The damaged checkpoint is now in %s.", folder.set_step_aside(saved_step))
    if parent:  # this comes last, because a folder with a checkpoint is resumed, and not branched again
        folder.copy_step(parent, step)
    append_line(folder.path / "launches.jsonl", describe_launch(step))


@contextlib.contextmanager
def _summarize_on_exit(config: Config, run: Run, metadata: RunMetadata) -> Iterator[None]:
    failure = None
    try:
        yield
    except BaseException as error:
        failure = type(error)
        raise
    finally:
        with contextlib.suppress(UserError):  # skips the summary if the folder has been replaced
            metadata.require_folder()
            write_summary(run.folder, _name_outcome(config, run.step, failure))


def _name_outcome(config: Config, step: int, failure: type[BaseException] | None) -> str:
    if failure is None:
        return "Finished" if step >= config.train.steps else "Stopped"
    if issubclass(failure, KeyboardInterrupt):
        return "Interrupted"
    return "Diverged" if failure is Diverged else "Failed"


@contextlib.contextmanager
def _explain_disk_errors(folder: RunFolder) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        is_in_folder = error.filename and Path(str(error.filename)).resolve().is_relative_to(folder.path.resolve())
        if not (is_in_folder or is_disk_error(error)):
            raise  # for example, a user's callback did not find a file
        raise UserError(
            f"Writing to {folder.path} failed: {error}\n"
            "Earlier checkpoints are intact. Make room on the disk, and run the same command again."
        ) from error
