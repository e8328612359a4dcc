"""Small trainable additions to a frozen model: low-rank updates of its projections, and a soft prompt."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jaxlm.config import AdapterConfig
from jaxlm.errors import UserError
from jaxlm.kernels.matmul import linear
from jaxlm.models.base import LanguageModel
from jaxlm.models.layers import Linear, SoftPrompt
from jaxlm.models.weights import AdaptingParam

PROMPT, PROMPT_START = "prompt.weight", "prompt.start"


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


def add_adapter(model: LanguageModel, adapter: AdapterConfig) -> None:
    if adapter.kind == "prompt":
        model.prompt = SoftPrompt(adapter.length, model.config.hidden_size)
        return
    projections = [
        (owner, str(name), child)
        for path, owner in nnx.iter_modules(model)
        for name, child in nnx.iter_children(owner)
        if isinstance(child, Linear) and path[:1] == ("layers",)
    ]
    known = sorted({name for _, name, _ in projections})
    if unknown := [name for name in adapter.targets if name not in known]:
        raise UserError(f"adapter.targets names {unknown[0]}, which this model lacks. It has {', '.join(known)}.")
    for owner, name, child in projections:
        if name in (adapter.targets or known):
            setattr(owner, name, LoraLinear(child, adapter.rank, adapter.alpha / adapter.rank))
