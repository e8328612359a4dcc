"""Merges the config file, the stored run and the flags into the run's config, and refuses what cannot work.

Resolving trains nothing, and reads data only to choose the defaults of a new fine-tune. What has to be measured
exactly, such as the steps in an epoch, is left to `plan`.
"""

import dataclasses
import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jaxlm.config import Config, Stage, ValidationConfig, updated
from jaxlm.config.model import extend_context, sets_context
from jaxlm.config.run import DEFAULT_CONFIG, LENGTHS
from jaxlm.config.sections import PROMPT_TASKS
from jaxlm.config.values import differences, flag, flatten
from jaxlm.convert.from_run import FrozenRef
from jaxlm.convert.importing import require_schedule
from jaxlm.convert.stored import StoredModel
from jaxlm.data.cache import Catalog
from jaxlm.data.identity import drop_pins
from jaxlm.data.sources import Pins, make_absolute
from jaxlm.errors import UserError
from jaxlm.files import expand_home
from jaxlm.inference.scorers import Scorer
from jaxlm.launch.devices import fit_to_devices
from jaxlm.launch.fine_tuning import choose_prompt_task, choose_settings, choose_task
from jaxlm.launch.frozen_models import open_frozen_models
from jaxlm.launch.length import keep_one_length, steps_for_budget, with_total_steps
from jaxlm.launch.origin import Origin, find_origin
from jaxlm.launch.recipe import choose_batch_size, recipe_settings
from jaxlm.launch.request import Request
from jaxlm.launch.resume import check_changes, require_same_history
from jaxlm.launch.scorers import is_score, open_scorers
from jaxlm.models.execution import check_kernel_names
from jaxlm.objectives import OBJECTIVES
from jaxlm.objectives.base import Objective
from jaxlm.runs.folder import RunFolder
from jaxlm.runs.progress import Progress

log = logging.getLogger(__name__)

_TASKS_OF_SETTING = {
    "data.pack": ("chat", "tokenized", "preference", "classification", *PROMPT_TASKS),
    "data.separator": ("text",),
    "data.fields": ("chat", "preference", *PROMPT_TASKS),
    "data.roles": ("chat", "preference", *PROMPT_TASKS),
    "data.turns": ("chat", "preference"),
}
_SETTINGS_OF_ANY_OPTIMIZER = ("optimizer.lr", "optimizer.clip_norm")


@dataclass(frozen=True)
class ResolvedRun:
    request: Request
    config: Config
    folder: RunFolder
    """The folder to write to. It is the request's folder, except for a smoke run."""
    origin: Origin
    objective: Objective
    frozen_models: dict[FrozenRef, StoredModel]
    """The models that the objective asks for."""
    scorers: dict[str, Scorer]
    """The scorers of generated answers, by their entries in `validation.score`."""
    pins: Pins
    """Records of the data that each stage began with, by which a resume detects a change. Planning adds to them."""
    catalog: Catalog
    """The sizes of the chunks that were tokenized so far. With them, a resume finds its place without a token cache."""
    uncut_stages: tuple[Stage, ...]
    """Every stage as first given, if the run's length drops the last ones. Extending the run brings those back."""

    @property
    def progress(self) -> Progress:
        return self.origin.progress

    @property
    def is_resume(self) -> bool:
        """Whether the run continues from a checkpoint in the folder that it writes to."""
        return self.origin.folder == self.folder

    @property
    def is_checked_as_resume(self) -> bool:
        """Also true for a smoke run of an existing run, which is checked as a resume, but written as a branch."""
        return self.origin.folder == self.request.folder

    @property
    def needs_timing(self) -> bool:
        """Whether the length is in minutes, and no earlier command has turned those into steps."""
        if not self.config.train.minutes:
            return False
        return steps_for_budget(self.config, self.origin.stored_config, self.progress) is None

    @property
    def counts_epochs(self) -> bool:
        """Whether the length is known only once the data has been counted."""
        return any(stage.epochs for stage in self.config.all_stages[self.progress.stage :])

    def with_total_steps(self, steps: int) -> "ResolvedRun":
        """Completes the settings of a run in minutes, once timing has turned those into steps."""
        config, uncut_stages = with_total_steps(self.config, steps)
        return dataclasses.replace(self, config=config, uncut_stages=uncut_stages)


