"""A longer context for a model that has been trained, in a later stage or a branch."""

import dataclasses
from collections.abc import Collection

from jaxlm.config.model import ModelConfig
from jaxlm.config.values import differences

CONTEXT = "model.max_position_embeddings"
ORIGINAL_CONTEXT = "model.rope_original_max_position_embeddings"


def sets_context(name: str, model: ModelConfig) -> bool:
    """Whether a setting changes how positions turn, or how many there are, and no weight's shape or meaning."""
    is_rope = name.startswith("model.rope_") and name != "model.rope_interleave"
    return (is_rope or name == CONTEXT) and model.reads("rope_theta")


def extend_context(before: ModelConfig, after: ModelConfig, seq_len: int, named: Collection[str]) -> ModelConfig:
    """Fills in what is not `named`: under a new RoPE the context grows to the rows, and a stretch is of the old one."""
    if CONTEXT not in named and any(name.startswith("rope_") for name in differences(before, after)):
        after = dataclasses.replace(after, max_position_embeddings=max(after.max_position_embeddings, seq_len))
    return keep_original_context(before, after)


def keep_original_context(before: ModelConfig, after: ModelConfig) -> ModelConfig:
    """YaRN and Llama 3's RoPE stretch the context that the model was trained with, and not the new one."""
    has_grown = after.max_position_embeddings != before.max_position_embeddings
    if has_grown and after.rope_type in ("llama3", "yarn") and not after.rope_original_max_position_embeddings:
        after = dataclasses.replace(after, rope_original_max_position_embeddings=before.original_context)
    return after
