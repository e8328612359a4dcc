"""Opens a PyTorch or Lightning checkpoint, or a single safetensors file, as a model."""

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
from jaxlm.convert.stored import WEIGHTS_ONLY_HINT, StoredModel, TrainingState, translate_errors, translate_read_errors
from jaxlm.errors import UserError
from jaxlm.tokenizer.base import Tokenizer
from jaxlm.tokenizer.loading import tokenizer_in

log = logging.getLogger(__name__)


def open_file(file: Path, overrides: Mapping[str, object]) -> StoredModel:
    neighbours = _read_configs_beside(file)
    with translate_errors(file):
        checkpoint = bridge.read_checkpoint(file, neighbours, **parse_overrides(overrides))
    config = updated(ModelConfig(), checkpoint.config | dict(overrides), "model.")
    config.check()
    _require_original_context(file, config, overrides)
    own_tokenizer = _tokenizer_inside(checkpoint)
    weights = translate_read_errors(checkpoint.weights, file)
    return StoredModel(
        config=config,
        tokenizer=own_tokenizer or _tokenizer_beside(file, config),
        read=lambda: weights,
        read_training_state=functools.partial(training_state_of, checkpoint, file),
        layout=checkpoint.layout,
        lineage=describe_conversion(str(file)),
        is_tokenizer_guessed=own_tokenizer is None,
    )


def training_state_of(checkpoint: bridge.Checkpoint, ref: object) -> TrainingState | None:
    with translate_errors(ref, WEIGHTS_ONLY_HINT):
        optimizer = checkpoint.adamw()
    if optimizer is None:
        return None
    adamw, layout = optimizer
    adamw = dataclasses.replace(adamw, mu=translate_read_errors(adamw.mu, ref), nu=translate_read_errors(adamw.nu, ref))
    return TrainingState(adamw, layout, clip_norm=checkpoint.clip_norm, schedule=checkpoint.schedule(adamw))


def parse_overrides(overrides: Mapping[str, object]) -> dict[str, Any]:
    """Converts each override to its field's type. Those from the command line arrive as text."""
    config = updated(ModelConfig(), overrides, "model.")
    return {name: getattr(config, name) for name in overrides}


def _read_configs_beside(file: Path) -> list[dict[str, Any]]:
    configs = []
    for name in ("config.json", "config.yaml", "config.yml"):
        if not file.with_name(name).is_file():
            continue
        try:
            configs.append(read_settings(file.with_name(name)))
        except UserError as error:  # the user did not ask for this file, and it may belong to something else
            log.warning("%s is not used: %s", name, error)
    return configs


def _require_original_context(file: Path, config: ModelConfig, overrides: Mapping[str, object]) -> None:
    """RoPE scaling needs the context of the training, which is lost once `max_position_embeddings` is overridden."""
    if config.rope_type not in ("llama3", "yarn") or "max_position_embeddings" not in overrides:
        return
    field = ORIGINAL_CONTEXT.removeprefix("model.")
    if config.rope_original_max_position_embeddings is None and field not in overrides:
        raise UserError(
            f"rope_type {config.rope_type} needs the length of the context that {file} was trained with. "
            f"Give that as {field}."
        )


def _tokenizer_inside(checkpoint: bridge.Checkpoint) -> Tokenizer | None:
    with tempfile.TemporaryDirectory() as folder:
        for name, content in checkpoint.tokenizer.items():
            Path(folder, name).write_bytes(content)
        return tokenizer_in(Path(folder))


def _tokenizer_beside(file: Path, config: ModelConfig) -> Tokenizer | None:
    try:
        tokenizer = tokenizer_in(file.parent)
    except UserError as error:  # the user did not ask for it, and a command that needs a tokenizer will say so
        log.info("The tokenizer beside %s is not used: %s", file, error)
        return None
    if tokenizer is None or tokenizer.cut_to(config.vocab_size).vocab_size > config.vocab_size:
        return None
    log.info("Using the tokenizer beside %s.", file)
    return tokenizer