def resolve(
    request: Request, folder: RunFolder | None = None, *, adopted_mirror: bool = False, use_devices: bool = True
) -> ResolvedRun:
    """Works out the settings of a new, resumed or branched run.

    Args:
        request: The command.
        folder: Where the run will write, if that is not the request's folder.
        adopted_mirror: See `Session.adopted_mirror`.
        use_devices: Whether to fit stored settings, such as `parallel.fsdp`, to this machine's devices.
    """
    origin = find_origin(request)
    if request.is_fine_tune:
        origin = _with_fine_tuning_defaults(request, origin, use_devices)
    progress = origin.progress
    is_checked_as_resume = origin.folder == request.folder

    config, uncut_stages = _merge(origin, request.overrides)
    batch_size = choose_batch_size(config, request, origin)
    if batch_size:  # a budget of tokens comes to a different number of steps with the recipe's batch
        config, uncut_stages = _merge(origin, request.overrides | {"train.batch_size": batch_size})
    if config.recipe:
        config.check()
        config = updated(config, recipe_settings(config, request, origin))
    if origin.stored and not is_checked_as_resume:
        config = _extend_context_of_branch(origin.stored.config, config, progress.stage, request.overrides)
    best_mode = _choose_best_mode(request, origin.stored_config, config)
    if best_mode != config.checkpoint.best_mode:
        config = updated(config, {"checkpoint.best_mode": best_mode})

    objective = request.code.choose_objective(config)
    _check(config, origin, objective)
    if origin.folder and origin.stored:
        if adopted_mirror and is_checked_as_resume and not request.allow_changes:
            require_same_history(origin.stored.config, config, progress)
        check_changes(request, origin.folder, origin.stored, progress, origin.tokenizer, config)
        if progress.before_first_step and request.config is None:
            require_schedule(origin.folder, request.overrides)
    check_unused_settings(request, config, progress.stage)

    if use_devices and (origin.folder or request.config is None):
        config = fit_to_devices(config, request.overrides)
    if request.smoke:
        config = _shorten_for_smoke_run(config, progress)
    return ResolvedRun(
        request=request,
        config=config,
        folder=folder or request.folder,
        origin=origin,
        objective=objective,
        frozen_models=open_frozen_models(objective, config, origin, request),
        scorers=open_scorers(request, config, progress.stage),
        pins=_read_pins(origin, is_checked_as_resume),
        catalog=origin.folder.catalog(progress.step) if origin.folder else Catalog(),
        uncut_stages=uncut_stages,
    )


def _with_fine_tuning_defaults(request: Request, origin: Origin, use_devices: bool) -> Origin:
    """A config is a whole recipe, so only its task and objective are filled in. A stored run keeps what it has."""
    stored = origin.stored_config
    if stored and request.config is None:
        return origin
    config = updated(origin.base, keep_one_length({**origin.inherited, **request.overrides, **origin.fixed}))
    if request.config is None and origin.tokenizer:
        new_tokens = len(origin.models[0].new_tokens) if origin.models else 0
        chosen = choose_settings(request, config, origin.tokenizer, use_devices, new_tokens)
    elif stored and stored.data.task == "text":
        chosen = {}
    else:
        chosen = choose_task(request, config, origin.tokenizer)
    return dataclasses.replace(origin, inherited=origin.inherited | chosen)


def _merge(origin: Origin, flags: Mapping[str, object]) -> tuple[Config, tuple[Stage, ...]]:
    """Returns the config, and all of its stages if its length cuts some off."""
    changes = _keep_one_validation_limit(keep_one_length({**origin.inherited, **flags, **origin.fixed}))
    steps = changes.pop("train.steps", None)  # it is the total over all stages, so it is applied last
    if changes.get("objective.kind", origin.base.objective.kind) == "grpo":
        changes["data.task"] = choose_prompt_task(changes.get("data.task", origin.base.data.task), flags)
    uncut_stages = () if "stages" in changes else origin.uncut_stages
    config = _apply(origin.base, changes, origin.stored_config)
    if steps is None and not (config.train.tokens or config.train.minutes):
        return config, uncut_stages

    if uncut_stages:  # the new length may reach stages that the old one cut off
        config = _apply(dataclasses.replace(origin.base, stages=uncut_stages), changes, None)
    if steps is None:
        total = steps_for_budget(config, origin.stored_config, origin.progress)
    else:
        total = updated(config.train, {"steps": steps}, "train.").steps  # checks the flag's type and range
    if total is None:  # minutes that have not been timed yet
        return config, ()
    return with_total_steps(config, total)


