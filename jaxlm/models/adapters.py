"""Adapters, which train a small part of an otherwise frozen model.

An adapter is either a soft prompt or LoRA. LoRA may also train whole modules, and the embeddings of chosen tokens.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jaxlm.config import AdapterConfig
from jaxlm.errors import UserError
from jaxlm.kernels.matmul import linear
from jaxlm.models.base import LanguageModel
from jaxlm.models.layers import Embedding, Linear, SoftPrompt, has_own_call
from jaxlm.models.weights import AdapterParam, AdapterVariable, role_of

# The names of a soft prompt's two arrays among the model's weights.
PROMPT = "prompt.weight"
PROMPT_START = "prompt.start"

ALL_LINEAR = "all-linear"


class LoraLinear(Linear):
    """A linear layer with the low-rank update `scale * lora_B @ lora_A` added to its frozen weight."""

    def __init__(self, base: Linear, rank: int, scale: float) -> None:
        outputs, inputs = base.weight.get_value().shape
        super().__init__(inputs, outputs, base.bias is not None)
        self.lora_A = AdapterParam(jax.ShapeDtypeStruct((rank, inputs), jnp.float32))
        self.lora_B = AdapterParam(jax.ShapeDtypeStruct((outputs, rank), jnp.float32))
        self.scale = scale

    @property
    def input_matrices(self) -> dict[str, Float[Array, "_ inputs"]]:
        return super().input_matrices | {"lora_A": self.lora_A[...]}

    def combine(self, products: dict[str, Float[Array, "*batch _"]]) -> Float[Array, "*batch outputs"]:
        return super().combine(products) + self.scale * linear(products["lora_A"], self.lora_B[...])

    @property
    def effective_weight(self) -> Float[Array, "outputs inputs"]:
        return self.weight[...] + self.scale * self.lora_B[...] @ self.lora_A[...]


class TokenRows(Embedding):
    """A frozen embedding or output head in which the trainable `rows` replace the rows of the tokens `ids`."""

    def __init__(self, base: Embedding | Linear, count: int) -> None:
        self.weight = base.weight
        self.bias = getattr(base, "bias", None)
        self.rows = AdapterParam(jax.ShapeDtypeStruct((count, base.weight.shape[1]), jnp.float32), role="table")
        self.ids = AdapterVariable(jax.ShapeDtypeStruct((count,), jnp.int32))

    @property
    def effective_weight(self) -> Float[Array, "vocab embed"]:
        return self.weight[...].at[self.ids[...]].set(self.rows[...].astype(self.weight.dtype))


def add_adapter(model: LanguageModel, adapter: AdapterConfig) -> None:
    """Adds the adapter's parameters to `model` in place, as shapes without values."""
    if adapter.kind == "prompt":
        model.prompt = SoftPrompt(adapter.length, model.config.hidden_size)
        return

    fully_trained = set(adapter.modules_to_save)
    token_tables = ["embed_tokens", "lm_head"]
    if model.config.tie_word_embeddings:  # the embedding is the head
        token_tables.remove("lm_head")
        if "lm_head" in fully_trained:
            fully_trained.remove("lm_head")
            fully_trained.add("embed_tokens")

    _train_fully(model, fully_trained)
    _add_lora(model, adapter, fully_trained)
    if adapter.tokens:
        for name in token_tables:
            if name not in fully_trained:
                setattr(model, name, TokenRows(getattr(model, name), len(adapter.tokens)))


def without_adapter(model: LanguageModel) -> LanguageModel:
    """Returns the base model, which shares its arrays with `model`. Fully trained modules keep their new values."""
    base = _with_plain_layers(model, (LoraLinear, TokenRows), lambda adapted: adapted.weight.get_value())
    base.prompt = None
    return base


