"""Merges a run's settings, once, and refuses what cannot be."""

import dataclasses
import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jaxlm.config import Config, Stage, ValidationConfig, updated
from jaxlm.config.context import extend_context
from jaxlm.config.values import differences, flag, flatten
from jaxlm.convert.bases import FrozenRef
from jaxlm.convert.stored import StoredModel
from jaxlm.data.catalog import Catalog
from jaxlm.data.identity import drop_pins
from jaxlm.data.sources import Pins, make_absolute
from jaxlm.errors import UserError
from jaxlm.files import expand_home
from jaxlm.launch.objective import choose_objective, open_frozen_models
from jaxlm.launch.origin import Origin, find_origin
from jaxlm.launch.request import Request
from jaxlm.launch.resume import check_resume, require_same_past
from jaxlm.objectives.base import Objective
from jaxlm.runs.folder import RunFolder
from jaxlm.runs.progress import Progress

log = logging.getLogger(__name__)

_SOURCES = ("data.train", "data.validation")
_PATHS = ("data.chat_template", "data.cache_dir")
_FOR_TASKS: dict[str, tuple[str, ...]] = {"data.pack": ("chat",), "data.separator": ("text",)}
_FOR_TASKS |= dict.fromkeys(("data.fields", "data.roles", "data.turns"), ("chat", "preference"))
_FOR_DPO = ("objective.loss", "objective.beta", "objective.reference")
_FOR_ANY_OPTIMIZER = ("optimizer.lr", "optimizer.clip_norm")


@dataclass(frozen=True)
class ResolvedRun:
    request: Request
    config: Config
    run: RunFolder
    origin: Origin
    frozen_models: dict[FrozenRef, StoredModel]
    """Those that the objective asks for."""
    objective: Objective | None
    """None for the cross-entropy."""
    pins: Pins
    catalog: Catalog
    uncut_stages: tuple[Stage, ...]

    @property
    def progress(self) -> Progress:
        return self.origin.progress

    @property
    def is_resume(self) -> bool:
        return self.origin.folder == self.run

    @property
    def may_change(self) -> bool:
        """Whether it may go on otherwise than it has come."""
        return self.request.allow_changes or self.origin.folder != self.request.run or self.progress.untouched

    @property
    def counts_epochs(self) -> bool:
        """Whether its length is known only once the data is open."""
        return any(stage.epochs for stage in self.config.all_stages[self.progress.stage :])


def resolve(request: Request, folder: RunFolder | None = None, adopted: bool = False) -> ResolvedRun:
    """`folder` is where the run will write, if that is not where it was asked to. `adopted`: see `MirrorState`."""
    origin = find_origin(request)
    past, progress = origin.folder, origin.progress
    config, uncut_stages = _merge(origin, request.overrides)

    if origin.stored and past != request.run:
        longer = extend_context(origin.stored.config.model, config.model, config.data.seq_len, request.overrides)
        config = dataclasses.replace(config, model=longer)
    config.check()
    for model in origin.models[1:]:
        dataclasses.replace(config, model=model.config).check()
    pins: Pins = {}
    if adopted and past == request.run and not request.allow_changes:
        require_same_past(origin, config)
    if past:
        check_resume(request, origin, config)
        if not progress.untouched:
            pins = drop_pins(past.pins(), progress.stage + (past == request.run))
    warn_of_idle_settings(request, config, progress.stage)
    if request.smoke:
        config = _shorten_for_smoke(config, progress)
    frozen, catalog = (
        open_frozen_models(config, origin, request.code),
        past.catalog(progress.step) if past else Catalog(),
    )
    objective = choose_objective(config, request.code)
    return ResolvedRun(request, config, folder or request.run, origin, frozen, objective, pins, catalog, uncut_stages)


def _merge(origin: Origin, overrides: Mapping[str, object]) -> tuple[Config, tuple[Stage, ...]]:
    """The config and, if `train.steps` cuts stages off, all of them. A later and longer one brings those back."""
    base, counted = origin.base, origin.stored.config if origin.stored else None
    settings = {**origin.inherited, **overrides, **origin.settled}
    if "train.steps" not in settings:
        return apply_overrides(base, settings, counted), () if "stages" in settings else origin.uncut_stages
    if origin.uncut_stages and "stages" not in settings:
        base, counted = dataclasses.replace(base, stages=origin.uncut_stages), None
    config = apply_overrides(base, settings, counted)
    whole = apply_overrides(base, {name: x for name, x in settings.items() if name != "train.steps"}, counted).stages
    return config, whole if len(whole) > len(config.stages) else ()


def _shorten_for_smoke(config: Config, progress: Progress) -> Config:
    """With one step left in each stage, one batch of validation, and nothing sent anywhere."""
    done = config.lengths[: progress.stage]
    left = [1] * (len(config.lengths) - len(done))
    left[0] += progress.step - sum(done)
    brief = {"validation.batches": 1, "checkpoint.every_epochs": 0}
    stages = [dataclasses.replace(stage, epochs=None, settings=stage.settings | brief) for stage in config.stages]
    local = {"train.epochs": None, "train.stop_at": None, "checkpoint.mirror": None, "wandb.project": None}
    return updated(config, brief | local | {"stages": stages}).with_lengths(done + left)


