"""Turns any model into a run folder: at the step where its optimizer stands, or else at step 0."""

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
from jaxlm.config import Config, DataConfig, updated
from jaxlm.console import abridge, command
from jaxlm.convert.schedulers import schedule_settings
from jaxlm.convert.stored import WITHOUT_OPTIMIZER, StoredModel, Tensors, Training
from jaxlm.errors import UserError
from jaxlm.files import atomic, require_vacant
from jaxlm.models.building import build_model
from jaxlm.models.weights import Weights, roles_of, weights_of
from jaxlm.optimizers.schedule import schedule_of
from jaxlm.runs.folder import Description, RunFolder, new_id
from jaxlm.runs.progress import Progress
from jaxlm.runs.store import write_lazily

log = logging.getLogger(__name__)

_DRIFT = 0.1  # a gradient scaler skips a few updates that the scheduler counts; a scheduler by epochs is far off


def import_model(model: StoredModel, ref: str, run_dir: Path, weights_only: bool = False) -> None:
    """Each tensor keeps its dtype, so that an export gives it back bit for bit."""
    require_vacant(run_dir)
    model.require_no_prompt(ref)
    model.require_built_in(ref, "Start from it in Python, with init_from and jaxlm.train(..., model=...).")
    trainable = weights_of(build_model(model.config), nnx.Param)
    data = DataConfig(tokenizer=ref, seq_len=min(DataConfig.seq_len, model.config.max_position_embeddings))
    config = Config(name=run_dir.resolve().name, init_from=(ref,), model=model.config, data=data)
    progress, layout, asked = Progress(), model.layout, ["--data.train", "SOURCE"]
    asked += [] if model.tokenizer else ["--tokenizer", "REF"]
    layout = layout.keys_alone() if layout and weights_only else layout
    items: dict[str, Any] = {}
    training = None if weights_only or model.data else model.training()
    if training:
        config = _continue_optimizer(_with_muon(config, training.adamw.muon), training, trainable)
        config, step, lacks_schedule = _continue_schedule(config, training)
        progress, layout, adamw = Progress(step, optimizer=config.optimizer.kind), training.layout, training.adamw
        if layout and lacks_schedule:
            layout = dataclasses.replace(layout, lacks_schedule=True)
            peak = adamw.extras.get("initial_lr") or config.optimizer.lr
            asked += ["--schedule.kind", "KIND", "--schedule.warmup", "N", "--optimizer.lr", f"{peak:g}"]
        updates = functools.partial(np.array, adamw.updates, np.int32)
        items["optimizer"] = {"updates": updates, "mu": _loaders(adamw.mu), "nu": _loaders(adamw.nu)}
        asked += ["--train.batch-size", "N", "--data.seq-len", "N"]
        asked += ["--train.steps", "N"] if config.train.steps <= step else []
    tensors = _loaders(model.read())
    items |= {"params": {name: tensors.pop(name) for name in trainable}, "buffers": tensors}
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
    if model.data and not weights_only:
        log.warning("%s is a run, and only its weights are taken. To keep the rest, use train --branch-from.", ref)
    whose = "Muon's and AdamW's" if progress.optimizer == "muon" else "AdamW's"
    state = f"at step {progress.step}, with {whose} state" if training else "at step 0, with no optimizer state"
    log.info(
        "Imported %s. The data starts from its beginning, in jaxlm's own order. To train, fill in:\n  %s",
        state,
        command("train", "--run-dir", run_dir, *asked),
    )


def _loaders(tensors: Tensors) -> dict[str, Any]:
    return {name: functools.partial(tensors.__getitem__, name) for name in tensors}