def merge_lora(model: LanguageModel) -> LanguageModel:
    """Returns the model with LoRA's updates added to its weights, which saves two matmuls for each in decoding.

    In 16 bits only the rows of tokens are merged. A small update would vanish when its sum with a weight is rounded.
    """
    kinds = (LoraLinear, TokenRows) if model.execution.dtype == "float32" else (TokenRows,)
    if not any(isinstance(module, kinds) for _, module in nnx.iter_modules(model)):
        return model
    return _with_plain_layers(model, kinds, lambda adapted: _merge(adapted, model.execution.dtype))


@functools.partial(jax.jit, static_argnames="dtype")
def _merge(adapted: LoraLinear | TokenRows, dtype: str) -> Array:
    return adapted.effective_weight.astype(dtype)


def _with_plain_layers(
    model: LanguageModel,
    kinds: tuple[type[LoraLinear | TokenRows], ...],
    weight_of: Callable[[LoraLinear | TokenRows], Array],
) -> LanguageModel:
    model = nnx.clone(model)
    for _, parent in list(nnx.iter_modules(model)):
        for name, child in list(nnx.iter_children(parent)):
            if isinstance(child, kinds):
                layer = Linear(0, 0) if isinstance(child, LoraLinear) else Embedding(0, 0)
                layer.weight = child.weight.replace(weight_of(child))  # type: ignore[assignment]
                layer.bias = nnx.data(child.bias)  # type: ignore[union-attr]
                setattr(parent, str(name), layer)
    return model


def _add_lora(model: LanguageModel, adapter: AdapterConfig, fully_trained: set[str]) -> None:
    """Replaces each linear layer that `adapter.targets` names, in every transformer block, with a `LoraLinear`."""
    projections = []
    for path, parent in nnx.iter_modules(model):
        if path[:1] == ("layers",):
            for name, child in nnx.iter_children(parent):
                if isinstance(child, Linear):
                    projections.append((parent, str(name), child))

    known = sorted({name for _, name, _ in projections})
    for name in adapter.targets:
        if name not in known and name != ALL_LINEAR:
            raise UserError(
                f"adapter.targets names {name}, which this model lacks. It has {', '.join(known)}, and {ALL_LINEAR} "
                "means all of them. To train the embedding or the head, use adapter.modules_to_save or adapter.tokens."
            )
    for name in adapter.targets:
        if name in fully_trained:
            raise UserError(f"{name} is in both adapter.targets and adapter.modules_to_save. Remove it from one.")

    targets = set(adapter.targets)
    if model.config.model_type == "lfm2" and "out_proj" in targets:  # in transformers, attention's has that name too
        targets.add("o_proj")
    if not targets or ALL_LINEAR in targets:
        targets = set(known) - fully_trained
    for parent, name, child in projections:
        if name not in targets:
            continue
        if has_own_call(child):
            raise UserError(
                f"LoRA cannot adapt {name}, because it would lose {type(child).__name__}.__call__. "
                "Make that class hold an nn.Linear instead of subclassing it, "
                f"or set adapter.targets to some of {', '.join(other for other in known if other != name)}."
            )
        setattr(parent, name, LoraLinear(child, adapter.rank, adapter.alpha / adapter.rank))


def _train_fully(model: LanguageModel, names: set[str]) -> None:
    """Makes whole modules part of the adapter. A name such as `input_layernorm` means that module in every layer."""
    modules = []
    for path, module in nnx.iter_modules(model):
        if not path or not hasattr(module, "weight"):
            continue
        is_routed_expert_or_router = "experts" in path or path[-1] == "gate"
        if not is_routed_expert_or_router:
            modules.append((str(path[-1]), module))

    known = {name for name, _ in modules} | {"lm_head"}
    unknown = sorted(names - known)
    if unknown:
        raise UserError(f"adapter.modules_to_save names {unknown[0]}, which is not one of {', '.join(sorted(known))}.")
    for name, module in modules:
        if name not in names:
            continue
        for attribute, param in list(vars(module).items()):
            if isinstance(param, nnx.Param):
                setattr(module, attribute, AdapterParam(param.get_value(), role=role_of(param)))