def _keep_one_validation_limit(changes: dict[str, object]) -> dict[str, object]:
    """`validation.batches` and `validation.tokens` both limit a validation. A flag for one resets the other."""
    if "validation.batches" in changes:
        return changes | {"validation.tokens": None}
    if changes.get("validation.tokens"):
        return changes | {"validation.batches": ValidationConfig.batches}
    return changes


def _apply(base: Config, settings: Mapping[str, object], stored: Config | None) -> Config:
    """Applies the settings, makes paths absolute, and takes the steps of stages in epochs from the `stored` config."""
    config = updated(base, settings)
    lengths = config.lengths
    if stored:
        for index, (stage, steps) in enumerate(zip(config.all_stages, stored.lengths, strict=False)):
            if stage.epochs:
                lengths[index] = steps

    changes = config.length_settings(lengths)
    changes["stages"] = tuple(
        dataclasses.replace(stage, settings=stage.settings | _absolute_paths(stage.settings))
        for stage in changes["stages"]
    )
    return updated(config, changes | _absolute_paths(flatten(config)))


def _absolute_paths(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that hold paths, made absolute so that a run can be resumed from any working directory."""
    absolute: dict[str, Any] = {}
    for name, value in settings.items():
        if name in ("data.train", "data.validation"):
            sources = [value] if isinstance(value, str) else value
            absolute[name] = [make_absolute(str(source)) for source in sources or ()]
        elif name in ("data.chat_template", "data.cache_dir") and value and "://" not in str(value):
            absolute[name] = os.path.abspath(expand_home(value))  # noqa: PTH100 - a link may point elsewhere later
    return absolute


def _extend_context_of_branch(parent: Config, config: Config, stage: int, flags: Mapping[str, object]) -> Config:
    changed = [name for name in differences(parent, config) if sets_context(name, parent.model)]
    if changed and parent.in_stage(stage).model != parent.model:
        raise UserError(f"A stage of that run has set its context, so give {changed[0]} to a further stage instead.")
    return dataclasses.replace(config, model=extend_context(parent.model, config.model, config.data.seq_len, flags))


def _choose_best_mode(request: Request, stored: Config | None, config: Config) -> str:
    """A run stores min or max, and keeps that while it ranks by the same metric."""
    mode = config.checkpoint.best_mode
    metric = config.checkpoint.best_metric
    # A config's mode is meant for its own metric, and not for a score that a flag names.
    is_from_config = request.config is not None and (
        request.config.checkpoint.best_metric == metric or not is_score(metric, config)
    )
    if mode != "auto" and (is_from_config or "checkpoint.best_mode" in request.overrides):
        return mode
    if is_score(metric, config):
        has_ranked_by_it = (
            stored and stored.checkpoint.best_metric == metric and "checkpoint.best_mode" not in request.overrides
        )
        return stored.checkpoint.best_mode if stored and has_ranked_by_it else "max"
    if stored and is_score(stored.checkpoint.best_metric, stored):  # the stored mode was chosen for a score
        return "min"
    return "min" if mode == "auto" else mode


def _check(config: Config, origin: Origin, objective: Objective) -> None:
    config.check()
    for other in origin.models[1:]:  # the further models that share a soft prompt
        dataclasses.replace(config, model=other.config).check()
    objective.check(config)
    check_kernel_names(config.kernels)


def _read_pins(origin: Origin, is_checked_as_resume: bool) -> Pins:
    """Keeps the pins of the stages whose data must not change. A branch may change that of the current stage too."""
    if origin.folder is None or origin.progress.before_first_step:
        return {}
    first_changeable_stage = origin.progress.stage + 1 if is_checked_as_resume else origin.progress.stage
    return drop_pins(origin.folder.pins(), first_changeable_stage)


def _shorten_for_smoke_run(config: Config, progress: Progress) -> Config:
    """Leaves one step in each stage and one batch of validation, and turns off all uploads."""
    finished = config.lengths[: progress.stage]
    remaining = [1] * (len(config.lengths) - len(finished))
    remaining[0] += progress.step - sum(finished)
    short = {"validation.batches": 1, "validation.answers": 2, "checkpoint.every_epochs": 0}
    changes = config.length_settings(finished + remaining)
    changes["stages"] = tuple(
        dataclasses.replace(stage, epochs=None, settings=stage.settings | short) for stage in changes["stages"]
    )
    turned_off = dict.fromkeys((*LENGTHS[1:], "train.stop_at", "checkpoint.mirror", "wandb.project"))
    return updated(config, changes | short | turned_off)


def check_unused_settings(request: Request, config: Config, first_stage: int) -> None:
    """Refuses a flag that would have no effect, and warns of such a setting in a config file."""
    for name in request.overrides:
        _check_flag_applies(name, request, config, first_stage)

    changed: set[str] = set()
    for stage in config.in_each_stage():
        changed |= differences(DEFAULT_CONFIG, stage).keys()
    tasks = {stage.data.task for stage in config.in_each_stage()}
    for name, its_tasks in _TASKS_OF_SETTING.items():
        if name in changed and tasks.isdisjoint(its_tasks):
            log.warning("%s does nothing unless data.task is %s.", name, " or ".join(its_tasks))

    for name in sorted(changed | request.overrides.keys()):
        is_changed_by_flag = name in changed and name in request.overrides
        if name == "objective.beta" and name in request.overrides and config.objective.kind == "grpo":
            raise UserError("--objective.beta is for dpo. What TRL calls beta in GRPO is --objective.kl-weight.")
        if name.startswith("objective.") and name != "objective.kind" and name in changed:
            _check_objective_reads(name, config.objective.kind, is_changed_by_flag)
        if not request.code.model:  # a user's own model may read any field
            _check_model_reads(name, config, is_changed_by_flag)


def _check_flag_applies(name: str, request: Request, config: Config, first_stage: int) -> None:
    if name.startswith("adapter.") and name != "adapter.kind" and config.adapter.kind == "none":
        raise UserError(f"{flag(name)} is for an adapter, and there is none. Add --adapter.kind lora or prompt.")
    if request.code.optimizer and name.startswith("optimizer.") and name not in _SETTINGS_OF_ANY_OPTIMIZER:
        raise UserError(f"{name} is for jaxlm's own optimizers, and would not reach yours. Set it in optimizer=.")
    if config.stages and all(name in stage.settings for stage in config.stages):
        raise UserError(f"Every stage sets its own {name}, so {flag(name)} would do nothing. Edit the stages.")
    for index, stage in enumerate(config.stages):
        if index >= first_stage and name in stage.settings:
            log.warning("Stage %d sets its own %s, so %s does not apply there.", index + 1, name, flag(name))


def _check_objective_reads(name: str, kind: str, is_flag: bool) -> None:
    field = name.removeprefix("objective.")
    if field in OBJECTIVES[kind].settings:
        return
    readers = " or ".join(other for other, objective in OBJECTIVES.items() if field in objective.settings)
    if is_flag:
        raise UserError(f"{flag(name)} is for --objective.kind {readers}, not {kind}. Set that too.")
    log.warning("%s does nothing unless objective.kind is %s.", name, readers)


def _check_model_reads(name: str, config: Config, is_flag: bool) -> None:
    model = config.model
    section, _, field = name.partition(".")
    if section == "model":
        is_unused = not model.reads(field)
    else:
        is_unused = (section == "router" or name == "kernels.experts") and not model.expert_layers
    if is_unused and is_flag and section == "model":
        raise UserError(f"{flag(name)} does nothing for a {model.model_type} model. Leave it out.")
    if is_unused:
        log.warning("%s does nothing for this %s model.", name, model.model_type)
