"""Granite, which is Llama with four constant factors, and Granite 4's dense models, stored as `granitemoehybrid`."""

from collections.abc import Iterator
from typing import Any

from bridge.errors import BridgeError
from bridge.families.layers import FULL, head_fields, head_size, repeat_for_layers
from bridge.families.llama import LLAMA, attention, infer_attention_sizes
from bridge.families.table import Config, Fused, Shapes, TensorSpec, infer_basic_sizes, linear, tensor

_MULTIPLIERS = ("embedding_multiplier", "residual_multiplier", "attention_multiplier", "logits_scaling")
_ATTENTION = "attention"  # Granite 4's files call a layer with full attention this


def _extra_fields(config: Config) -> dict[str, Any]:
    return head_fields(config) | {"attention_multiplier": config["attention_multiplier"] or head_size(config) ** -0.5}


GRANITE = LLAMA._replace(
    description="Granite 3, which has Llama's keys",
    architecture="GraniteForCausalLM",
    defaults=LLAMA.defaults | dict.fromkeys(_MULTIPLIERS, 1.0),
    required=(*LLAMA.required, *_MULTIPLIERS),
    config_is_borrowed=False,
    extra_hf_fields=_extra_fields,
)


def _hybrid_table(config: Config) -> Iterator[TensorSpec]:
    width = config["hidden_size"]
    inner = config["intermediate_size"]
    yield tensor("embed_tokens.weight", config["vocab_size"], width)
    for index in range(config["num_hidden_layers"]):
        layer = f"layers.{index}"
        yield tensor(f"{layer}.input_layernorm.weight", width)
        yield tensor(f"{layer}.post_attention_layernorm.weight", width)
        for part, projection in enumerate(("gate_proj", "up_proj")):
            fused = Fused(f"model.{layer}.shared_mlp.input_linear.weight", part, parts=2)
            yield TensorSpec(f"{layer}.mlp.{projection}.weight", (inner, width), keys=(), fused=fused)
        yield from linear(f"{layer}.mlp.down_proj", inner, width, key=f"model.{layer}.shared_mlp.output_linear")
        yield from attention(config, index)
    yield tensor("norm.weight", width)
    if not config["tie_word_embeddings"]:
        yield from linear("lm_head", width, config["vocab_size"])


def _infer_hybrid_sizes(shapes: Shapes, known: Config) -> dict[str, Any]:
    sizes = infer_basic_sizes(shapes) | infer_attention_sizes(shapes, known)
    return sizes | {
        "shared_intermediate_size": shapes["layers.0.shared_mlp.output_linear.weight"][1],
        "layer_types": repeat_for_layers([_ATTENTION], sizes),
        "num_local_experts": 0,
    }


def _read_hybrid_fields(hf: Config) -> dict[str, Any]:
    """Without these fields, transformers gives the model Mamba layers and experts."""
    layer_types = hf.get("layer_types") or hf.get("layers_block_type")
    has_mamba = not layer_types or not set(layer_types) <= {_ATTENTION, FULL}
    if has_mamba or hf.get("num_local_experts", 8):
        part = "Mamba layers (layer_types)" if has_mamba else "experts (num_local_experts)"
        raise BridgeError(
            f"This Granite has {part}, which are not supported. Use a dense one, such as ibm-granite/granite-4.0-350m."
        )
    return {
        "intermediate_size": hf.get("shared_intermediate_size", 1024),
        "position_embedding_type": "rope" if hf["position_embedding_type"] == "rope" else "nope",
    }


def _extra_hybrid_fields(config: Config) -> dict[str, Any]:
    return _extra_fields(config) | {
        "shared_intermediate_size": config["intermediate_size"],
        "layer_types": repeat_for_layers([_ATTENTION], config),
        "num_local_experts": 0,
        "num_experts_per_tok": 0,
        "mamba_n_heads": 1,  # transformers requires it to divide the width, even without Mamba layers
    }


GRANITE_HYBRID = GRANITE._replace(
    description="Granite 4's dense models, with keys such as layers.N.shared_mlp.input_linear",
    architecture="GraniteMoeHybridForCausalLM",
    marker="layers.0.shared_mlp.input_linear.weight",
    defaults={name: value for name, value in GRANITE.defaults.items() if name != "mlp_bias"}
    | {"position_embedding_type": None},
    table=_hybrid_table,
    infer_sizes=_infer_hybrid_sizes,
    required=(*GRANITE.required, "position_embedding_type"),
    read_hf_fields=_read_hybrid_fields,
    extra_hf_fields=_extra_hybrid_fields,
)
