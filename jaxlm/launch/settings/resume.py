"""What may differ between a stored run and the command that goes on with it."""

import hashlib
import logging
from collections.abc import Mapping
from typing import Any

from jaxlm.config import Config
from jaxlm.config.model import sets_context
from jaxlm.config.values import differences, list_changes
from jaxlm.data.identity import ROW_SETTINGS
from jaxlm.errors import UserError
from jaxlm.launch.request import Request
from jaxlm.launch.settings.origin import Origin
from jaxlm.optimizers.schedule import Schedule, schedule_of
from jaxlm.runs.folder import persistent_config
from jaxlm.runs.progress import Progress
from jaxlm.tokenizer.base import Tokenizer
from jaxlm.tokenizer.loading import load_tokenizer

log = logging.getLogger(__name__)

Changes = Mapping[str, tuple[Any, Any]]

_GUARDED = ("objective.", "optimizer.", "schedule.", "train.batch_size", "train.seed", "train.freeze")
_DECISIVE = (*_GUARDED, "router.", "data.mask_documents")


def check_resume(request: Request, origin: Origin, wanted: Config) -> None:
    """Prints the changes, or refuses them. A branch may take other data, and stages still to come may change freely."""
    assert origin.folder is not None
    assert origin.stored is not None
    folder, stored, progress, tokenizer = origin.folder.path, origin.stored.config, origin.progress, origin.tokenizer
    branch = origin.folder != request.run
    allow_changes = request.allow_changes or branch or progress.untouched
    request.code.require_given(origin.folder, origin.stored, wanted)
    stage, lengths = progress.stage, wanted.lengths
    cut_short = len(lengths) > stage + 1 and sum(lengths[: stage + 1]) < progress.step
    if len(lengths) <= stage or lengths[:stage] != stored.lengths[:stage] or cut_short:
        raise UserError(
            f"{folder} is at step {progress.step}, in stage {stage + 1} of stages of {stored.lengths} steps, which "
            f"does not fit stages of {lengths} steps. What is over cannot change; branch from an earlier --step."
        )
    old, new = stored.in_stage(stage), persistent_config(wanted).in_stage(stage)
    changes = {name: x for name, x in differences(old, new).items() if name not in ("branch_from", "from_step")}
    if progress.untouched:  # it has no past to stay true to, but for its model
        brought = ("model.", "adapter.", "data.tokenizer", *(("optimizer.", "schedule.") if progress.optimizer else ()))
        changes = {name: change for name, change in changes.items() if name.startswith(brought)}
    changes |= request.code.changes_from(origin.folder, origin.stored)

    fixed = [name for name in changes if name.startswith(("model.", "adapter."))]
    if branch and len(stored.init_from) <= 1:
        fixed = [name for name in fixed if not sets_context(name, stored.model)]
    if not branch:
        fixed += [name for name in changes if name.removeprefix("data.") in ROW_SETTINGS]
        if bool(old.data.validation) != bool(new.data.validation) and not progress.untouched:
            fixed.append("data.validation")  # it decides whether a part of the data is held out
    if "data.tokenizer" in changes and tokenizer is not None and not _refers_to(new.data.tokenizer, tokenizer):
        fixed.append("data.tokenizer")
    if fixed and branch:
        raise UserError(
            f"A branch of {folder} cannot have another model or tokenizer:\n{list_changes(changes, fixed)}\n"
            "Leave out --config and these flags, or take only the weights, with --init-from."
        )
    if fixed:
        raise UserError(
            f"{folder} cannot resume with another model, tokenizer or data:\n{list_changes(changes, fixed)}\n"
            "Leave these as they were, choose another --run-dir, or start again with --fresh."
        )
    guarded = [name for name in changes if name.startswith(_GUARDED) or name.endswith("=")]
    if guarded and not allow_changes:
        raise UserError(
            f"{folder} was trained with other settings:\n{list_changes(changes, guarded)}\n"
            "Add --allow-changes to go on with the new ones, or give --run-dir alone to keep the old."
        )
    lines = [list_changes(changes, list(changes))] if changes else []
    before, after = (dict(enumerate(config.stages)) for config in (stored, wanted))
    for index in sorted(before.keys() | after.keys()):
        if index > stage and before.get(index) != after.get(index):
            lines.append(f"  stage {index + 1}: {before.get(index)} -> {after.get(index)}")
    if lines:
        log.info("Changed settings:\n%s", "\n".join(lines))


def require_same_past(origin: Origin, wanted: Config) -> None:
    """For a command that has found a run in its mirror. With other settings, it more likely means a run of its own."""
    assert origin.stored is not None
    stored = origin.stored.config
    for stage in range(0 if origin.progress.untouched else min(origin.progress.stage + 1, len(wanted.all_stages))):
        changes = differences(stored.in_stage(stage), wanted.in_stage(stage))
        if decisive := [name for name in changes if name.startswith(_DECISIVE)]:
            raise UserError(
                f"{wanted.checkpoint.mirror} holds another run, with other settings:\n"
                f"{list_changes(changes, decisive)}\n"
                "Choose another --checkpoint.mirror or, to go on with that run, add --allow-changes."
            )


def hash_decisive(stage: Config, *more: object) -> str:
    """Of the settings that decide what a step does to the weights. Defaults are left out, so fields can be added."""
    settings = {name: new for name, (_, new) in differences(Config(), stage).items() if name.startswith(_DECISIVE)}
    return hashlib.sha256(repr((sorted(settings.items()), more)).encode()).hexdigest()[:12]


def choose_rewarm(origin: Origin, wanted: Config) -> tuple[int, float] | None:
    """Where a run that is or was extended warms up again. An import's length is the one that it had all along."""
    progress = origin.progress
    if origin.stored is None or progress.untouched:
        return None
    old = schedule_of(origin.stored.config, progress.stage, progress.rewarm)
    return schedule_of(wanted, progress.stage).after(old, progress.step).rewarm


def announce_schedule(stored: Config, new: Schedule, progress: Progress) -> None:
    """Says what a new length or a new schedule does to the rate."""
    old, step = schedule_of(stored, progress.stage, progress.rewarm), progress.step
    if old == new or not 0 < step < new.start + new.steps:
        return
    steps = new.count_rewarm_steps(step) if new.rewarm and new.rewarm[0] == step else 1
    log.info(
        "The schedule was %s over %d steps, and is now %s over %d. So the rate goes from %.3g at step %d to %.3g "
        "at step %d, and ends at %.3g.",
        *(old.config.kind, old.steps, new.config.kind, new.steps),
        *(old(step - 1), step, new(step + steps - 1), step + steps, new(new.start + new.steps - 1)),
    )


def _refers_to(ref: str, tokenizer: Tokenizer) -> bool:
    return ref != "bpe" and load_tokenizer(ref).fingerprint == tokenizer.fingerprint
