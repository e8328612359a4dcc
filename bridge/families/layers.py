"""Helpers for config fields that many families share: the sizes of heads, and lists with an entry for each layer."""

from collections.abc import Sequence
from typing import Any

from bridge.errors import BridgeError
from bridge.families.table import Config, Shapes

SLIDING = "sliding_attention"
FULL = "full_attention"


def head_size(config: Config) -> int:
    return config["head_dim"] or config["hidden_size"] // config["num_attention_heads"]


def kv_heads(config: Config) -> int:
    return config["num_key_value_heads"] or config["num_attention_heads"]


def head_fields(config: Config) -> dict[str, Any]:
    """Returns the head fields, for which transformers would otherwise use the family's own defaults."""
    return {"head_dim": head_size(config), "num_key_value_heads": kv_heads(config)}


def infer_heads(shapes: Shapes, layer_types: Sequence[str], output: str, query_norm: str) -> dict[str, Any]:
    """Reads the head fields from the first attention layer of a hybrid model, whose queries have a norm by head."""
    attention = f"layers.{layer_types.index(FULL)}.self_attn"
    (size,) = shapes[f"{attention}.{query_norm}.weight"]
    return {
        "head_dim": size,
        "num_attention_heads": shapes[f"{attention}.{output}.weight"][1] // size,
        "num_key_value_heads": shapes[f"{attention}.k_proj.weight"][0] // size,
    }


def repeat_for_layers(pattern: Sequence[Any], config: Config) -> list[Any]:
    return [pattern[index % len(pattern)] for index in range(config["num_hidden_layers"])]


def every_nth_layer(n: int, config: Config, *, nth: Any, others: Any) -> list[Any]:
    return [nth if (index + 1) % n == 0 else others for index in range(config["num_hidden_layers"])]


def read_pattern(hf: Config, field: str, default: Sequence[Any]) -> list[Any]:
    """Shortens a config's per-layer list to the pattern that it repeats. For example, [1, 0, 1, 0] gives [1, 0]."""
    layer_count = hf["num_hidden_layers"]
    per_layer = hf.get(field) or repeat_for_layers(default, hf)
    if not isinstance(per_layer, list) or len(per_layer) < layer_count:
        raise BridgeError(f"The config's {field} must be a list with an entry for each of its {layer_count} layers.")
    per_layer = per_layer[:layer_count]
    for length in range(1, layer_count):
        if repeat_for_layers(per_layer[:length], hf) == per_layer:
            return per_layer[:length]
    return per_layer
