"""Small trainable additions to a frozen model: low-rank updates of its projections, and a soft prompt."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jaxlm.config import AdapterConfig, ModelConfig
from jaxlm.errors import UserError
from jaxlm.kernels.matmul import linear
from jaxlm.models.base import Execution, LanguageModel
from jaxlm.models.decoder import Decoder
from jaxlm.models.families.bert import Bert
from jaxlm.models.layers import Linear
from jaxlm.models.weights import Weights, weights_of

PROMPT, PROMPT_START = "prompt.weight", "prompt.start"


class Adapting(nnx.Variable):
    """Belongs to an adapter. If a model has any of these, all its other weights are frozen."""


class AdaptingParam(Adapting, nnx.Param):
    """And is trained."""


class SoftPrompt(nnx.Module):
    def __init__(self, length: int, width: int) -> None:
        self.weight = AdaptingParam(jax.ShapeDtypeStruct((length, width), jnp.float32))
        self.start = Adapting(jax.ShapeDtypeStruct((length, width), jnp.float32))
        self.length = length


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


def build_model(
    config: ModelConfig, execution: Execution, adapter: AdapterConfig | None = None, peers: Sequence[ModelConfig] = ()
) -> LanguageModel:
    """A model of shapes alone."""
    model = (Decoder if config.causal else Bert)(config, execution)
    model.peers.extend(build_model(peer, execution) for peer in peers)
    if adapter and adapter.kind == "prompt":
        model.prompt = SoftPrompt(adapter.length, config.hidden_size)
    if adapter and adapter.kind == "lora":
        linears = [
            (owner, name, child)
            for _, owner in nnx.iter_modules(model.layers)
            for name, child in nnx.iter_children(owner)
            if isinstance(child, Linear)
        ]
        known = sorted({str(name) for _, name, _ in linears})
        if unknown := [name for name in adapter.targets if name not in known]:
            raise UserError(f"adapter.targets names {unknown[0]}, which this model lacks. It has {', '.join(known)}.")
        for owner, name, child in linears:
            if name in (adapter.targets or known):
                setattr(owner, str(name), LoraLinear(child, adapter.rank, adapter.alpha / adapter.rank))
    return model


def partition(model: LanguageModel) -> tuple[Weights, Weights, Weights]:
    """What is trained, what is saved beside it, and what is frozen."""
    own = Adapting if weights_of(model, Adapting) else nnx.Variable
    filters = (nnx.All(own, nnx.Param), nnx.All(own, nnx.Not(nnx.Param)), nnx.Not(own))
    trained, saved, frozen = (weights_of(model, which) for which in filters)
    return trained, saved, frozen
