"""The records that describe a model family, and helpers for listing its tensors.

A family lists its tensors once, as `TensorSpec`s, and both directions of the conversion read that list. Throughout the
bridge, a tensor's "name" is what jaxlm calls it, and its "key" is what a PyTorch state_dict calls it.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

Config = Mapping[str, Any]
Shapes = Mapping[str, tuple[int, ...]]
"""The shapes of a file's tensors, by canonical key (see `bridge.tensors.canonical_key`)."""


class Fused(NamedTuple):
    """The position of a tensor inside a larger PyTorch tensor that is cut into equal parts by output rows.

    For example, GPT-2's key projection is `Fused("...c_attn.weight", part=1, parts=3)`.
    """

    key: str
    part: int
    parts: int
    groups: int = 1
    """How often the parts alternate. GPT-NeoX has a query, a key and a value for one head, and then for the next."""

    def cut(self, whole: np.ndarray, axis: int = 0) -> np.ndarray:
        """Returns this part of the fused tensor."""
        pieces = np.array_split(whole, self.groups * self.parts, axis)
        return np.concatenate(pieces[self.part :: self.parts], axis)

    def join(self, parts: Sequence[np.ndarray], axis: int = 0) -> np.ndarray:
        """Returns the fused tensor, given all of its parts."""
        by_group = zip(*(np.split(part, self.groups, axis) for part in parts), strict=True)
        return np.concatenate([piece for group in by_group for piece in group], axis)


class TensorSpec(NamedTuple):
    """One of jaxlm's tensors, and how PyTorch stores it."""

    name: str
    shape: tuple[int, ...]
    keys: tuple[str, ...]
    """Its keys in PyTorch: usually one, one per expert for experts, and none if PyTorch always stores it fused."""
    fused: Fused | None = None
    axis: int = 0
    """The axis along which the tensors of several keys are concatenated, unless they are stacked."""
    trained: bool = True
    """False for a buffer, which has no optimizer state."""
    transposed: bool = False
    """Whether PyTorch stores the matrix as (inputs, outputs)."""

    @property
    def is_stack(self) -> bool:
        """Whether the tensor holds a matrix for each routed expert."""
        return ".experts." in self.name


class Family(NamedTuple):
    """Everything that the bridge knows about one `model_type`."""

    description: str
    """How the family is listed in the error for weights that match no family."""
    architecture: str | None
    """The name of the family's class in transformers, if it has one."""
    marker: str
    """A key suffix that identifies the family in a state_dict that comes without a config."""
    defaults: dict[str, Any]
    """The family's config fields, each with the value that transformers uses when a config.json omits it."""
    table: Callable[[Config], Iterator[TensorSpec]]
    """Lists every tensor, in the order of the PyTorch model's state_dict."""
    infer_sizes: Callable[[Shapes, Config], dict[str, Any]]
    """Returns the config fields that follow from the tensors' shapes and from the fields that are already known."""
    required: tuple[str, ...]
    """Fields that the shapes may not reveal and that vary among the family's models. They are never guessed."""
    assumed: dict[str, Any]
    """Fields that are safe to guess, because all the family's models share them or they don't affect the logits."""
    excluding_marker: str | None = None
    """A key suffix that rules the family out even though its `marker` is present."""
    config_is_borrowed: bool = False
    """Whether training scripts reuse the family's config for modified models. If so, the tensors override it."""
    activations: tuple[str, ...] = ("silu", "swish")
    """The accepted spellings of `hidden_act`. Exports use the first."""
    rotary: bool = True
    default_rope_theta: float = 10000.0
    causal: bool = True
    ignored_prefixes: tuple[str, ...] = ()
    """Prefixes of keys that a file may contain but that don't affect the logits."""
    left_out_parts: Mapping[str, str] = {}
    """Whole parts of a release that jaxlm does not use, each as the prefix of its keys and a description."""
    keys_in_files: Mapping[str, str] = {}
    """The keys that Hugging Face's files spell differently from the model's state_dict."""
    ignored_fields: tuple[str, ...] = ()
    """Config fields that are refused in other families, but change nothing in this one."""
    buffers: Callable[[Config], dict[str, np.ndarray]] = lambda config: {}
    """Returns the buffers that the PyTorch model expects in its state_dict but jaxlm does not store."""
    hf_names: Mapping[str, str] = {}
    """The fields that config.json names differently, such as GPT-2's `n_embd` for `hidden_size`."""
    read_hf_fields: Callable[[Config], Config] = lambda hf: {}
    """Returns the fields of a config.json that jaxlm represents differently, converted to jaxlm's form."""
    extra_hf_fields: Callable[[Config], dict[str, Any]] = lambda config: {}
    """Returns the fields that an exported config.json must state and that jaxlm leaves implicit."""
    finish_hf_config: Callable[[dict[str, Any]], dict[str, Any]] = lambda hf: hf
    """Makes a last change to an exported config.json, after its RoPE fields have been added."""


