"""Decides what a command means: a new run, a restart, a resume or a branch, and what each brings to the settings."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from jaxlm.config import Config, ModelConfig, Stage, ValidationConfig, updated
from jaxlm.config.model import CONTEXT, ORIGINAL_CONTEXT, TOKEN_IDS
from jaxlm.config.values import flatten
from jaxlm.convert.from_run import read_bases
from jaxlm.convert.stored import StoredModel
from jaxlm.errors import UserError
from jaxlm.files import expand_home
from jaxlm.launch.request import Request
from jaxlm.launch.session import describe_start
from jaxlm.launch.settings.init_from import open_starting_point, report_unused
from jaxlm.runs.folder import CHECKSUMS, Description, RunFolder
from jaxlm.runs.locating import locate
from jaxlm.runs.progress import Progress
from jaxlm.tokenizer.base import Tokenizer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Origin:
    """Where a run starts. Its settings are `base`, then `inherited`, then the overrides, and last `settled`."""

    base: Config
    inherited: dict[str, Any] = field(default_factory=dict)
    settled: dict[str, Any] = field(default_factory=dict)
    folder: RunFolder | None = None
    """Holds the checkpoint to go on from: the run itself, or the one that it branches from. None for a new run."""
    progress: Progress = field(default_factory=Progress)
    models: tuple[StoredModel, ...] = ()
    """Those that a new run starts from, or that an adapter's run keeps frozen."""
    tokenizer: Tokenizer | None = None
    """The run's or the first model's. None when `data.tokenizer` is still to be loaded or trained."""
    stored: Description | None = None
    """What held in `folder` at that checkpoint."""
    uncut_stages: tuple[Stage, ...] = ()
    """Those of `base`, if it is stored and `train.steps` has cut some off."""

    @property
    def generation_config(self) -> dict[str, Any]:
        if self.folder:
            return self.folder.generation_config()
        return self.models[0].generation_config if self.models else {}


def find_origin(request: Request) -> Origin:
    run, config, asked = request.run, request.config, request.asked
    stored = run.description() if run.is_run() and not (request.fresh and config) else None
    if stored and run.steps() and not request.fresh:
        return _branch_again(request, stored) or _resume(request, stored)
    is_corrected = not request.fresh and (asked.init_from or asked.branch_from)  # a failed start lends it nothing
    if stored and config is None and not is_corrected:
        return dataclasses.replace(_restart(request, stored), uncut_stages=stored.uncut_stages)
    if config is None and not (asked.init_from or asked.branch_from):
        url = asked.checkpoint.mirror
        where = f"{run.path}, and only training fetches one from {url}" if url else run.path
        raise UserError(f"There is no run in {where}. Give --config a file or a preset, such as tiny.")
    return _branch(request, config) if asked.branch_from else _start_new(request, config or Config())


def _branch_again(request: Request, stored: Description) -> Origin | None:
    """A branch that has saved nothing of its own is a failed start, as long as its origin still has that step."""
    run, asked, step = request.run, request.asked, stored.borrowed_step
    same_start = asked.branch_from == stored.config.branch_from and asked.from_step in (None, step, "best")
    if step is None or run.steps() != [step] or not same_start:
        return None
    try:
        theirs = locate(str(asked.branch_from), step)[0].checkpoint(step) / CHECKSUMS
        is_same = theirs.read_bytes() == (run.checkpoint(step) / CHECKSUMS).read_bytes()
    except (UserError, OSError):
        return None
    pinned = dataclasses.replace(request, overrides=request.overrides | {"from_step": step})
    return _branch(pinned, request.config) if is_same else None


def _resume(request: Request, latest: Description) -> Origin:
    run, asked, stored = request.run, request.asked, latest.config
    if asked.init_from and not asked.branch_from and _identify_start(asked) != _identify_start(stored):
        raise UserError(
            f"{run.path} holds a run that began from {describe_start(stored)}, and this command names "
            f"{describe_start(asked)}. Choose another --run-dir or, to resume that run, give its --run-dir alone."
        )
    spent_best = asked.from_step == "best" and (asked.init_from or asked.branch_from)  # it is stored as a number
    other_step = asked.from_step not in (None, stored.from_step) and not spent_best
    if other_step or asked.branch_from not in (None, stored.branch_from):
        raise UserError(f"{run.path} holds a run already. To start from that step, give --branch-from and --run-dir.")
    folder, step = locate(str(run.path), None)
    spent = {"branch_from": stored.branch_from, "from_step": stored.from_step}
    then = latest if latest.since <= step else folder.description(step)  # later checkpoints may be lost
    origin = _continue(request, folder, step, then, request.config or stored, spent)
    return dataclasses.replace(origin, uncut_stages=() if request.config else latest.uncut_stages)


