"""BERT with its masked-language-model head."""

from collections.abc import Iterator
from typing import Any

from bridge.families.table import Config, Family, Shapes, TensorSpec, infer_basic_sizes, layer_norm, linear, tensor

_WORDS = "bert.embeddings.word_embeddings.weight"
_POSITIONS = "bert.embeddings.position_embeddings.weight"
_TYPES = "bert.embeddings.token_type_embeddings.weight"


def _table(config: Config) -> Iterator[TensorSpec]:
    width = config["hidden_size"]
    yield tensor("embed_tokens.weight", config["vocab_size"], width, key=_WORDS)
    yield tensor("embed_positions.weight", config["max_position_embeddings"], width, key=_POSITIONS)
    yield tensor("embed_types.weight", config["type_vocab_size"], width, key=_TYPES)
    yield from layer_norm("embed_norm", width, key="bert.embeddings.LayerNorm")
    for index in range(config["num_hidden_layers"]):
        yield from _layer(f"layers.{index}", f"bert.encoder.layer.{index}", width, config["intermediate_size"])
    yield tensor("lm_head.bias", config["vocab_size"], key="cls.predictions.bias")
    yield from linear("transform", width, width, bias=True, key="cls.predictions.transform.dense")
    yield from layer_norm("norm", width, key="cls.predictions.transform.LayerNorm")


def _layer(name: str, key: str, width: int, inner: int) -> Iterator[TensorSpec]:
    yield from linear(f"{name}.self_attn.q_proj", width, width, bias=True, key=f"{key}.attention.self.query")
    yield from linear(f"{name}.self_attn.k_proj", width, width, bias=True, key=f"{key}.attention.self.key")
    yield from linear(f"{name}.self_attn.v_proj", width, width, bias=True, key=f"{key}.attention.self.value")
    yield from linear(f"{name}.self_attn.o_proj", width, width, bias=True, key=f"{key}.attention.output.dense")
    yield from layer_norm(f"{name}.post_attention_layernorm", width, key=f"{key}.attention.output.LayerNorm")
    yield from linear(f"{name}.mlp.up_proj", width, inner, bias=True, key=f"{key}.intermediate.dense")
    yield from linear(f"{name}.mlp.down_proj", inner, width, bias=True, key=f"{key}.output.dense")
    yield from layer_norm(f"{name}.post_feedforward_layernorm", width, key=f"{key}.output.LayerNorm")


def _infer_sizes(shapes: Shapes, known: Config) -> dict[str, Any]:
    return infer_basic_sizes(shapes, embedding=_WORDS, layers="bert.encoder.layer") | {
        "intermediate_size": shapes["bert.encoder.layer.0.intermediate.dense.weight"][0],
        "max_position_embeddings": shapes[_POSITIONS][0],
        "type_vocab_size": shapes[_TYPES][0],
    }


BERT = Family(
    description="BERT as a masked language model, with keys such as bert.encoder.layer.N.attention.self.query",
    architecture="BertForMaskedLM",
    marker=".attention.self.query.weight",
    defaults={
        "vocab_size": 30522,
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_hidden_layers": 12,
        "num_attention_heads": 12,
        "max_position_embeddings": 512,
        "type_vocab_size": 2,
        "rms_norm_eps": 1e-12,
        "tie_word_embeddings": True,
        "initializer_range": 0.02,
    },
    table=_table,
    infer_sizes=_infer_sizes,
    required=("num_attention_heads",),
    assumed={"rms_norm_eps": 1e-12},
    config_is_borrowed=True,
    activations=("gelu",),
    hf_names={"rms_norm_eps": "layer_norm_eps"},
    rotary=False,
    causal=False,
    # cls.predictions.decoder only repeats the embedding and the bias that it is tied to.
    ignored_prefixes=("bert.pooler.", "cls.seq_relationship.", "cls.predictions.decoder."),
)