def apply_overrides(base: Config, overrides: Mapping[str, object], counted: Config | None = None) -> Config:
    """`counted` is an earlier config of the same run, which knows how many steps its epochs came to."""
    if "train.steps" in overrides:
        if overrides.get("train.epochs") is not None:
            raise UserError("--train.epochs and --train.steps both set the length of the run. Give one of them.")
        overrides = {**overrides, "train.epochs": None}
    if "validation.batches" in overrides:
        overrides = {**overrides, "validation.tokens": None}
    elif overrides.get("validation.tokens"):
        overrides = {**overrides, "validation.batches": ValidationConfig.batches}
    config = updated(base, overrides)
    paths = _with_absolute_paths({name: x for name, x in flatten(config).items() if name in (*_SOURCES, *_PATHS)})
    stages = [dataclasses.replace(stage, settings=_with_absolute_paths(stage.settings)) for stage in config.stages]
    config = updated(config, paths | {"stages": stages})

    lengths, known = config.lengths, counted.lengths if counted else []
    for index, (stage, steps) in enumerate(zip(config.all_stages, known, strict=False)):
        lengths[index] = steps if stage.epochs else lengths[index]
    if config.stages and "train.steps" in overrides:
        return _end_at(config.with_lengths(lengths), config.train.steps)
    return config.with_lengths(lengths)


def warn_of_idle_settings(request: Request, config: Config, first_stage: int) -> None:
    """Points out what was set, and would change nothing."""
    for name in request.overrides:
        if name.startswith("adapter.") and name != "adapter.kind" and config.adapter.kind == "none":
            raise UserError(f"{flag(name)} is for an adapter, and there is none. Add --adapter.kind lora or prompt.")
        if request.code.optimizer and name.startswith("optimizer.") and name not in _FOR_ANY_OPTIMIZER:
            log.warning("%s is a setting of jaxlm's own optimizers, and does not reach the one that you pass.", name)
        for index, stage in enumerate(config.stages):
            if index >= first_stage and name in stage.settings:
                log.warning("Stage %d sets its own %s, so %s does not apply there.", index + 1, name, flag(name))
    changed = {name for stage in config.in_each_stage() for name in differences(Config(), stage)}
    tasks = {stage.data.task for stage in config.in_each_stage()}
    for name, fitting in _FOR_TASKS.items():
        if name in changed and tasks.isdisjoint(fitting):
            log.warning("%s does nothing unless data.task is %s.", name, " or ".join(fitting))
    for name in sorted(name for name in changed if name.startswith("objective.") and name != "objective.kind"):
        kind = "dpo" if name in _FOR_DPO else "distill"
        if kind != config.objective.kind and name in request.overrides:
            raise UserError(f"{flag(name)} is for --objective.kind {kind}, not {config.objective.kind}. Set that too.")
        if kind != config.objective.kind:
            log.warning("%s does nothing unless objective.kind is %s.", name, kind)
    if request.code.model:  # it may read any field
        return
    for name in sorted(changed | request.overrides.keys()):
        section, _, field = name.partition(".")
        for_experts = section == "router" or name == "kernels.experts"
        if (section == "model" and not config.model.reads(field)) or (for_experts and not config.model.expert_layers):
            log.warning("%s does nothing for this %s model.", name, config.model.model_type)


def _with_absolute_paths(settings: Mapping[str, Any]) -> dict[str, Any]:
    def anchor(name: str, value: Any) -> Any:
        if name in _SOURCES:
            return [make_absolute(str(spec)) for spec in ([value] if isinstance(value, str) else value or ())]
        is_path = name in _PATHS and value and "://" not in str(value)
        return os.path.abspath(expand_home(value)) if is_path else value  # noqa: PTH100 - a link may be moved on

    return {name: anchor(name, value) for name, value in settings.items()}


def _end_at(config: Config, total: int) -> Config:
    """`--train.steps` is always the whole length. It stretches the last stage, or cuts the one in which it falls."""
    stages: list[Stage] = []
    left = total
    for stage in config.stages:
        if not stage.steps:
            raise UserError(f"Stage {len(stages) + 1} is not given in steps. Use --train.stop-at, or edit the config.")
        steps = left if len(stages) + 1 == len(config.stages) else min(left, stage.steps)
        stages.append(stage if steps == stage.steps else dataclasses.replace(stage, steps=steps, epochs=None))
        left -= steps
        if not left:
            break
    if len(stages) < len(config.stages):
        log.info("--train.steps %d ends the run in stage %d of %d.", total, len(stages), len(config.stages))
    return updated(config, {"stages": stages, "train.steps": total})
