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
from jaxlm.config.settings_files import read_settings
from jaxlm.convert.cards import describe_conversion
from jaxlm.convert.stored import (
    WITHOUT_OPTIMIZER,
    StoredModel,
    Training,
    guard_tensors,
    override_config,
    translate_errors,
)
from jaxlm.errors import UserError
from jaxlm.tokenizer.base import Tokenizer
from jaxlm.tokenizer.loading import tokenizer_in

log = logging.getLogger(__name__)


def open_file(file: Path, overrides: Mapping[str, object], wants_tokenizer: bool) -> StoredModel:
    names = ("config.json", "config.yaml", "config.yml")
    neighbours = [_neighbour(beside) for beside in map(file.with_name, names) if beside.is_file()]
    with translate_errors(file):
        checkpoint = bridge.read_checkpoint(file, neighbours, **parse_overrides(overrides))
    config = override_config(ModelConfig(), checkpoint.config | dict(overrides))
    tokenizer = _tokenizer_of(checkpoint, file, config) if wants_tokenizer else None
    weights = guard_tensors(checkpoint.weights, file)
    training, lineage = functools.partial(training_of, file, checkpoint), describe_conversion(str(file))
    return StoredModel(config, tokenizer, lambda: weights, training, checkpoint.layout, lineage=lineage)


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


def _tokenizer_of(checkpoint: bridge.Checkpoint, file: Path, config: ModelConfig) -> Tokenizer | None:
    with tempfile.TemporaryDirectory() as folder:
        for name, content in checkpoint.tokenizer.items():
            Path(folder, name).write_bytes(content)
        if held := tokenizer_in(Path(folder)):
            return held
    beside = tokenizer_in(file.parent)
    if beside is None or beside.vocab_size > config.vocab_size:
        return None
    log.info("Using the tokenizer beside %s. --tokenizer names another.", file)
    return beside
