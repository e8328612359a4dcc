"""Makes a folder the run that is about to train, and opens everything that the run writes to."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from pathlib import Path

from jaxlm.config import Config
from jaxlm.convert.bases import write_bases
from jaxlm.errors import UserError
from jaxlm.files import append_line
from jaxlm.launch.plan import Phase
from jaxlm.launch.request import sweep_trial
from jaxlm.launch.resolve import Start
from jaxlm.parallel.hosts import Watchdog, barrier, is_leader
from jaxlm.reporting.launches import launch
from jaxlm.reporting.log_file import begin_log, rewind_log
from jaxlm.reporting.records import Records, Sink, rewind
from jaxlm.reporting.summary import write_summary
from jaxlm.reporting.tensorboard import TensorBoard
from jaxlm.reporting.wandb import WeightsAndBiases
from jaxlm.runs.folder import RunFolder, new_id, persistent_config
from jaxlm.runs.mirror import Mirror
from jaxlm.runs.store import CheckpointWriter
from jaxlm.training.monitor import Diverged
from jaxlm.training.summary import opening

log = logging.getLogger(__name__)


@contextlib.contextmanager
def outputs(
    start: Start, phase: Phase, watchdog: Watchdog, claim: Callable[[], None], write_log_to: Callable[[Path], None]
) -> Iterator[tuple[Records, CheckpointWriter]]:
    """On the way out, the last save ends, then the summary is written, and then the remote copies catch up."""
    config, run = start.config, start.run
    with _explain_disk_errors(run), contextlib.ExitStack() as stack:
        sinks: list[Sink] = []
        listeners = []
        with barrier(watchdog), _explain_disk_errors(run):
            if is_leader():
                claim()
                _describe(start, phase)
                write_log_to(run.path / "train.log")
                sinks.append(stack.enter_context(TensorBoard(run)))
                if config.checkpoint.mirror:
                    listeners.append(stack.enter_context(Mirror(run, config.checkpoint.mirror)).saved)
                if config.wandb.project:
                    recorded = start.progress.step - 1 if start.origin else -1
                    sinks.append(wandb := stack.enter_context(WeightsAndBiases(run, config, recorded)))
                    listeners.append(wandb.saved)
                stack.push(lambda kind, *_: write_summary(run, _outcome(config, kind)))
        stack.enter_context(watchdog)
        yield Records(run, sinks), stack.enter_context(CheckpointWriter(run, listeners))


def tidy_up(start: Start) -> None:
    """Does what a kill or an outage may have kept a finished run from doing."""
    if not is_leader():
        return
    if not (start.run.path / "summary.txt").exists():
        write_summary(start.run, _outcome(start.config, None))
    if start.config.checkpoint.mirror:
        with Mirror(start.run, start.config.checkpoint.mirror):
            pass


def _describe(start: Start, phase: Phase) -> None:
    config, run, origin, step = start.config, start.run, start.origin, start.progress.step
    resumed = origin == run
    same_run = resumed or (run.is_run() and run.config() == persistent_config(config))
    run.write_config(config, run.id() if same_run else sweep_trial() or new_id())
    run.write_pins(start.pins)
    if not resumed or start.tokenizer is None or start.tokenizer.chat_template != phase.corpus.tokenizer.chat_template:
        run.write_tokenizer(phase.corpus.tokenizer)
    source = start.sources[0] if origin is None and start.sources else None
    if settings := source.generation_config if source else origin and origin.generation_config():
        run.write_generation_config(settings)
    if not resumed:
        layout = source.layout.keys_alone() if source and source.layout else None
        run.write_layout(origin.layout() if origin else layout)
        if config.adapter.kind != "none":
            write_bases(run, start.sources)
    for name in ("summary.txt", "plot.png"):
        (run.path / name).unlink(missing_ok=True)
    other_data = bool(origin and not resumed and origin.config().in_stage(phase.index).data != phase.config.data)
    rewind(run, origin or run, step if origin else -1, other_data)
    if resumed and not start.progress.untouched and (run.path / "train.log").exists():
        rewind_log(run.path / "train.log", step)
    else:
        begin_log(run.path / "train.log", opening(config, phase.plan.model))
    for damaged in (later for later in run.steps() if later > step):
        log.warning("The damaged checkpoint is now in %s.", run.set_step_aside(damaged))
    if origin and not resumed:  # last, as a folder with a checkpoint is resumed and not branched again
        run.copy_step(origin, step)
    append_line(run.path / "launches.jsonl", launch(step))


def _outcome(config: Config, failure: type[BaseException] | None) -> str:
    if failure is None:
        return "Finished" if config.train.last_step == config.train.steps else "Stopped"
    return "Interrupted" if issubclass(failure, KeyboardInterrupt) else "Diverged" if failure is Diverged else "Failed"


@contextlib.contextmanager
def _explain_disk_errors(run: RunFolder) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(
            f"Writing to {run.path} failed: {error}\n"
            "Earlier checkpoints are whole. Make room on the disk, and run the same command again."
        ) from error
