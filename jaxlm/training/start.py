"""Decides what a command means: a new run or a resume, with which settings, tokenizer and weights."""

import dataclasses
import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jaxlm.checkpoints.references import StoredModel, open_model
from jaxlm.checkpoints.run_folder import RunFolder
from jaxlm.checkpoints.store import Progress, read_progress
from jaxlm.config import Config, updated
from jaxlm.config.values import differences, dotted, flag
from jaxlm.data.corpus import sample_text
from jaxlm.data.sources import Pins, Sources, anchored
from jaxlm.errors import UserError
from jaxlm.tokenizer.base import Tokenizer
from jaxlm.tokenizer.bpe import train_bpe
from jaxlm.tokenizer.loading import load_tokenizer, require_fit

log = logging.getLogger(__name__)

_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
# Changing one of these would make it another run, or move the data under the saved position.
_FIXED = (
    "model.",
    "data.seq_len",
    "data.column",
    "data.split",
    "data.encoding",
    "data.shuffle_window",
    "data.pad_id",
    "data.bin_dtype",
)
_GUARDED = ("optimizer.", "train.batch_size", "train.seed")


@dataclass(frozen=True)
class Start:
    config: Config
    run: RunFolder
    progress: Progress | None = None
    """Of the checkpoint to resume from. None for a new run."""
    source: StoredModel | None = None
    """The model that a new run starts from."""
    tokenizer: Tokenizer | None = None
    """The run's or the source's. None when `data.tokenizer` is still to be loaded or trained."""
    pins: Pins = field(default_factory=dict)


def resolve(
    config: Config | None, overrides: Mapping[str, Any], fresh: bool = False, allow_changes: bool = False
) -> Start:
    """Settings come from `config` or else the run folder, then from `init_from`, and last from `overrides`."""
    overrides = dotted(overrides)
    if "train.steps" in overrides:
        if overrides.get("train.epochs") is not None:
            raise UserError("--train.epochs and --train.steps both set the length of the run. Give one of them.")
        overrides = {**overrides, "train.epochs": None}
    asked = updated(config or Config(), overrides)
    run = RunFolder(Path(asked.run_dir or f"runs/{asked.name}").expanduser())
    run.require_run_or_vacant()
    stored = run.config() if run.is_run() and not (fresh and config) else None
    if config is None and stored is None and not asked.init_from:
        raise UserError(f"There is no run in {run.path} to resume. Give --config a file or a preset, such as tiny.")
    base = config or stored or Config()
    if stored and run.steps() and not fresh:
        if asked.init_from and asked.init_from != stored.init_from:
            log.warning("%s exists, so it resumes and --init-from is not used. For a new run, set --run-dir.", run.path)
        return _resume(run, stored, base, overrides, allow_changes)

    wanted = _applied(base, overrides)
    if len(wanted.init_from) != 1:
        wanted.check()
        return Start(wanted, run)
    ref = wanted.init_from[0]
    model_overrides = {name: value for name, value in overrides.items() if name.startswith("model.")}
    own_tokenizer = overrides.get("data.tokenizer")
    source = open_model(ref, tokenizer=None if own_tokenizer == "bpe" else own_tokenizer, overrides=model_overrides)
    if source.tokenizer is None and own_tokenizer is None:
        raise UserError(f"{ref} holds no tokenizer. Name one with --tokenizer.")
    if own_tokenizer == "bpe" and not wanted.from_scratch:
        raise UserError(f"The weights of {ref} mean nothing with a new tokenizer. Add --from-scratch, or use its own.")
    seq_len = min(base.data.seq_len, source.config.max_position_embeddings)
    inherited: dict[str, Any] = {"data.tokenizer": ref, "data.seq_len": seq_len}
    if own_tokenizer and wanted.from_scratch:
        inherited["model.eos_token_id"] = ()  # these are ids of the source's tokenizer
    wanted = _applied(dataclasses.replace(base, model=source.config), inherited | dict(overrides))
    wanted.check()
    return Start(wanted, run, source=source, tokenizer=None if own_tokenizer == "bpe" else source.tokenizer)


