"""BERT with its masked-language-model head."""

from collections.abc import Iterator
from typing import Any

from bridge.families.table import Config, Entry, Family, Shapes, linear, outer_sizes, tensor

_EMBEDDINGS = "bert.embeddings"


def _norm(name: str, width: int, key: str) -> Iterator[Entry]:
    return (tensor(f"{name}.{kind}", width, key=f"{key}.LayerNorm.{kind}") for kind in ("weight", "bias"))


def _table(config: Config) -> Iterator[Entry]:
    width, inner, vocab = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    for name, key, rows in (
        ("tokens", "word", vocab),
        ("positions", "position", config["max_position_embeddings"]),
        ("types", "token_type", config["type_vocab_size"]),
    ):
        yield tensor(f"embed_{name}.weight", rows, width, key=f"{_EMBEDDINGS}.{key}_embeddings.weight")
    yield from _norm("embed_norm", width, _EMBEDDINGS)
    for index in range(config["num_hidden_layers"]):
        name, key = f"layers.{index}", f"bert.encoder.layer.{index}"
        for part in ("query", "key", "value"):
            yield from linear(f"{name}.self_attn.{part[0]}_proj", width, width, True, f"{key}.attention.self.{part}")
        yield from linear(f"{name}.self_attn.o_proj", width, width, True, f"{key}.attention.output.dense")
        yield from _norm(f"{name}.post_attention_layernorm", width, f"{key}.attention.output")
        yield from linear(f"{name}.mlp.up_proj", width, inner, True, f"{key}.intermediate.dense")
        yield from linear(f"{name}.mlp.down_proj", inner, width, True, f"{key}.output.dense")
        yield from _norm(f"{name}.post_feedforward_layernorm", width, f"{key}.output")
    yield tensor("lm_head.bias", vocab, key="cls.predictions.bias")
    yield from linear("transform", width, width, True, "cls.predictions.transform.dense")
    yield from _norm("norm", width, "cls.predictions.transform")


def _sizes(shapes: Shapes, known: Config) -> dict[str, Any]:
    return outer_sizes(shapes, f"{_EMBEDDINGS}.word_embeddings.weight", "bert.encoder.layer") | {
        "intermediate_size": shapes["bert.encoder.layer.0.intermediate.dense.weight"][0],
        "max_position_embeddings": shapes[f"{_EMBEDDINGS}.position_embeddings.weight"][0],
        "type_vocab_size": shapes[f"{_EMBEDDINGS}.token_type_embeddings.weight"][0],
    }


BERT = Family(
    description="BERT as a masked language model, as bert.encoder.layer.N.attention.self.query",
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
    sizes=_sizes,
    required=("num_attention_heads",),
    assumed={"rms_norm_eps": 1e-12},
    activations=("gelu",),
    spellings={"rms_norm_eps": "layer_norm_eps"},
    rotary=False,
    causal=False,
    unused=("bert.pooler.", "cls.seq_relationship.", "cls.predictions.decoder."),  # the last is tied
)
