"""Merges a run's settings, once, and refuses what cannot be."""

import dataclasses
import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jaxlm.config import Config, Stage, ValidationConfig, updated
from jaxlm.config.model import extend_context, sets_context
from jaxlm.config.run import LENGTHS
from jaxlm.config.values import differences, flag, flatten
from jaxlm.convert.from_run import FrozenRef
from jaxlm.convert.importing import require_schedule
from jaxlm.convert.stored import StoredModel
from jaxlm.data.cache import Catalog
from jaxlm.data.identity import drop_pins
from jaxlm.data.sources import Pins, make_absolute
from jaxlm.errors import UserError
from jaxlm.files import expand_home
from jaxlm.launch.request import Request
from jaxlm.launch.settings.budget import count_steps, end_at, keep_one_length
from jaxlm.launch.settings.objective import choose_objective, open_frozen_models
from jaxlm.launch.settings.origin import Origin, find_origin
from jaxlm.launch.settings.recipe import choose_batch_size, follow_recipe
from jaxlm.launch.settings.resume import check_resume, require_same_past
from jaxlm.models.execution import check_kernel_names
from jaxlm.objectives.base import Objective
from jaxlm.runs.folder import RunFolder
from jaxlm.runs.progress import Progress

log = logging.getLogger(__name__)

_SOURCES = ("data.train", "data.validation")
_PATHS = ("data.chat_template", "data.cache_dir")
_FOR_TASKS: dict[str, tuple[str, ...]] = {"data.pack": ("chat", "tokenized"), "data.separator": ("text",)}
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
        """Whether it may go on otherwise than it has come. A branch's first checkpoint is its origin's."""
        stored = self.origin.stored
        branches = self.origin.folder != self.request.run or (stored and stored.borrowed_step == self.progress.step)
        return bool(self.request.allow_changes or branches or self.progress.untouched)

    @property
    def needs_timing(self) -> bool:
        """Whether it has minutes that are not yet steps."""
        stored = self.origin.stored.config if self.origin.stored else None
        return bool(self.config.train.minutes) and count_steps(self.config, stored, self.progress) is None

    @property
    def counts_epochs(self) -> bool:
        """Whether its length is known only once the data is open."""
        return any(stage.epochs for stage in self.config.all_stages[self.progress.stage :])


def resolve(request: Request, folder: RunFolder | None = None, adopted: bool = False) -> ResolvedRun:
    """`folder` is where the run will write, if that is not where it was asked to. `adopted`: see `MirrorState`."""
    origin = find_origin(request)
    past, progress = origin.folder, origin.progress
    config, uncut_stages = _merge(origin, request.overrides)
    if batch_size := choose_batch_size(config, request, origin):
        config, uncut_stages = _merge(origin, request.overrides | {"train.batch_size": batch_size})
    config = follow_recipe(config, request, origin)

    if origin.stored and past != request.run:
        config = _extend_branch(origin.stored.config, config, progress.stage, request.overrides)
    config.check()
    check_kernel_names(config.kernels)
    for model in origin.models[1:]:
        dataclasses.replace(config, model=model.config).check()
    pins: Pins = {}
    if adopted and past == request.run and not request.allow_changes:
        require_same_past(origin, config)
    if past:
        check_resume(request, origin, config)
        if progress.untouched and request.config is None:
            require_schedule(past, request.overrides)
        if not progress.untouched:
            pins = drop_pins(past.pins(), progress.stage + (past == request.run))
    check_idle_settings(request, config, progress.stage)
    if request.smoke:
        config = _shorten_for_smoke(config, progress)
    frozen = open_frozen_models(config, origin, request)
    catalog = past.catalog(progress.step) if past else Catalog()
    objective = choose_objective(config, request.code)
    return ResolvedRun(request, config, folder or request.run, origin, frozen, objective, pins, catalog, uncut_stages)


