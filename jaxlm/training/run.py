"""Puts a run together. Everything that can be refused is refused before the run folder is touched."""

import contextlib
import dataclasses
import itertools
import logging
import math
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxlm.checkpoints.loading import place_weights
from jaxlm.checkpoints.run_folder import RunFolder
from jaxlm.checkpoints.store import CheckpointWriter, Progress, read_item
from jaxlm.config import Config, load_config, updated
from jaxlm.console import duration, show_logs
from jaxlm.data.corpus import Corpus
from jaxlm.data.identity import pin_training_files
from jaxlm.data.sources import open_sources
from jaxlm.data.stream import ALL
from jaxlm.errors import UserError
from jaxlm.inference.generation import encode_prompts
from jaxlm.models.weights import fresh_weights
from jaxlm.parallel.devices import enable_compilation_cache
from jaxlm.tokenizer.base import Tokenizer
from jaxlm.training.actions import Action, Sample, Save, Validate
from jaxlm.training.interrupts import deferred_interrupts
from jaxlm.training.loop import run_steps
from jaxlm.training.monitor import Monitor
from jaxlm.training.optimizer import Moments
from jaxlm.training.plan import Plan, make_plan
from jaxlm.training.records import Records, log_kept
from jaxlm.training.schedule import Schedule
from jaxlm.training.start import Start, resolve, with_tokenizer
from jaxlm.training.step import TrainState, initial_state, make_step, state_shapes
from jaxlm.training.summary import summary

log = logging.getLogger(__name__)


def train(
    config: Config | str | Path | None = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    fresh: bool = False,
    allow_changes: bool = False,
) -> Path:
    """Trains a model, or resumes the run that the run folder holds, and returns that folder.

    Args:
        config: A `Config`, a config file or a preset's name. None takes the settings from the run folder.
        overrides: Settings by dotted name, such as `{"run_dir": "runs/a", "train.steps": 100}`. They win over
            `config`, and over what `init_from` brings.
        fresh: Rename an existing run folder and start again.
        allow_changes: Let a resume change the optimizer, the batch size or the seed.
    """
    show_logs()
    enable_compilation_cache()
    with log_kept() as write_log_to:
        given = load_config(config) if isinstance(config, str | Path) else config
        start = resolve(given, overrides or {}, fresh, allow_changes)
        progress = start.progress or Progress()
        if not start.config.train.epochs and _nothing_to_do(start.config, start.run, progress):
            return start.run.path

        sources = open_sources(start.config.data, start.pins)
        if start.config.train.epochs:
            sources.require_finite()
        pin_training_files(sources.train, start.pins)
        config, tokenizer = with_tokenizer(start, sources)
        encode_prompts(config.model, tokenizer, config.sample.prompts)
        plan = make_plan(config, progress)
        with Corpus(config.data, sources, tokenizer, config.train.seed) as corpus:
            config, end = _with_length(config, corpus, progress)
            if not _nothing_to_do(config, start.run, progress):
                _run(dataclasses.replace(start, config=config), plan, corpus, end, fresh, write_log_to)
    return start.run.path


def _run(start: Start, plan: Plan, corpus: Corpus, end: int, fresh: bool, write_log_to: Callable[[Path], None]) -> None:
    config, run, progress = start.config, start.run, start.progress or Progress()
    stop, batch_size = config.train.last_step, config.train.batch_size
    verb = "Resuming" if progress.step else "Training"
    log.info("%s %s\n%s", verb, run.path, summary(config, plan, corpus, stop - progress.step))
    schedule = Schedule.fitted(config.optimizer, config.train.steps)
    with contextlib.ExitStack() as stack:
        batches = stack.enter_context(corpus.batches(progress.position, end, batch_size))
        first_batch = next(batches)
        validation_sets = corpus.validation_sets(config.validation.batches * batch_size)
        state = _first_state(start, state_shapes(plan.model, plan.mesh))

        if fresh and run.is_run():
            log.info("The earlier run is now in %s.", run.set_aside())
        stack.enter_context(run.locked())
        _describe(start, corpus.tokenizer)
        write_log_to(run.path / "train.log")
        records = stack.enter_context(Records(run.path, progress.step))
        writer = stack.enter_context(CheckpointWriter(run, config.checkpoint.keep))
        monitor = stack.enter_context(Monitor(plan, records, config.log.every, progress, stop))

        with monitor.paused("compile"):
            began = time.perf_counter()
            jitted = make_step(plan.model, config.optimizer, config.router, plan.mesh, plan.micro_batch_size)
            step = jitted.lower(state, first_batch, np.float32(0)).compile()
            log.info("Compiled in %s. Starting at step %d.", duration(time.perf_counter() - began), progress.step)
        actions: list[Action] = [
            Validate(config.validation.every, plan, corpus, validation_sets, records),
            Sample(config.sample, plan.model, corpus.tokenizer, records),
        ]
        run_steps(
            step,
            state,
            dataclasses.replace(progress, micro_batch_size=plan.micro_batch_size, remat=plan.model.execution.remat),
            stop,
            batches=itertools.chain([first_batch], batches),
            schedule=schedule,
            monitor=monitor,
            actions=actions,
            save=Save(config.checkpoint, writer, progress.step),
            check_interrupts=stack.enter_context(deferred_interrupts()),
        )
    log.info("%s at step %d of %d.", "Finished" if stop == config.train.steps else "Stopped", stop, config.train.steps)


def _nothing_to_do(config: Config, run: RunFolder, progress: Progress) -> bool:
    if done := progress.step >= config.train.last_step:
        reached = "is finished" if progress.step >= config.train.steps else "has reached --train.stop-at"
        log.info("%s %s, at step %d. There is nothing to do.", run.path, reached, progress.step)
    return done


def _with_length(config: Config, corpus: Corpus, progress: Progress) -> tuple[Config, int]:
    """The config with any epochs turned into steps, and the position in the data at which this invocation ends."""
    end, batch_size = ALL, config.train.batch_size
    if config.train.epochs:
        log.info("Counting the tokens.")
        end = math.ceil(config.train.epochs * corpus.epoch_rows())
        steps_left = math.ceil(max(end - progress.position, 0) / batch_size)
        config = updated(config, {"train.steps": progress.step + steps_left})
    return config, min(end, progress.position + (config.train.last_step - progress.step) * batch_size)


def _first_state(start: Start, shapes: TrainState) -> TrainState:
    config = start.config
    if start.progress is None:
        if start.source and not config.from_scratch:
            return initial_state(shapes, place_weights(start.source, shapes.weights))
        return initial_state(shapes, fresh_weights(shapes.weights, config.model.initializer_range, config.train.seed))
    step = start.progress.step
    params = read_item(start.run, step, "params", shapes.params)
    buffers = read_item(start.run, step, "buffers", shapes.buffers)
    if step == 0:  # an import, which has no moments
        return initial_state(shapes, params | buffers)
    return TrainState(params, buffers, Moments(**read_item(start.run, step, "optimizer", shapes.optimizer._asdict())))


def _describe(start: Start, tokenizer: Tokenizer) -> None:
    """Writes what makes the folder a run."""
    run = start.run
    if run.steps()[-1:] != ([start.progress.step] if start.progress else []):
        raise UserError(f"Another process has trained in {run.path} in the meantime. Run the command again.")
    run.write_config(start.config)
    run.write_pins(start.pins)
    if start.progress is None or start.tokenizer is None:
        run.write_tokenizer(tokenizer)
    if start.source:
        run.write_generation_config(start.source.generation_config)