def with_tokenizer(start: Start, sources: Sources) -> tuple[Config, Tokenizer]:
    """The tokenizer, and the config with its special ids."""
    config, tokenizer, model = start.config, start.tokenizer, start.config.model
    if tokenizer is None and config.data.tokenizer == "bpe":
        log.info("Training a tokenizer of %d tokens.", model.vocab_size)
        tokenizer = train_bpe(sample_text(sources), model.vocab_size)
    tokenizer = tokenizer or load_tokenizer(config.data.tokenizer)
    require_fit(tokenizer, model.vocab_size)
    ids = {
        "bos_token_id": tokenizer.bos_id,
        "eos_token_id": tuple(dict.fromkeys((*model.eos_token_id, tokenizer.end_id))),
        "pad_token_id": tokenizer.pad_id,
    }
    return updated(config, {"model": ids}), tokenizer


def _applied(base: Config, overrides: Mapping[str, Any]) -> Config:
    config = updated(base, overrides)
    paths = {f"data.{name}": [*map(anchored, getattr(config.data, name))] for name in ("train", "validation")}
    return updated(config, paths)


def _resume(run: RunFolder, stored: Config, base: Config, overrides: Mapping[str, Any], allow_changes: bool) -> Start:
    progress, tokenizer = read_progress(run, run.steps()[-1]), run.tokenizer()
    inherited = {f"model.{name}": getattr(stored.model, name) for name in _TOKEN_IDS}
    if stored.init_from:  # it is spent, but what it settled stays settled
        base = dataclasses.replace(base, model=stored.model)
        seq_len = min(base.data.seq_len, stored.model.max_position_embeddings)
        inherited |= {"data.tokenizer": stored.data.tokenizer, "data.seq_len": seq_len}
    spent = {"name": stored.name, "init_from": stored.init_from, "from_scratch": stored.from_scratch}
    wanted = _applied(base, inherited | dict(overrides) | spent)
    if wanted.train.epochs:  # the steps follow from the epochs, once the tokens are counted
        wanted = updated(wanted, {"train.steps": stored.train.steps})
    changes = differences(stored, updated(wanted, {"run_dir": None, "train.stop_at": None}))
    if progress.step == 0:  # an import has no past to stay true to, but for its model
        changes = {name: change for name, change in changes.items() if name.startswith(("model.", "data.tokenizer"))}

    fixed = [name for name in changes if name.startswith(_FIXED)]
    if bool(stored.data.validation) != bool(wanted.data.validation) and progress.step:
        fixed.append("data.validation")  # it decides whether the start of the data is held out
    if "data.tokenizer" in changes and tokenizer is not None and not _names(wanted.data.tokenizer, tokenizer):
        fixed.append("data.tokenizer")
    if fixed:
        raise UserError(
            f"{run.path} cannot resume with another model, tokenizer or data:\n{_listed(changes, fixed)}\n"
            "Leave these as they were, choose another --run-dir, or start again with --fresh."
        )
    if (guarded := [name for name in changes if name.startswith(_GUARDED)]) and not allow_changes:
        raise UserError(
            f"{run.path} was trained with other settings:\n{_listed(changes, guarded)}\n"
            "Add --allow-changes to go on with the new ones, or give --run-dir alone to keep the old."
        )
    if changes:
        log.info("Changed settings:\n%s", _listed(changes, list(changes)))
    wanted.check()
    return Start(wanted, run, progress, tokenizer=tokenizer, pins=run.pins() if progress.step else {})


def _names(ref: str, tokenizer: Tokenizer) -> bool:
    return ref != "bpe" and load_tokenizer(ref).fingerprint == tokenizer.fingerprint


def _listed(changes: Mapping[str, tuple[Any, Any]], names: list[str]) -> str:
    return "\n".join(f"  {flag(name)}: {changes[name][0]} -> {changes[name][1]}" for name in names)
