"""Decides which settings may differ between a stored run and the command that resumes or branches it."""

import hashlib
import logging
from typing import Any

from jaxlm.config import Config
from jaxlm.config.model import sets_context
from jaxlm.config.run import DEFAULT_CONFIG
from jaxlm.config.values import differences, list_changes
from jaxlm.convert.from_run import read_frozen_models
from jaxlm.data.identity import ROW_SETTINGS
from jaxlm.data.readers.items import OWN_DATA
from jaxlm.errors import UserError
from jaxlm.launch.request import Request, UserCode, without_module
from jaxlm.objectives import builtin_objective
from jaxlm.objectives.base import UserObjective
from jaxlm.runs.folder import Description, RunFolder, persistent_config
from jaxlm.runs.progress import Progress
from jaxlm.tokenizer.base import Tokenizer
from jaxlm.tokenizer.loading import load_tokenizer

log = logging.getLogger(__name__)

Changes = dict[str, tuple[Any, Any]]
"""The old and the new value of each setting that differs. An argument of `jaxlm.train` is listed as `NAME=`."""

_NEEDS_ALLOW_CHANGES = ("objective.", "optimizer.", "schedule.", "train.batch_size", "train.seed", "train.freeze")
_AFFECTS_WEIGHTS = (*_NEEDS_ALLOW_CHANGES, "router.", "data.mask_documents")


def check_changes(
    request: Request,
    folder: RunFolder,
    stored: Description,
    progress: Progress,
    tokenizer: Tokenizer | None,
    config: Config,
) -> None:
    """Refuses or logs what `config` changes about the checkpoint in `folder`.

    Only the current stage is checked. Stages that have not begun may change freely.
    """
    is_branch = folder != request.folder
    require_user_code(request.code, folder, stored, config)
    _require_same_finished_stages(folder, stored.config, config, progress)
    old = stored.config.in_stage(progress.stage)
    new = persistent_config(config).in_stage(progress.stage)
    changes = _changed_settings(old, new, progress) | _changed_code(request.code, folder, stored)

    forbidden = _find_forbidden(changes, stored.config, is_branch)
    # Without validation data a part of the training data is held out, so adding or removing it changes the rows.
    if not (is_branch or progress.before_first_step) and bool(old.data.validation) != bool(new.data.validation):
        forbidden.append("data.validation")
    if "data.tokenizer" in changes and tokenizer is not None and not _refers_to(new.data.tokenizer, tokenizer):
        forbidden.append("data.tokenizer")
    if forbidden and is_branch:
        raise UserError(
            f"A branch of {folder.path} cannot have another model or tokenizer:\n{list_changes(changes, forbidden)}\n"
            "Leave out --config and these flags, or take only the weights, with --init-from."
        )
    if forbidden:
        raise UserError(
            f"{folder.path} cannot resume with another model, tokenizer or data:\n{list_changes(changes, forbidden)}\n"
            "Leave these as they were, choose another --run-dir, or start again with --fresh."
        )

    guarded = [name for name in changes if name.startswith(_NEEDS_ALLOW_CHANGES) or name.endswith("=")]
    if guarded and not (request.allow_changes or is_branch or progress.before_first_step):
        raise UserError(
            f"{folder.path} was trained with other settings:\n{list_changes(changes, guarded)}\n"
            "Add --allow-changes to continue with the new ones, or give only --run-dir to keep the old ones."
        )
    _log_changes(changes, stored.config, config, progress.stage)


def require_user_code(code: UserCode, folder: RunFolder, stored: Description, config: Config) -> None:
    """Refuses to continue without the Python objects that the run was trained with."""
    missing = {argument: name for argument, name in stored.code.items() if argument not in code.names}
    if OWN_DATA not in config.data.train:  # a branch may train on files in place of `data=`
        missing.pop("data", None)
    if missing:
        arguments = ", ".join(f"{argument}=<{name}>" for argument, name in missing.items())
        raise UserError(
            f"{folder.path} was trained with your own code, which a run folder does not store. "
            f"Resume it from Python, and pass the code again: jaxlm.train(..., {arguments})."
        )


