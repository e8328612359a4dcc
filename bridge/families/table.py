"""How a model family is described: its config fields, and a table of its tensors that is read in both directions."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

Config = Mapping[str, Any]
Shapes = Mapping[str, tuple[int, ...]]
"""Of a file's tensors, by key without any wrapper's prefix."""


class Fused(NamedTuple):
    """Where a tensor lies if a file holds it together with others: one of `parts` equal slices of a key's rows."""

    key: str
    part: int
    parts: int


class Entry(NamedTuple):
    name: str
    """In jaxlm."""
    shape: tuple[int, ...]
    keys: tuple[str, ...]
    """In PyTorch: one, or one for each expert, or none if it is always fused."""
    fused: Fused | None = None
    axis: int = 0
    """Along which several keys are joined. With three axes they are stacked."""
    trained: bool = True
    transposed: bool = False
    """Whether PyTorch stores it as (inputs, outputs)."""


class Family(NamedTuple):
    description: str
    architecture: str | None
    """The transformers class that computes it, if there is one."""
    marker: str
    """The end of a key that no later family in the list has."""
    defaults: dict[str, Any]
    """The config fields, each with the value that transformers gives it when a config.json leaves it out."""
    table: Callable[[Config], Iterator[Entry]]
    """Every tensor, in the order of the PyTorch model's state_dict."""
    sizes: Callable[[Shapes, Config], dict[str, Any]]
    """The fields that follow from the shapes, and from those known so far."""
    required: tuple[str, ...]
    """Fields that the shapes may not give, and that differ among the family's models, so they are never guessed."""
    assumed: dict[str, Any]
    """Such fields that all its models share, or that do not change the logits."""
    implied: Callable[[Config], dict[str, Any]] = lambda config: {}
    """What a config.json spells out besides."""
    buffers: Callable[[Config], dict[str, np.ndarray]] = lambda config: {}
    """What the PyTorch model's state_dict holds besides."""
    activations: tuple[str, ...] = ("silu", "swish")
    spellings: Mapping[str, str] = {}
    """The fields that its config.json has under another name."""
    rotary: bool = True
    causal: bool = True
    unused: tuple[str, ...] = ()
    """The starts of keys that a file may have, and that play no part in the logits."""
    lacks: str | None = None
    """The end of a key that tells another family from this one, if the marker does not."""
    read: Callable[[Config], Config] = lambda hf: {}
    """What a config.json means by fields that jaxlm has in another form."""
    write: Callable[[dict[str, Any]], dict[str, Any]] = lambda hf: hf
    """The last change to a config.json that is written."""


def tensor(name: str, *shape: int, key: str | None = None) -> Entry:
    """A tensor that both sides store alike, by default under Hugging Face's key for that name."""
    return Entry(name, shape, (key or (name if name.startswith("lm_head") else f"model.{name}"),))


def linear(name: str, inputs: int, outputs: int, bias: bool = False, key: str | None = None) -> Iterator[Entry]:
    yield tensor(f"{name}.weight", outputs, inputs, key=key and f"{key}.weight")
    if bias:
        yield tensor(f"{name}.bias", outputs, key=key and f"{key}.bias")


def gated_mlp(name: str, width: int, inner: int, bias: bool = False) -> Iterator[Entry]:
    yield from linear(f"{name}.gate_proj", width, inner, bias)
    yield from linear(f"{name}.up_proj", width, inner, bias)
    yield from linear(f"{name}.down_proj", inner, width, bias)


def decoder(
    config: Config,
    layer: Callable[[Config, int], Iterator[Entry]],
    norms: tuple[str, ...] = ("input", "post_attention"),
) -> Iterator[Entry]:
    """As Hugging Face lays it out."""
    width, vocab = config["hidden_size"], config["vocab_size"]
    yield tensor("embed_tokens.weight", vocab, width)
    for index in range(config["num_hidden_layers"]):
        yield from layer(config, index)
        yield from (tensor(f"layers.{index}.{norm}_layernorm.weight", width) for norm in norms)
    yield tensor("norm.weight", width)
    if not config["tie_word_embeddings"]:
        yield from linear("lm_head", width, vocab)


def outer_sizes(shapes: Shapes, embedding: str = "embed_tokens.weight", layers: str = "layers") -> dict[str, Any]:
    vocab, width = shapes[embedding] if embedding in shapes else shapes["lm_head.weight"]
    return {"vocab_size": vocab, "hidden_size": width, "num_hidden_layers": numbered(shapes, layers)}


def numbered(shapes: Shapes, prefix: str) -> int:
    """How many modules there are in the list at `prefix`."""
    matches = (re.match(rf"{re.escape(prefix)}\.(\d+)\.", key) for key in shapes)
    return len({match[1] for match in matches if match})