def tensor(name: str, *shape: int, key: str | None = None) -> TensorSpec:
    """Describes a tensor that has the same shape on both sides. The default key is Hugging Face's for that name."""
    if key is None:
        key = name if name.startswith("lm_head") else f"model.{name}"
    return TensorSpec(name, shape, (key,))


def linear(name: str, inputs: int, outputs: int, bias: bool = False, key: str | None = None) -> Iterator[TensorSpec]:
    yield tensor(f"{name}.weight", outputs, inputs, key=f"{key}.weight" if key else None)
    if bias:
        yield tensor(f"{name}.bias", outputs, key=f"{key}.bias" if key else None)


def layer_norm(name: str, width: int, key: str) -> Iterator[TensorSpec]:
    yield tensor(f"{name}.weight", width, key=f"{key}.weight")
    yield tensor(f"{name}.bias", width, key=f"{key}.bias")


def fused_qkv(
    name: str, width: int, key: str, transposed: bool = False, bias: bool = True, groups: int = 1
) -> Iterator[TensorSpec]:
    """Lists the query, key and value projections of an attention module that PyTorch stores as one linear layer."""
    shapes = {"weight": (width, width), "bias": (width,)} if bias else {"weight": (width, width)}
    for kind, shape in shapes.items():
        for part, projection in enumerate(("q_proj", "k_proj", "v_proj")):
            fused = Fused(f"{key}.{kind}", part, parts=3, groups=groups)
            yield TensorSpec(f"{name}.{projection}.{kind}", shape, keys=(), fused=fused, transposed=transposed)


def gated_mlp(name: str, width: int, inner: int, bias: bool = False) -> Iterator[TensorSpec]:
    yield from linear(f"{name}.gate_proj", width, inner, bias)
    yield from linear(f"{name}.up_proj", width, inner, bias)
    yield from linear(f"{name}.down_proj", inner, width, bias)


def decoder(
    config: Config,
    layer: Callable[[Config, int], Iterator[TensorSpec]],
    norms: tuple[str, ...] = ("input", "post_attention"),
) -> Iterator[TensorSpec]:
    """Lists the tensors of a decoder in Hugging Face's usual layout. `layer` lists one layer's attention and MLP."""
    width = config["hidden_size"]
    yield tensor("embed_tokens.weight", config["vocab_size"], width)
    for index in range(config["num_hidden_layers"]):
        yield from layer(config, index)
        for norm in norms:
            yield tensor(f"layers.{index}.{norm}_layernorm.weight", width)
    yield tensor("norm.weight", width)
    if not config["tie_word_embeddings"]:
        yield from linear("lm_head", width, config["vocab_size"])


def infer_basic_sizes(shapes: Shapes, embedding: str = "embed_tokens.weight", layers: str = "layers") -> dict[str, Any]:
    """Reads the vocabulary size, the width and the depth. A tied model may store only its head."""
    vocab, width = shapes[embedding] if embedding in shapes else shapes["lm_head.weight"]
    return {"vocab_size": vocab, "hidden_size": width, "num_hidden_layers": count_modules(shapes, layers)}


def count_modules(shapes: Shapes, prefix: str) -> int:
    """Counts the modules of the `nn.ModuleList` at `prefix`."""
    matches = (re.match(rf"{re.escape(prefix)}\.(\d+)\.", key) for key in shapes)
    return len({match[1] for match in matches if match})
