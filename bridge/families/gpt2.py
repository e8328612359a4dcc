"""GPT-2. Its matrices are stored (inputs, outputs), with the queries, keys and values in one."""

from collections.abc import Iterator
from typing import Any

from bridge.families.table import Config, Entry, Family, Fused, Shapes, linear, outer_sizes, tensor


def _norm(name: str, width: int, key: str) -> Iterator[Entry]:
    return (tensor(f"{name}.{kind}", width, key=f"{key}.{kind}") for kind in ("weight", "bias"))


def _conv(name: str, inputs: int, outputs: int, key: str) -> Iterator[Entry]:
    return (entry._replace(transposed=True) for entry in linear(name, inputs, outputs, True, key))


def _table(config: Config) -> Iterator[Entry]:
    width, inner, vocab = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    yield tensor("embed_tokens.weight", vocab, width, key="transformer.wte.weight")
    yield tensor("embed_positions.weight", config["max_position_embeddings"], width, key="transformer.wpe.weight")
    for index in range(config["num_hidden_layers"]):
        name, block = f"layers.{index}", f"transformer.h.{index}"
        yield from _norm(f"{name}.input_layernorm", width, f"{block}.ln_1")
        for kind, shape in (("weight", (width, width)), ("bias", (width,))):
            for part, projection in enumerate("qkv"):
                fused = Fused(f"{block}.attn.c_attn.{kind}", part, 3)
                yield Entry(f"{name}.self_attn.{projection}_proj.{kind}", shape, (), fused, transposed=True)
        yield from _conv(f"{name}.self_attn.o_proj", width, width, f"{block}.attn.c_proj")
        yield from _norm(f"{name}.post_attention_layernorm", width, f"{block}.ln_2")
        yield from _conv(f"{name}.mlp.up_proj", width, inner, f"{block}.mlp.c_fc")
        yield from _conv(f"{name}.mlp.down_proj", inner, width, f"{block}.mlp.c_proj")
    yield from _norm("norm", width, "transformer.ln_f")
    if not config["tie_word_embeddings"]:
        yield from linear("lm_head", width, vocab)


def _sizes(shapes: Shapes, known: Config) -> dict[str, Any]:
    sizes = {"intermediate_size": shapes["h.0.mlp.c_fc.bias"][0], "max_position_embeddings": shapes["wpe.weight"][0]}
    return outer_sizes(shapes, layers="h") | sizes


GPT2 = Family(
    description="GPT-2 with Hugging Face's keys, as h.N.attn.c_attn",
    architecture="GPT2LMHeadModel",
    marker="h.0.attn.c_attn.weight",
    defaults={"vocab_size": 50257, "hidden_size": 768, "intermediate_size": None, "num_hidden_layers": 12}
    | {"num_attention_heads": 12, "max_position_embeddings": 1024, "rms_norm_eps": 1e-5, "tie_word_embeddings": True}
    | {"initializer_range": 0.02, "dropout": 0.1, "embd_pdrop": 0.1}
    | {"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False},
    table=_table,
    sizes=_sizes,
    required=("num_attention_heads",),
    assumed={"rms_norm_eps": 1e-5, "dropout": 0.0, "embd_pdrop": 0.0},
    implied=lambda config: {"attention_dropout": 0.0},
    activations=("gelu_new", "gelu_pytorch_tanh", "gelu_fast"),
    spellings={"hidden_size": "n_embd", "intermediate_size": "n_inner", "num_hidden_layers": "n_layer"}
    | {"num_attention_heads": "n_head", "max_position_embeddings": "n_positions", "rms_norm_eps": "layer_norm_epsilon"}
    | {"hidden_act": "activation_function", "dropout": "resid_pdrop", "attention_dropout": "attn_pdrop"},
    rotary=False,
    read=lambda hf: {"intermediate_size": hf["intermediate_size"] or 4 * hf["hidden_size"]},
)
