"""Small trainable additions to a frozen model: low-rank updates, some tokens' rows, whole modules, or a soft prompt."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jaxlm.config import AdapterConfig
from jaxlm.errors import UserError
from jaxlm.kernels.matmul import linear
from jaxlm.models.base import LanguageModel
from jaxlm.models.layers import Embedding, Linear, SoftPrompt
from jaxlm.models.weights import Adapting, AdaptingParam, role_of

PROMPT, PROMPT_START = "prompt.weight", "prompt.start"
ALL_LINEAR = "all-linear"


class LoraLinear(Linear):
    def __init__(self, base: Linear, rank: int, scale: float) -> None:
        outputs, inputs = base.weight.get_value().shape
        super().__init__(inputs, outputs, base.bias is not None)
        self.lora_A = AdaptingParam(jax.ShapeDtypeStruct((rank, inputs), jnp.float32))
        self.lora_B = AdaptingParam(jax.ShapeDtypeStruct((outputs, rank), jnp.float32))
        self.scale = scale

    def finish(self, x: Float[Array, "*batch inputs"], y: Float[Array, "*batch outputs"]) -> Array:
        return super().finish(x, y) + self.scale * linear(linear(x, self.lora_A[...]), self.lora_B[...])

    @property
    def matrix(self) -> Float[Array, "outputs inputs"]:
        return self.weight[...] + self.scale * self.lora_B[...] @ self.lora_A[...]


class TokenRows(Embedding):
    """An embedding or a head, in which `rows` stand in for the weight's rows at `ids`."""

    def __init__(self, base: Embedding | Linear, count: int) -> None:
        self.weight, self.bias = base.weight, getattr(base, "bias", None)
        self.rows = AdaptingParam(jax.ShapeDtypeStruct((count, base.weight.shape[1]), jnp.float32), role="table")
        self.ids = Adapting(jax.ShapeDtypeStruct((count,), jnp.int32))

    @property
    def matrix(self) -> Float[Array, "vocab embed"]:
        return self.weight[...].at[self.ids[...]].set(self.rows[...].astype(self.weight.dtype))


def add_adapter(model: LanguageModel, adapter: AdapterConfig) -> None:
    if adapter.kind == "prompt":
        model.prompt = SoftPrompt(adapter.length, model.config.hidden_size)
        return
    is_tied = model.config.tie_word_embeddings
    whole = {"embed_tokens" if is_tied and name == "lm_head" else name for name in adapter.modules_to_save}
    _train_whole(model, whole)
    _add_updates(model, adapter, whole)
    for name in ["embed_tokens"] if is_tied else ["embed_tokens", "lm_head"]:
        if adapter.tokens and name not in whole:
            setattr(model, name, TokenRows(getattr(model, name), len(adapter.tokens)))


def without_adapter(model: LanguageModel) -> LanguageModel:
    """The base, on the same arrays. Modules that are trained whole stay as they are."""
    base = nnx.clone(model)
    base.prompt = None
    for _, owner in list(nnx.iter_modules(base)):
        for name, child in list(nnx.iter_children(owner)):
            if isinstance(child, LoraLinear | TokenRows):
                plain = Linear(0, 0) if isinstance(child, LoraLinear) else Embedding(0, 0)
                plain.weight, plain.bias = child.weight, nnx.data(child.bias)  # type: ignore[union-attr]
                setattr(owner, str(name), plain)
    return base


def _add_updates(model: LanguageModel, adapter: AdapterConfig, whole: set[str]) -> None:
    projections = [
        (owner, str(name), child)
        for path, owner in nnx.iter_modules(model)
        for name, child in nnx.iter_children(owner)
        if isinstance(child, Linear) and path[:1] == ("layers",)
    ]
    known = sorted({name for _, name, _ in projections})
    if unknown := [name for name in adapter.targets if name not in (*known, ALL_LINEAR)]:
        raise UserError(
            f"adapter.targets names {unknown[0]}, which this model lacks. It has {', '.join(known)}, and {ALL_LINEAR} "
            "means them all. The embedding and the head are trained by adapter.modules_to_save or adapter.tokens."
        )
    if both := whole & set(adapter.targets):
        raise UserError(f"{both.pop()} is in both adapter.targets and adapter.modules_to_save. Leave it in one.")
    targets = set(known if ALL_LINEAR in adapter.targets else adapter.targets or known) - whole
    for owner, name, child in projections:
        if name in targets:
            setattr(owner, name, LoraLinear(child, adapter.rank, adapter.alpha / adapter.rank))


def _train_whole(model: LanguageModel, names: set[str]) -> None:
    """A name means every module that is called so, in any layer."""
    modules = [
        (str(path[-1]), module)
        for path, module in nnx.iter_modules(model)
        if path and hasattr(module, "weight") and "experts" not in path and path[-1] != "gate"
    ]
    known = sorted({name for name, _ in modules} | {"lm_head"})
    if unknown := sorted(names - set(known)):
        raise UserError(f"adapter.modules_to_save names {unknown[0]}, which is not one of {', '.join(known)}.")
    for module in (module for name, module in modules if name in names):
        for attribute, param in list(vars(module).items()):
            if isinstance(param, nnx.Param):
                setattr(module, attribute, AdaptingParam(param.get_value(), role=role_of(param)))
