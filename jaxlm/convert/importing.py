"""Turns any model into a run folder. The run is at the step that the model's optimizer has reached, or at step 0."""

import dataclasses
import functools
import logging
import math
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
from flax import nnx

import bridge
from bridge import schedulers
from jaxlm.config import Config, DataConfig, updated
from jaxlm.console import abridge, command
from jaxlm.convert.stored import WEIGHTS_ONLY_HINT, StoredModel, TrainingState, loaders_of, with_schedule
from jaxlm.errors import UserError
from jaxlm.files import atomic, require_vacant
from jaxlm.models.building import build_model
from jaxlm.models.weights import Weights, roles_of, weights_of
from jaxlm.optimizers.schedule import schedule_of
from jaxlm.runs.folder import Description, RunFolder, new_id
from jaxlm.runs.progress import Progress
from jaxlm.runs.store import write_lazily

log = logging.getLogger(__name__)


def import_model(model: StoredModel, ref: str, run_dir: Path, weights_only: bool = False) -> None:
    """Writes the run folder. Each tensor keeps its dtype, so that an export gives it back bit for bit."""
    require_vacant(run_dir)
    model.require_no_prompt(ref)
    model.require_built_in(ref, "Start from it in Python, with init_from and jaxlm.train(..., model=...).")
    is_run = model.data is not None
    trainable = weights_of(build_model(model.config), nnx.Param)
    data = DataConfig(tokenizer=ref, seq_len=min(DataConfig.seq_len, model.config.max_position_embeddings))
    config = Config(name=run_dir.resolve().name, init_from=(ref,), model=model.config, data=data)
    progress = Progress()
    layout = model.layout
    if layout and weights_only:
        layout = layout.keys_alone()

    items: dict[str, Any] = {}
    state = None if weights_only or is_run else model.read_training_state()
    if state:
        config = _with_muon(config, state.adamw.muon)
        config = _with_adamw(config, state, trainable)
        config, step, layout = _continue_schedule(config, state)
        progress = Progress(step, optimizer=config.optimizer.kind)
        items["optimizer"] = {
            "updates": functools.partial(np.array, state.adamw.updates, np.int32),
            "mu": loaders_of(state.adamw.mu),
            "nu": loaders_of(state.adamw.nu),
        }
    loaders = loaders_of(model.read())
    items["params"] = {name: loaders[name] for name in trainable}
    items["buffers"] = {name: loader for name, loader in loaders.items() if name not in trainable}

    with atomic(run_dir.resolve()) as folder:
        run = RunFolder(folder)
        run.write_description(Description(config, new_id(), hub_base=model.hub_id))
        run.write_generation_config(model.generation_config)
        run.write_layout(layout)
        run.write_imported_from(ref)
        if model.tokenizer is not None:
            run.write_tokenizer(model.tokenizer)
        try:
            write_lazily(run, progress, items)
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError
            raise UserError(f"Cannot write {run_dir}: {error!s:.300}. Choose another place.") from error

    if is_run and not weights_only:
        log.warning("%s is a run, so only its weights are imported. To keep the rest, use train --branch-from.", ref)
    flags = ["--data.train", "SOURCE"]
    if model.tokenizer is None:
        flags += ["--tokenizer", "REF"]
    if state:
        flags += _flags_to_continue(config, progress.step, state.adamw, layout)
    optimizers = {None: "no optimizer", "adamw": "AdamW's", "muon": "Muon's and AdamW's"}[progress.optimizer]
    log.info(
        "Imported at step %d, with %s state. The data starts from its beginning, in jaxlm's own order. "
        "To continue the run, give this command with your own data and batch shape:\n  %s",
        progress.step,
        optimizers,
        command("train", "--run-dir", run_dir, *flags),
    )


def require_schedule(run: RunFolder, overrides: Collection[str]) -> None:
    """Makes the first training of an imported run choose a schedule, if the file's could not be worked out."""
    layout = run.layout()
    if layout and layout.lacks_schedule and "schedule.kind" not in overrides:
        raise UserError(
            f"{run.path} was imported from a file that does not describe its learning-rate schedule. Give "
            "--schedule.kind, --schedule.warmup, and the peak rate as --optimizer.lr. To keep the current rate, "
            "give --schedule.kind constant."
        )


