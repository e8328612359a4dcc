"""Decides where a run starts, from the command and from what the run folder holds.

| The folder holds | The command | It is |
|---|---|---|
| a checkpoint | has no --fresh | a resume |
| a run with no checkpoint, or any run under --fresh | has no --config | a restart from its settings |
| anything else | has --branch-from | a branch of another run's checkpoint |
| anything else | | a new run, from --init-from or from random weights |

A command with both --init-from and --data.train describes a whole fine-tune, so it is a new run and never a restart.
"""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from jaxlm.config import Config, ModelConfig, Stage, ValidationConfig, updated
from jaxlm.config.model import CONTEXT, ORIGINAL_CONTEXT, TOKEN_IDS
from jaxlm.config.run import DEFAULT_CONFIG
from jaxlm.config.values import flatten
from jaxlm.convert.from_run import read_bases
from jaxlm.convert.stored import StoredModel
from jaxlm.errors import UserError
from jaxlm.files import expand_home
from jaxlm.launch.init_from import open_init_from, warn_of_ignored_model_settings
from jaxlm.launch.request import Request
from jaxlm.launch.resume import require_user_code
from jaxlm.runs.folder import CHECKSUMS, Description, RunFolder
from jaxlm.runs.locating import locate
from jaxlm.runs.progress import Progress
from jaxlm.tokenizer.base import Tokenizer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Origin:
    """Where a run starts. Its settings are merged in this order: `base`, `inherited`, the flags, and `fixed`."""

    base: Config
    """The config file, the stored config or the defaults."""
    inherited: dict[str, Any] = field(default_factory=dict)
    """Settings that come with the checkpoint or the model. A flag overrides them."""
    fixed: dict[str, Any] = field(default_factory=dict)
    """Settings that override even a flag, such as the number that `--step best` stands for."""
    folder: RunFolder | None = None
    """The folder with the checkpoint to continue from: the run's own, or a branch's parent. None for a new run."""
    progress: Progress = field(default_factory=Progress)
    models: tuple[StoredModel, ...] = ()
    """The models of --init-from for a new run. For a resumed adapter, the frozen base models."""
    tokenizer: Tokenizer | None = None
    """The checkpoint's or the model's tokenizer. None if `data.tokenizer` still has to be loaded or trained."""
    stored: Description | None = None
    """The settings under which the checkpoint was made."""
    uncut_stages: tuple[Stage, ...] = ()
    """Every stage as first given, if `base` is a stored config whose last stages `train.steps` has dropped."""

    @property
    def stored_config(self) -> Config | None:
        return self.stored.config if self.stored else None

    @property
    def generation_config(self) -> dict[str, Any]:
        if self.folder:
            return self.folder.generation_config()
        return self.models[0].generation_config if self.models else {}


def find_origin(request: Request) -> Origin:
    folder = request.folder
    names_a_start = bool(request.config_with_flags.init_from or request.config_with_flags.branch_from)
    if folder.is_run() and folder.steps() and not request.fresh:
        stored = folder.description()
        return _repeat_unsaved_branch(request, stored) or _resume(request, stored)
    # A restart takes the stored settings. But a command that has --init-from or --branch-from, and no --fresh, corrects
    # a run that never saved, and takes nothing from it.
    may_restart = request.config is None and not request.is_fine_tune
    if folder.is_run() and may_restart and (request.fresh or not names_a_start):
        stored = folder.description()
        return dataclasses.replace(_restart(request, stored), uncut_stages=stored.uncut_stages)
    if request.config is None and not names_a_start:
        url = request.config_with_flags.checkpoint.mirror
        about_mirror = f" Only `jaxlm train` without --dry-run downloads one from {url}." if url else ""
        raise UserError(
            f"There is no run in {folder.path}.{about_mirror} Give --config a file or a preset, such as tiny."
        )
    if request.config_with_flags.branch_from:
        return _branch(request, request.config)
    return _start_new(request, request.config or DEFAULT_CONFIG)