def _with_muon(config: Config, muon: bridge.Muon | None) -> Config:
    if muon is None:
        return config
    model = build_model(config.model)
    roles = roles_of(model)
    if odd := sorted(muon.names ^ {name for name in weights_of(model, nnx.Param) if roles[name] == "matrix"}):
        raise UserError(
            f"jaxlm gives Muon the matrices inside the layers, but for routers, and the file differs in {abridge(odd)}."
            f"{WITHOUT_OPTIMIZER}"
        )
    settings = {"lr_ratio": muon.lr_ratio, "momentum": muon.momentum, "weight_decay": muon.weight_decay}
    settings = {f"optimizer.muon_{name}": value for name, value in settings.items()}
    return updated(config, settings | {"optimizer.kind": "muon", "optimizer.muon_scaling": muon.scaling})


def _continue_optimizer(config: Config, training: Training, trainable: Weights) -> Config:
    adamw = training.adamw
    vectors = any(trainable[name].ndim == 1 for name in adamw.decayed)
    spared = [name for name, x in trainable.items() if name not in adamw.decayed and (vectors or x.ndim > 1)]
    optimizer = {"lr": adamw.lr or adamw.extras.get("initial_lr"), "beta1": adamw.betas[0], "beta2": adamw.betas[1]}
    optimizer |= {"eps": adamw.eps, "weight_decay": adamw.weight_decay, "clip_norm": training.clip_norm or 0}
    spared = [x for x in spared if (adamw.muon if adamw.muon and x in adamw.muon.names else adamw).weight_decay]
    config = updated(config, {"optimizer": optimizer | {"decay_norms_and_biases": vectors, "no_decay": spared}})
    if training.clip_norm is None:
        log.warning("The file does not say whether gradients were clipped. None are, without --optimizer.clip-norm.")
    return config


def _continue_schedule(config: Config, training: Training) -> tuple[Config, int, bool]:
    """The config that goes on as the file's scheduler would, its step, and whether the user has to give the shape."""
    adamw, scheduler = training.adamw, training.layout.scheduler if training.layout else None
    step = scheduler.get("last_epoch") if scheduler else None
    in_step = isinstance(step, int) and abs(step - adamw.updates) <= _DRIFT * adamw.updates
    step = step if in_step and step else adamw.updates
    settings = schedule_settings(scheduler, adamw.extras) or training.schedule
    if in_step and settings and _has_same_rate(continued := updated(config, settings), step, adamw.lr):
        _report_rates(continued, step, adamw, scheduler or {})
        return continued, step, False
    if scheduler:
        log.info("The file does not hold its schedule's shape. Its next learning rate is %.6g.", adamw.lr)
    else:
        log.info("The file has no scheduler, so the learning rate stays at %.6g.", config.optimizer.lr)
    held = {"schedule": {"kind": "constant", "warmup": 0}, "train.steps": max(step, 1)}
    return updated(config, held), step, bool(scheduler)


def _has_same_rate(config: Config, step: int, rate: float) -> bool:
    """Whether the schedule was understood. Within a warm-up, jaxlm's may differ: it never starts from 0."""
    schedule = schedule_of(config, 0)
    is_warming_up = config.schedule.kind != "one_cycle" and step < schedule.warmup
    return is_warming_up or math.isclose(schedule.next_rate(step), rate, abs_tol=1e-3 * schedule.peak)


def _report_rates(config: Config, step: int, adamw: bridge.AdamW, scheduler: dict[str, object]) -> None:
    schedule = schedule_of(config, 0)
    log.info(
        "The schedule is %s over %d steps. The last learning rate was %.6g, and the next is %.6g.",
        config.schedule.kind,
        config.train.steps,
        schedule.next_rate(step - 1),
        schedule.next_rate(step),
    )
    if scheduler.get("cycle_momentum"):
        log.warning("The scheduler also cycles beta1, which stays at %.4g here.", adamw.betas[0])


def require_schedule(run: RunFolder, overrides: Collection[str]) -> None:
    """For the first training of an imported run. Nobody chose to hold the rate at which its file stood."""
    layout = run.layout()
    if layout and layout.lacks_schedule and "schedule.kind" not in overrides:
        raise UserError(
            f"{run.path} was imported from a file that does not hold its schedule's shape. Give --schedule.kind, "
            "--schedule.warmup and the peak as --optimizer.lr or, to hold the present rate, --schedule.kind constant."
        )