def require_same_history(stored: Config, config: Config, progress: Progress) -> None:
    """For a command that found a run in its mirror. With other settings, the user probably wants a new run."""
    if progress.before_first_step:
        return
    stages = zip(stored.in_each_stage()[: progress.stage + 1], config.in_each_stage(), strict=False)
    for old, new in stages:
        changes = differences(old, new)
        names = [name for name in changes if name.startswith(_AFFECTS_WEIGHTS)]
        if names:
            raise UserError(
                f"{config.checkpoint.mirror} holds another run, with other settings:\n{list_changes(changes, names)}\n"
                "Choose another --checkpoint.mirror. To continue that run, add --allow-changes."
            )


def hash_training_settings(stage: Config, *more: object) -> str:
    """Hashes the settings that decide what a step does to the weights. Checkpoints store this hash.

    Settings at their default are left out, so that adding a field to the config keeps old hashes valid.
    """
    changes = differences(DEFAULT_CONFIG, stage)
    settings = {name: value for name, (_, value) in changes.items() if name.startswith(_AFFECTS_WEIGHTS)}
    return hashlib.sha256(repr((sorted(settings.items()), more)).encode()).hexdigest()[:12]


def _require_same_finished_stages(folder: RunFolder, stored: Config, config: Config, progress: Progress) -> None:
    stage = progress.stage
    lengths = config.lengths
    keeps_finished_stages = len(lengths) > stage and lengths[:stage] == stored.lengths[:stage]
    next_stage_starts_in_the_past = len(lengths) > stage + 1 and sum(lengths[: stage + 1]) < progress.step
    if not keeps_finished_stages or next_stage_starts_in_the_past:
        raise UserError(
            f"{folder.path} is at step {progress.step}, in stage {stage + 1}, and its stages have {stored.lengths} "
            f"steps. This command gives them {lengths} steps, but steps that are done cannot move to another stage. "
            "Branch from an earlier --step."
        )


def _changed_settings(old: Config, new: Config, progress: Progress) -> Changes:
    changes = differences(old, new)
    changes.pop("branch_from", None)
    changes.pop("from_step", None)
    if not progress.before_first_step:
        return changes
    # jaxlm has not trained an imported run yet, so only the settings that came from the imported file count.
    imported = ["model.", "adapter.", "data.tokenizer"]
    if progress.optimizer:
        imported += ["optimizer.", "schedule."]
    return {name: change for name, change in changes.items() if name.startswith(tuple(imported))}


def _changed_code(code: UserCode, folder: RunFolder, stored: Description) -> Changes:
    """Compares functions by name, without their module. Data is compared by its content, when it is opened."""
    changes: Changes = {}
    for argument, name in code.names.items():
        old_name = stored.code.get(argument, "jaxlm's own")
        if argument != "data" and without_module(old_name) != without_module(name):
            changes[f"{argument}="] = (old_name, name)

    if not builtin_objective(stored.config.objective).frozen_models:  # so any that are stored are the user's
        old_models = list(read_frozen_models(folder))
        new_models = UserObjective(code.objective).frozen_models if code.objective else []
        if set(old_models) != set(new_models):
            changes["frozen_models="] = (str(dict(old_models)), str(dict(new_models)))
    return changes


def _find_forbidden(changes: Changes, stored: Config, is_branch: bool) -> list[str]:
    """The changes to the model, and for a resume to the rows of data, that not even --allow-changes permits."""
    forbidden = [name for name in changes if name.startswith(("model.", "adapter."))]
    if not is_branch:
        return forbidden + [name for name in changes if name.removeprefix("data.") in ROW_SETTINGS]
    if len(stored.init_from) <= 1:  # a branch of a single model may extend its context
        return [name for name in forbidden if not sets_context(name, stored.model)]
    return forbidden


def _refers_to(ref: str, tokenizer: Tokenizer) -> bool:
    return ref != "bpe" and load_tokenizer(ref).fingerprint == tokenizer.fingerprint


def _log_changes(changes: Changes, stored: Config, config: Config, current_stage: int) -> None:
    lines = [list_changes(changes, list(changes))] if changes else []
    old_stages = dict(enumerate(stored.stages))
    new_stages = dict(enumerate(config.stages))
    for index in range(current_stage + 1, max(len(old_stages), len(new_stages))):
        if old_stages.get(index) != new_stages.get(index):
            lines.append(f"  stage {index + 1}: {old_stages.get(index)} -> {new_stages.get(index)}")
    if lines:
        log.info("Changed settings:\n%s", "\n".join(lines))