def _resume(request: Request, latest: Description) -> Origin:
    _require_same_start(request.config_with_flags, latest.config, request.folder)
    folder, step = locate(str(request.folder.path), None)
    # If the newest checkpoints are damaged, the one that is left may be from before the latest change of settings.
    stored = latest if latest.since <= step else folder.description(step)
    start = {"branch_from": latest.config.branch_from, "from_step": latest.config.from_step}
    origin = _from_checkpoint(request, folder, step, stored, request.config or latest.config, start)
    return origin if request.config else dataclasses.replace(origin, uncut_stages=latest.uncut_stages)


def _require_same_start(wanted: Config, stored: Config, folder: RunFolder) -> None:
    """A resume may repeat the --init-from, --branch-from and --step that began the run, but may not name others."""

    def identify(config: Config) -> object:
        return [expand_home(ref).resolve() for ref in config.init_from], config.from_scratch

    if wanted.init_from and not wanted.branch_from and identify(wanted) != identify(stored):
        raise UserError(
            f"{folder.path} holds a run that began from {stored.describe_start()}, but this command names "
            f"{wanted.describe_start()}. Choose another --run-dir. To resume that run, give only its --run-dir."
        )
    same_steps: list[object] = [None, stored.from_step]
    if wanted.init_from or wanted.branch_from:
        same_steps.append("best")  # the run has stored the number that it stood for
    if wanted.from_step not in same_steps or wanted.branch_from not in (None, stored.branch_from):
        raise UserError(
            f"{folder.path} already holds a run, which did not begin from the checkpoint that this command names. "
            "To resume it, leave out --step and --branch-from. To branch, give --branch-from and a new --run-dir."
        )


def _repeat_unsaved_branch(request: Request, stored: Description) -> Origin | None:
    """Starts a branch again if its only checkpoint is the one copied from its parent, and the parent still has that.

    Such a branch has no history of its own, so the command may correct its settings. Returns None for any other run.
    """
    wanted = request.config_with_flags
    step = stored.parent_step
    if step is None or request.folder.steps() != [step]:
        return None
    if wanted.branch_from != stored.config.branch_from or wanted.from_step not in (None, step, "best"):
        return None
    try:
        parent, _ = locate(str(wanted.branch_from), step)
        parent_checksums = (parent.checkpoint(step) / CHECKSUMS).read_bytes()
        checksums = (request.folder.checkpoint(step) / CHECKSUMS).read_bytes()
    except (UserError, OSError):
        return None
    return _branch(request, request.config, step) if checksums == parent_checksums else None


def _restart(request: Request, description: Description) -> Origin:
    """Starts a run again from its stored settings: under --fresh, or after a kill before its first checkpoint."""
    folder = request.folder
    stored = description.config
    wanted = request.with_flags(stored)
    require_user_code(request.code, folder, description, wanted)
    if (wanted.init_from, wanted.branch_from) != (stored.init_from, stored.branch_from):  # a flag names a new start
        base = dataclasses.replace(stored, from_step=None, branch_from=None)
        return _branch(request, base) if request.config_with_flags.branch_from else _start_new(request, base)
    if wanted.branch_from:
        return _branch(request, stored)
    source = folder.imported_from()
    if source:
        raise UserError(f"{folder.path} was imported. To start again, import {source} into another folder.")
    bases = []
    if stored.adapter.kind != "none" and (folder.path / "base").exists():
        bases = [model.config for model in read_bases(folder)]
    return _start_new(request, stored, stored_models=bases or [stored.model])


def _branch(request: Request, config: Config | None, step: int | None = None) -> Origin:
    """Without a `config`, a branch takes its parent's. `step` overrides the command's --step."""
    if request.overrides.get("init_from"):
        raise UserError("--branch-from and --init-from both say where the weights come from. Give one of them.")
    wanted = request.with_flags(config or DEFAULT_CONFIG)
    ref = str(wanted.branch_from)
    parent, step = locate(ref, wanted.from_step if step is None else step)
    if parent.path.resolve() == request.folder.path.resolve():
        raise UserError(f"A branch of {ref} needs a folder of its own. Name another with --run-dir.")
    log.info("Branching from step %d of %s.", step, ref)
    # An imported checkpoint was made without data, so the folder's latest settings stand in for its own.
    stored = parent.description(None if parent.progress(step).before_first_step else step)
    base = config or updated(stored.config, {"checkpoint.mirror": None, "wandb.name": None})
    origin = _from_checkpoint(request, parent, step, stored, base, {"from_step": step})
    return origin if config else dataclasses.replace(origin, uncut_stages=stored.uncut_stages)