def _identify_start(config: Config) -> object:
    """A folder is the same however its path is spelled."""
    return [str(expand_home(ref).resolve()) for ref in config.init_from], config.from_scratch


def _restart(request: Request, description: Description) -> Origin:
    """Starts a run anew from its stored settings: under --fresh, or after a kill before its first checkpoint."""
    run, stored = request.run, description.config
    wanted = request.preview(stored)
    request.code.require_given(run, description, wanted)
    if (wanted.init_from, wanted.branch_from) != (stored.init_from, stored.branch_from):  # it is to start elsewhere
        stored = dataclasses.replace(stored, from_step=None, branch_from=None)
        return _branch(request, stored) if request.asked.branch_from else _start_new(request, stored)
    if wanted.branch_from:
        return _branch(request, stored)
    if source := run.imported_from():
        raise UserError(f"{run.path} was imported. To start again, import {source} into another folder.")
    frozen = read_bases(run) if stored.adapter.kind != "none" and (run.path / "base").exists() else []
    return _start_new(request, stored, [model.config for model in frozen] or [stored.model])


def _branch(request: Request, config: Config | None) -> Origin:
    if request.overrides.get("init_from"):
        raise UserError("--branch-from and --init-from both say where the weights come from. Give one of them.")
    wanted = request.preview(config or Config())
    ref = str(wanted.branch_from)
    folder, step = locate(ref, wanted.from_step)
    if folder.path.resolve() == request.run.path.resolve():
        raise UserError(f"A branch of {ref} needs a folder of its own. Name another with --run-dir.")
    log.info("Branching from step %d of %s.", step, ref)
    then = folder.description(None if folder.progress(step).untouched else step)  # an import has no data of its own
    base = config or updated(then.config, {"checkpoint.mirror": None, "wandb.name": None})
    origin = _continue(request, folder, step, then, base, {"from_step": step})
    return dataclasses.replace(origin, uncut_stages=() if config else then.uncut_stages)


def _continue(
    request: Request, folder: RunFolder, step: int, then: Description, base: Config, spent: Mapping[str, object]
) -> Origin:
    stored, tokenizer = then.config, folder.tokenizer()
    named_tokenizer = request.overrides.get("data.tokenizer")
    if tokenizer is None and named_tokenizer is None:
        raise UserError(f"{folder.path} holds no tokenizer. Name the one that its weights belong to, with --tokenizer.")
    if tokenizer is None and named_tokenizer == "bpe":
        raise UserError(
            f"The weights of {folder.path} mean nothing with a new tokenizer. Name theirs with --tokenizer, or take "
            "only the architecture, with --init-from and --from-scratch."
        )
    bases = read_bases(folder) if stored.adapter.kind != "none" else []
    inherited = {f"model.{name}": getattr(stored.model, name) for name in TOKEN_IDS}
    if base.adapter.tokens is None:
        inherited["adapter.tokens"] = stored.adapter.tokens
    if stored.validation.tokens is None and base.validation.tokens == ValidationConfig.tokens:
        inherited["validation.tokens"] = None  # it goes on with the rows that it has been scored on
    if stored.branch_from and folder == request.run:  # the branch may have filled these in
        inherited |= {name: flatten(stored)[name] for name in (CONTEXT, ORIGINAL_CONTEXT)}
    if stored.init_from:  # it is spent, but what it settled stays settled
        if folder != request.run and request.config:
            report_unused(base.model, stored.model, request.overrides)
        base = dataclasses.replace(base, model=stored.model)
        models = (request.preview(base).model, *(one.config for one in bases[1:]))
        context = min(model.max_position_embeddings for model in models)
        seq_len = min(base.data.seq_len, context - stored.adapter.prompt_length)
        inherited |= {"data.tokenizer": stored.data.tokenizer, "data.seq_len": seq_len}
    settled = {**spent, "name": stored.name, "init_from": stored.init_from, "from_scratch": stored.from_scratch}
    return Origin(base, inherited, settled, folder, folder.progress(step), tuple(bases), tokenizer, then)


def _start_new(request: Request, base: Config, earlier: Sequence[ModelConfig] = ()) -> Origin:
    """`earlier` are the models as this run had them, if it starts again from its own stored settings."""
    wanted = request.preview(base)
    refs = wanted.init_from
    if not refs:
        return Origin(base)
    if request.run.path.resolve() in (expand_home(ref).resolve() for ref in refs):
        raise UserError(f"A run cannot replace its own base, {request.run.path}. Choose another --run-dir.")
    start = open_starting_point(base, wanted, request.overrides, earlier)
    if request.code.model is None:
        start.models[0].require_built_in(refs[0], "Start from it in Python, with jaxlm.train(..., model=...).")
    base = dataclasses.replace(base, model=start.models[0].config)
    return Origin(base, start.inherited, start.settled, models=tuple(start.models), tokenizer=start.tokenizer)