def _merge(origin: Origin, overrides: Mapping[str, object]) -> tuple[Config, tuple[Stage, ...]]:
    """The config and, if its length cuts stages off, all of them. A later and longer one brings those back."""
    base, stored = origin.base, origin.stored.config if origin.stored else None
    settings, counted = keep_one_length({**origin.inherited, **overrides, **origin.settled}), stored
    steps = settings.pop("train.steps", None)
    has_length = steps is not None or any(getattr(updated(base, settings).train, x) for x in ("tokens", "minutes"))
    if not has_length:
        return apply_overrides(base, settings, counted), () if "stages" in settings else origin.uncut_stages
    if origin.uncut_stages and "stages" not in settings:
        base, counted = dataclasses.replace(base, stages=origin.uncut_stages), None
    whole = apply_overrides(base, settings, counted)
    typed = steps is not None and updated(whole, {"train.steps": steps}).train.steps
    config = end_at(whole, total) if (total := typed or count_steps(whole, stored, origin.progress)) else whole
    return config, whole.stages if len(whole.stages) > len(config.stages) else ()


def _extend_branch(stored: Config, config: Config, stage: int, overrides: Mapping[str, object]) -> Config:
    named = [name for name in differences(stored, config) if sets_context(name, stored.model)]
    if named and stored.in_stage(stage).model != stored.model:
        raise UserError(f"A stage of that run has set its context, so give {named[0]} to a further stage instead.")
    return dataclasses.replace(config, model=extend_context(stored.model, config.model, config.data.seq_len, overrides))


def _shorten_for_smoke(config: Config, progress: Progress) -> Config:
    """With one step left in each stage, one batch of validation, and nothing sent anywhere."""
    done = config.lengths[: progress.stage]
    left = [1] * (len(config.lengths) - len(done))
    left[0] += progress.step - sum(done)
    brief = {"validation.batches": 1, "checkpoint.every_epochs": 0}
    stages = [dataclasses.replace(stage, epochs=None, settings=stage.settings | brief) for stage in config.stages]
    local = dict.fromkeys((*LENGTHS[1:], "train.stop_at", "checkpoint.mirror", "wandb.project"))
    return updated(config, brief | local | {"stages": stages}).with_lengths(done + left)


def apply_overrides(base: Config, overrides: Mapping[str, object], counted: Config | None = None) -> Config:
    """`counted` is an earlier config of the same run, which knows how many steps its epochs came to."""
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
    return config.with_lengths(lengths)


def check_idle_settings(request: Request, config: Config, first_stage: int) -> None:
    """Refuses a flag that would not give what it asks for, and points out other settings that change nothing."""
    for name in request.overrides:
        if name.startswith("adapter.") and name != "adapter.kind" and config.adapter.kind == "none":
            raise UserError(f"{flag(name)} is for an adapter, and there is none. Add --adapter.kind lora or prompt.")
        if request.code.optimizer and name.startswith("optimizer.") and name not in _FOR_ANY_OPTIMIZER:
            raise UserError(f"{name} is for jaxlm's own optimizers, and would not reach yours. Set it in optimizer=.")
        if config.stages and all(name in stage.settings for stage in config.stages):
            raise UserError(f"Every stage sets its own {name}, so {flag(name)} would do nothing. Edit the stages.")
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
            if section == "model" and name in request.overrides and name in changed:
                raise UserError(f"{flag(name)} does nothing for a {config.model.model_type} model. Leave it out.")
            log.warning("%s does nothing for this %s model.", name, config.model.model_type)


def _with_absolute_paths(settings: Mapping[str, Any]) -> dict[str, Any]:
    def anchor(name: str, value: Any) -> Any:
        if name in _SOURCES:
            return [make_absolute(str(spec)) for spec in ([value] if isinstance(value, str) else value or ())]
        is_path = name in _PATHS and value and "://" not in str(value)
        return os.path.abspath(expand_home(value)) if is_path else value  # noqa: PTH100 - a link may be moved on

    return {name: anchor(name, value) for name, value in settings.items()}