def _from_checkpoint(
    request: Request, folder: RunFolder, step: int, description: Description, base: Config, start: Mapping[str, object]
) -> Origin:
    """The origin of a resume or a branch. `start` has the values to store for `branch_from` and `from_step`."""
    stored = description.config
    is_branch = folder != request.folder
    tokenizer = folder.tokenizer()
    if tokenizer is None:
        _require_named_tokenizer(request, folder)
    bases = read_bases(folder) if stored.adapter.kind != "none" else []

    # The run chose these values itself, so a config file does not have them.
    inherited = {f"model.{name}": getattr(stored.model, name) for name in TOKEN_IDS}
    if base.adapter.tokens is None:
        inherited["adapter.tokens"] = stored.adapter.tokens
    if stored.validation.tokens is None and base.validation.tokens == ValidationConfig.tokens:
        inherited["validation.tokens"] = None  # keeps validating on the same rows
    if stored.data.has_turns and "data.task" in request.overrides and not request.config_with_flags.data.has_turns:
        inherited["validation.score"] = ()  # the new task has no prompts to answer
    if stored.branch_from and not is_branch:  # the run may have extended the context when it branched
        values = flatten(stored)
        inherited |= {name: values[name] for name in (CONTEXT, ORIGINAL_CONTEXT)}

    # The model of --init-from is not opened again. The stored config has its architecture and its tokenizer.
    if stored.init_from:
        if is_branch and request.config:
            warn_of_ignored_model_settings(base.model, stored.model, request.overrides)
        base = dataclasses.replace(base, model=stored.model)
        models = [request.with_flags(base).model, *(other.config for other in bases[1:])]
        context = min(model.max_position_embeddings for model in models)
        inherited["data.seq_len"] = min(base.data.seq_len, context - stored.adapter.prompt_length)
        inherited["data.tokenizer"] = stored.data.tokenizer

    fixed = {**start, "name": stored.name, "init_from": stored.init_from, "from_scratch": stored.from_scratch}
    return Origin(base, inherited, fixed, folder, folder.progress(step), tuple(bases), tokenizer, description)


def _require_named_tokenizer(request: Request, folder: RunFolder) -> None:
    """For a run that was imported from a file without a tokenizer."""
    named = request.overrides.get("data.tokenizer")
    if named is None:
        raise UserError(f"{folder.path} holds no tokenizer. Name the one that its weights belong to, with --tokenizer.")
    if named == "bpe":
        raise UserError(
            f"The weights of {folder.path} mean nothing with a new tokenizer. Name theirs with --tokenizer, or take "
            "only the architecture, with --init-from and --from-scratch."
        )


def _start_new(request: Request, base: Config, stored_models: Sequence[ModelConfig] = ()) -> Origin:
    """For a restart, `stored_models` are the architectures that the run had, with the flags of its first start."""
    wanted = request.with_flags(base)
    refs = wanted.init_from
    if not refs:
        return Origin(base)
    if any(expand_home(ref).resolve() == request.folder.path.resolve() for ref in refs):
        raise UserError(f"A run cannot replace its own base, {request.folder.path}. Choose another --run-dir.")
    start = open_init_from(base, wanted, request.overrides, stored_models)
    if request.code.model is None:
        start.models[0].require_built_in(refs[0], "Start from it in Python, with jaxlm.train(..., model=...).")
    base = dataclasses.replace(base, model=start.models[0].config)
    return Origin(base, start.inherited, start.fixed, models=tuple(start.models), tokenizer=start.tokenizer)
