"""Decides what a command means: a new run, a resume or a branch, and with which settings and weights."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from jaxlm.config import Config, ModelConfig, updated
from jaxlm.convert.bases import read_bases
from jaxlm.convert.stored import StoredModel
from jaxlm.data.identity import drop_pins
from jaxlm.data.sources import Pins
from jaxlm.errors import UserError
from jaxlm.files import expand_home
from jaxlm.launch.init_from import TOKEN_IDS, initialised
from jaxlm.launch.overrides import apply_overrides, require_effect
from jaxlm.launch.resume import check_resume
from jaxlm.runs.folder import RunFolder
from jaxlm.runs.locating import locate
from jaxlm.runs.progress import Progress
from jaxlm.tokenizer.base import Tokenizer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Start:
    config: Config
    run: RunFolder
    origin: RunFolder | None = None
    """Holds the checkpoint to go on from: the run itself, or the one that it branches from. None for a new run."""
    progress: Progress = field(default_factory=Progress)
    sources: tuple[StoredModel, ...] = ()
    """The models that a new run starts from, or that an adapter's run keeps frozen."""
    tokenizer: Tokenizer | None = None
    """The run's or the source's. None when `data.tokenizer` is still to be loaded or trained."""
    pins: Pins = field(default_factory=dict)

    @property
    def peers(self) -> list[ModelConfig]:
        return [model.config for model in self.sources[1:]]


def resolve(
    run: RunFolder, config: Config | None, overrides: Mapping[str, Any], fresh: bool = False, changes: bool = False
) -> Start:
    """Settings come from `config` or else the run folder, then from `init_from`, and last from `overrides`."""
    start = _resolve(run, config, overrides, fresh, changes)
    require_effect(start.config, overrides, start.progress.stage)
    return start


def _resolve(run: RunFolder, config: Config | None, overrides: Mapping[str, Any], fresh: bool, changes: bool) -> Start:
    asked = updated(config or Config(), overrides)
    stored = run.config() if run.is_run() and not (fresh and config) else None
    if config is None and stored is None and not (asked.init_from or asked.branch_from):
        url = asked.checkpoint.mirror
        where = f"{run.path}, and only training fetches one from {url}" if url else run.path
        raise UserError(f"There is no run in {where}. Give --config a file or a preset, such as tiny.")
    base = config or stored or Config()
    if stored and run.steps() and not fresh:
        if asked.init_from and asked.init_from != stored.init_from:
            log.warning("%s exists, so it resumes and --init-from is not used. For a new run, set --run-dir.", run.path)
        spent_best = asked.from_step == "best" and (asked.init_from or asked.branch_from)  # it is stored as a number
        other_step = asked.from_step not in (None, stored.from_step) and not spent_best
        if other_step or asked.branch_from not in (None, stored.branch_from):
            raise UserError(
                f"{run.path} holds a run already. To start from that step, give --branch-from and --run-dir."
            )
        spent = {"branch_from": stored.branch_from, "from_step": stored.from_step}
        return _going_on(run, *locate(str(run.path), None), base, {**overrides, **spent}, changes)
    if config is None and stored:
        return _again(run, stored, overrides)
    return _branch(run, asked.branch_from, config, overrides) if asked.branch_from else _new(run, base, overrides)


def _again(run: RunFolder, stored: Config, overrides: Mapping[str, Any]) -> Start:
    """Starts a run anew from its stored settings: under --fresh, or after a kill before its first checkpoint."""
    wanted = updated(stored, overrides)
    if (wanted.init_from, wanted.branch_from) != (stored.init_from, stored.branch_from):  # it is to start elsewhere
        stored = updated(stored, {"from_step": None, "branch_from": None})
        ref = updated(stored, overrides).branch_from
        return _branch(run, ref, stored, overrides) if ref else _new(run, stored, overrides)
    if wanted.branch_from:
        return _branch(run, wanted.branch_from, stored, overrides)
    if source := run.imported_from():
        raise UserError(f"{run.path} was imported. To start again, import {source} into another folder.")
    frozen = read_bases(run) if stored.adapter.kind != "none" and (run.path / "base").exists() else []
    return _new(run, stored, overrides, [model.config for model in frozen] or [stored.model])


def _new(run: RunFolder, base: Config, overrides: Mapping[str, Any], earlier: Sequence[ModelConfig] = ()) -> Start:
    if not (refs := updated(base, overrides).init_from):
        (config := apply_overrides(base, overrides)).check()
        return Start(config, run)
    if run.path.resolve() in (expand_home(ref).resolve() for ref in refs):
        raise UserError(f"A run cannot replace its own base, {run.path}. Choose another --run-dir.")
    config, models, tokenizer = initialised(base, overrides, earlier)
    return Start(config, run, sources=tuple(models), tokenizer=tokenizer)


def _branch(run: RunFolder, ref: str, config: Config | None, overrides: Mapping[str, Any]) -> Start:
    if overrides.get("init_from"):
        raise UserError("--branch-from and --init-from both say where the weights come from. Give one of them.")
    origin, step = locate(ref, updated(config or Config(), overrides).from_step)
    if origin.path.resolve() == run.path.resolve():
        raise UserError(f"A branch of {ref} needs a folder of its own. Name another with --run-dir.")
    log.info("Branching from step %d of %s.", step, ref)
    base = config or updated(origin.config(), {"checkpoint.mirror": None, "wandb.name": None})
    return _going_on(run, origin, step, base, {**overrides, "from_step": step}, changes=True)


def _going_on(
    run: RunFolder, origin: RunFolder, step: int, base: Config, overrides: Mapping[str, Any], changes: bool
) -> Start:
    stored, progress, tokenizer = origin.config(), origin.progress(step), origin.tokenizer()
    inherited = {f"model.{name}": getattr(stored.model, name) for name in TOKEN_IDS}
    bases = read_bases(origin) if stored.adapter.kind != "none" else []
    if tokenizer is None and overrides.get("data.tokenizer") is None:
        raise UserError(f"{origin.path} holds no tokenizer. Name the one that its weights belong to, with --tokenizer.")
    if tokenizer is None and overrides["data.tokenizer"] == "bpe":
        log.warning(
            "The weights of %s mean nothing with a new tokenizer, so training all but starts again.", origin.path
        )
    if stored.init_from:  # it is spent, but what it settled stays settled
        base = dataclasses.replace(base, model=stored.model)
        context = min(model.max_position_embeddings for model in (stored.model, *(one.config for one in bases)))
        seq_len = min(base.data.seq_len, context - stored.adapter.prompt_length)
        inherited |= {"data.tokenizer": stored.data.tokenizer, "data.seq_len": seq_len}
    spent = {"name": stored.name, "init_from": stored.init_from, "from_scratch": stored.from_scratch}
    wanted = apply_overrides(base, inherited | dict(overrides) | spent, counted=stored)
    wanted.check()
    branch = origin != run
    check_resume(origin.path, stored, wanted, progress, tokenizer, allow_changes=changes, branch=branch)
    pins = drop_pins(origin.pins(), progress.stage + (not branch)) if not progress.untouched else {}
    return Start(wanted, run, origin, progress, tuple(bases), tokenizer, pins)