def _flags_to_continue(config: Config, step: int, adamw: bridge.AdamW, layout: bridge.Layout | None) -> list[str]:
    """Lists the flags, with placeholders, for the settings of the original training that the file does not record."""
    flags = []
    if layout and layout.lacks_schedule:
        peak = adamw.initial_lr or config.optimizer.lr
        flags += ["--schedule.kind", "KIND", "--schedule.warmup", "N", "--optimizer.lr", f"{peak:g}"]
    flags += ["--train.batch-size", "N", "--data.seq-len", "N"]
    if config.train.steps <= step:
        flags += ["--train.steps", "N"]
    return flags


def _with_muon(config: Config, muon: bridge.Muon | None) -> Config:
    if muon is None:
        return config
    model = build_model(config.model)
    roles = roles_of(model)
    matrices = {name for name in weights_of(model, nnx.Param) if roles[name] == "matrix"}
    if muon.names != matrices:
        raise UserError(
            "jaxlm's Muon updates all the matrices inside the layers except routers, but the file's differs in "
            f"{abridge(sorted(muon.names ^ matrices))}.{WEIGHTS_ONLY_HINT}"
        )
    settings = {
        "kind": "muon",
        "muon_lr_ratio": muon.lr_ratio,
        "muon_momentum": muon.momentum,
        "muon_weight_decay": muon.weight_decay,
        "muon_scaling": muon.scaling,
    }
    return updated(config, {"optimizer": settings})


def _with_adamw(config: Config, state: TrainingState, trainable: Weights) -> Config:
    adamw = state.adamw
    decays_vectors = any(trainable[name].ndim == 1 for name in adamw.decayed)
    no_decay = []  # the tensors that the other settings would decay, but the file's optimizer does not
    for name, weight in trainable.items():
        weight_decay = adamw.weight_decay
        if adamw.muon and name in adamw.muon.names:
            weight_decay = adamw.muon.weight_decay
        is_decayed_by_default = decays_vectors or weight.ndim > 1
        if weight_decay and is_decayed_by_default and name not in adamw.decayed:
            no_decay.append(name)

    settings = {
        "lr": adamw.lr or adamw.initial_lr,
        "beta1": adamw.betas[0],
        "beta2": adamw.betas[1],
        "eps": adamw.eps,
        "weight_decay": adamw.weight_decay,
        "decay_norms_and_biases": decays_vectors,
        "no_decay": no_decay,
        "clip_norm": state.clip_norm or 0,
    }
    config = updated(config, {"optimizer": settings})
    if state.clip_norm is None:
        log.warning(
            "The file does not say whether gradients were clipped. They will not be, unless you give "
            "--optimizer.clip-norm."
        )
    return config


def _continue_schedule(config: Config, state: TrainingState) -> tuple[Config, int, bridge.Layout | None]:
    """Returns a config that continues the file's schedule, the step to continue from, and the layout to store.

    If the schedule cannot be worked out, the config keeps the current rate, and the layout says so.
    """
    adamw = state.adamw
    layout = state.layout
    scheduler = layout.scheduler if layout else None
    step = schedulers.scheduler_step(scheduler, adamw.updates)
    if step is None:
        step = adamw.updates
    elif state.schedule:
        continued = with_schedule(config, state.schedule)
        if _gives_rate(continued, step, adamw.lr):
            _log_rates(continued, step)
            if schedulers.cycles_momentum(scheduler):
                log.warning("The scheduler also cycles beta1. jaxlm keeps it at %.4g.", adamw.betas[0])
            return continued, step, layout

    if layout and scheduler:
        log.info("The file does not describe its schedule. Its next learning rate is %.6g.", adamw.lr)
        layout = dataclasses.replace(layout, lacks_schedule=True)
    else:
        log.info("The file has no scheduler, so the learning rate stays at %.6g.", config.optimizer.lr)
    constant = {"schedule.kind": "constant", "schedule.warmup": 0, "train.steps": max(step, 1)}
    return updated(config, constant), step, layout


def _gives_rate(config: Config, step: int, rate: float) -> bool:
    """Checks that a schedule was understood, by comparing its next rate with the one that the optimizer has stored."""
    schedule = schedule_of(config, 0)
    if config.schedule.kind != "one_cycle" and step < schedule.warmup:
        return True  # the rates may differ during the warm-up, because jaxlm's never starts from 0
    return math.isclose(schedule.next_rate(step), rate, abs_tol=1e-3 * schedule.peak)


def _log_rates(config: Config, step: int) -> None:
    schedule = schedule_of(config, 0)
    log.info(
        "The schedule is %s over %d steps. The last learning rate was %.6g, and the next is %.6g.",
        config.schedule.kind,
        config.train.steps,
        schedule.next_rate(step - 1),
        schedule.next_rate(step),
    )
