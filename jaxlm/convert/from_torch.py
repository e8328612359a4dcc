"""Opens a PyTorch or a Lightning checkpoint."""

import dataclasses
import functools
import logging
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import bridge
from jaxlm.config import ModelConfig, updated
from jaxlm.config.loading import read_settings
from jaxlm.config.model import ORIGINAL_CONTEXT
from jaxlm.convert.cards import describe_conversion
from jaxlm.convert.stored import (
    WITHOUT_OPTIMIZER,
    StoredModel,
    Training,
    guard_tensors,
    translate_errors,
)
from jaxlm.errors import UserError
from jaxlm.tokenizer.base import Tokenizer
from jaxlm.tokenizer.loading import tokenizer_in

log = logging.getLogger(__name__)


def open_file(file: Path, overrides: Mapping[str, object]) -> StoredModel:
    names = ("config.json", "config.yaml", "config.yml")
    neighbours = [_neighbour(beside) for beside in map(file.with_name, names) if beside.is_file()]
    with translate_errors(file):
        checkpoint = bridge.read_checkpoint(file, neighbours, **parse_overrides(overrides))
    config = updated(ModelConfig(), checkpoint.config | dict(overrides), "model.")
    config.check()
    _require_original_context(file, config, overrides)
    held = _held_tokenizer(checkpoint)
    weights = guard_tensors(checkpoint.weights, file)
    return StoredModel(
        config,
        held or _tokenizer_beside(file, config),
        lambda: weights,
        functools.partial(training_of, file, checkpoint),
        checkpoint.layout,
        lineage=describe_conversion(str(file)),
        is_tokenizer_guessed=held is None,
    )


def training_of(ref: object, checkpoint: bridge.Checkpoint) -> Training | None:
    with translate_errors(ref, WITHOUT_OPTIMIZER):
        if (found := checkpoint.adamw()) is None:
            return None
    adamw = dataclasses.replace(found[0], mu=guard_tensors(found[0].mu, ref), nu=guard_tensors(found[0].nu, ref))
    return Training(adamw, found[1], clip_norm=checkpoint.clip_norm)


def parse_overrides(overrides: Mapping[str, object]) -> dict[str, Any]:
    """Each value as its field's type, since those from the command line are text."""
    config = updated(ModelConfig(), overrides, "model.")
    return {name: getattr(config, name) for name in overrides}


def _neighbour(file: Path) -> dict[str, Any]:
    try:
        return read_settings(file)
    except UserError as error:  # nobody has named it, and it may belong to something else
        log.warning("%s is not used: %s", file.name, error)
        return {}


def _require_original_context(file: Path, config: ModelConfig, overrides: Mapping[str, object]) -> None:
    """The new context has taken the place of any that the file states."""
    original = ORIGINAL_CONTEXT.removeprefix("model.")
    is_stretched = config.rope_type in ("llama3", "yarn") and "max_position_embeddings" in overrides
    if is_stretched and config.rope_original_max_position_embeddings is None and original not in overrides:
        raise UserError(
            f"rope_type {config.rope_type} stretches the context that {file} was trained with. Give that as {original}."
        )


def _held_tokenizer(checkpoint: bridge.Checkpoint) -> Tokenizer | None:
    with tempfile.TemporaryDirectory() as folder:
        for name, content in checkpoint.tokenizer.items():
            Path(folder, name).write_bytes(content)
        return tokenizer_in(Path(folder))


def _tokenizer_beside(file: Path, config: ModelConfig) -> Tokenizer | None:
    try:
        beside = tokenizer_in(file.parent)
    except UserError as error:  # nobody has named it, and whatever needs a tokenizer will ask for one
        log.info("The tokenizer beside %s is not used: %s", file, error)
        return None
    if beside is None or beside.cut_to(config.vocab_size).vocab_size > config.vocab_size:
        return None
    log.info("Taking the tokenizer beside %s for its own.", file)
    return beside
