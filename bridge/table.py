"""How a model family is described: its config fields, and a table of its tensors that is read in both directions."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

Config = Mapping[str, Any]


class Fused(NamedTuple):
    """Where stacked matrices lie if a file holds all experts in one tensor: one of `parts` equal slices of its rows."""

    key: str
    part: int
    parts: int


class Entry(NamedTuple):
    name: str
    """In jaxlm."""
    shape: tuple[int, ...]
    keys: tuple[str, ...]
    """In Hugging Face's files: one, or one for each expert."""
    fused: Fused | None = None


class Family(NamedTuple):
    architecture: str
    defaults: dict[str, Any]
    """The config fields, each with the value that transformers gives it when a config.json leaves it out."""
    layer: Callable[[Config, int], Iterator[Entry]]
    implied: Callable[[Config], dict[str, Any]] = lambda config: {}
    """What a config.json spells out besides."""


def tensor(name: str, *shape: int) -> Entry:
    """A tensor that both sides store alike."""
    return Entry(name, shape, (name if name.startswith("lm_head") else f"model.{name}",))


def linear(name: str, inputs: int, outputs: int, bias: bool = False) -> Iterator[Entry]:
    yield tensor(f"{name}.weight", outputs, inputs)
    if bias:
        yield tensor(f"{name}.bias", outputs)


def gated_mlp(name: str, width: int, inner: int, bias: bool = False) -> Iterator[Entry]:
    yield from linear(f"{name}.gate_proj", width, inner, bias)
    yield from linear(f"{name}.up_proj", width, inner, bias)
    yield from linear(f"{name}.down_proj", inner, width, bias)


def entries(family: Family, config: Config) -> Iterator[Entry]:
    """Every tensor of the model."""
    width, vocab = config["hidden_size"], config["vocab_size"]
    yield tensor("embed_tokens.weight", vocab, width)
    for index in range(config["num_hidden_layers"]):
        yield tensor(f"layers.{index}.input_layernorm.weight", width)
        yield tensor(f"layers.{index}.post_attention_layernorm.weight", width)
        yield from family.layer(config, index)
    yield tensor("norm.weight", width)
    if not config["tie_word_embeddings"]:
        yield from linear("lm_head", width, vocab)
