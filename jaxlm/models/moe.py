"""DeepSeek-V3's mixture of experts.

The router takes sigmoid scores, adds each expert's bias, keeps the `topk_group` groups with the best two scores, and
chooses `num_experts_per_tok` experts from them. Their weights are the scores without the bias, normalised and scaled.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxlm.config import ModelConfig
from jaxlm.kernels import grouped_matmul
from jaxlm.kernels.matmul import FEW_ROWS, einsum, linear
from jaxlm.models.execution import keep
from jaxlm.models.layers import GatedMLP, swiglu
from jaxlm.models.weights import parameter


class Buffer(nnx.Variable):
    """State that is saved with the weights, and that no gradient or optimizer touches."""


class Routing(NamedTuple):
    logits: Float[Array, "*batch experts"]
    chosen: Int[Array, "*batch k"]


class Router(nnx.Module):
    """Chooses each token's experts and their weights, always in fp32."""

    def __init__(self, config: ModelConfig) -> None:
        self.weight = parameter(config.n_routed_experts, config.hidden_size, role="router")
        self.e_score_correction_bias = Buffer(
            jax.ShapeDtypeStruct((config.n_routed_experts,), jnp.float32), role="bias"
        )
        self.config = config

    def __call__(self, x: Float[Array, "tokens embed"]) -> tuple[Float[Array, "tokens k"], Routing]:
        config = self.config
        logits = einsum("te,ne->tn", x.astype(jnp.float32), self.weight[...])
        scores = nnx.sigmoid(logits)
        merit = jax.lax.stop_gradient(scores) + self.e_score_correction_bias[...]  # the bias sways the choice alone
        if config.topk_group < config.n_group:
            groups = merit.reshape(len(x), config.n_group, -1)
            _, best = jax.lax.top_k(jax.lax.top_k(groups, 2)[0].sum(-1), config.topk_group)
            allowed = (best[:, :, None] == jnp.arange(config.n_group)).any(1)
            merit = jnp.where(allowed[..., None], groups, -jnp.inf).reshape(merit.shape)
        _, chosen = jax.lax.top_k(merit, config.num_experts_per_tok)
        weights = jnp.take_along_axis(scores, chosen, axis=1)
        if config.norm_topk_prob:
            weights /= weights.sum(-1, keepdims=True) + 1e-20
        return weights * config.routed_scaling_factor, Routing(logits, chosen)


class GroupedLinear(nnx.Module):
    def __init__(self, experts: int, inputs: int, outputs: int) -> None:
        self.weight = parameter(experts, outputs, inputs, role="matrix")

    def __call__(self, rows: grouped_matmul.Rows, layout: grouped_matmul.Tiling, kernel: str) -> grouped_matmul.Rows:
        return keep(grouped_matmul.KERNELS[kernel].call(rows, self.weight[...], layout))


class Experts(nnx.Module):
    """SwiGLU experts, with their matrices stacked."""

    def __init__(self, count: int, width: int, inner: int) -> None:
        self.gate_proj = GroupedLinear(count, width, inner)
        self.up_proj = GroupedLinear(count, width, inner)
        self.down_proj = GroupedLinear(count, inner, width)
        self.count = count

    def __call__(
        self,
        x: Float[Array, "tokens embed"],
        chosen: Int[Array, "tokens k"],
        weights: Float[Array, "tokens k"],
        kernel: str,
    ) -> Float[Array, "tokens embed"]:
        record = grouped_matmul.KERNELS[kernel]
        if record.runs_all and len(x) > FEW_ROWS:  # the few rows of decoding should read few weights
            return self._run_all(x, (jax.nn.one_hot(chosen, self.count) * weights[..., None]).sum(1))
        layout = grouped_matmul.tiling(chosen, self.count, record.tile_size(chosen.size / self.count))
        rows = grouped_matmul.dispatch(x, layout)
        inner = swiglu(self.gate_proj(rows, layout, kernel), self.up_proj(rows, layout, kernel))
        return grouped_matmul.combine(self.down_proj(inner, layout, kernel), weights, layout)

    def _run_all(self, x: Float[Array, "tokens embed"], weights: Float[Array, "tokens experts"]) -> Array:
        """Every expert on every token, as one wide layer. With few experts, that costs less than sorting the tokens."""
        gate, up, down = (layer.weight[...] for layer in (self.gate_proj, self.up_proj, self.down_proj))
        gates, ups = (keep(linear(x, stack.reshape(-1, x.shape[1]))) for stack in (gate, up))
        inner = swiglu(gates, ups).reshape(len(x), self.count, -1) * weights[..., None]
        return linear(inner.astype(x.dtype).reshape(len(x), -1), down.swapaxes(0, 1).reshape(x.shape[1], -1))


class MixtureOfExperts(nnx.Module):
    def __init__(
        self, config: ModelConfig, gate: Callable[[Array], tuple[Array, Routing]], shared_divisor: int = 1
    ) -> None:
        width, inner = config.hidden_size, config.moe_intermediate_size
        self.gate = gate
        self.experts = Experts(config.n_routed_experts, width, inner)
        self.shared_experts = GatedMLP(width, config.n_shared_experts * inner) if config.n_shared_experts else None
        self.shared_divisor = shared_divisor

    def __call__(
        self, x: Float[Array, "batch time embed"], kernel: str
    ) -> tuple[Float[Array, "batch time embed"], Routing]:
        tokens = x.reshape(-1, x.shape[-1])
        weights, routing = self.gate(tokens)
        out = self.experts(tokens, routing.chosen, weights, kernel)
        if self.shared_experts is not None:
            out += self.shared_experts(tokens) / self.shared_divisor
        return out.reshape(x.shape), Routing(*(part.reshape(*x.shape[:-1], -1) for part in routing))
