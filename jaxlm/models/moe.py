"""DeepSeek-V3's mixture-of-experts layer."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxlm.config import ModelConfig
from jaxlm.kernels import grouped_matmul
from jaxlm.kernels.matmul import FEW_ROWS, einsum, linear
from jaxlm.models.layers import GatedMLP, swiglu
from jaxlm.models.remat import save_for_backward
from jaxlm.models.weights import parameter


class Buffer(nnx.Variable):
    """State that is saved with the weights but has no gradient, like a buffer in PyTorch."""


class Routing(NamedTuple):
    """A router's decisions, from which training computes the experts' loads and the auxiliary losses."""

    logits: Float[Array, "*batch experts"]
    chosen: Int[Array, "*batch k"]


class MixtureOfExperts(nnx.Module):
    """Adds the weighted outputs of each token's routed experts to the output of the shared experts.

    `gate` is the router. The shared experts are one wide MLP, whose output is divided by `shared_divisor`.
    """

    def __init__(
        self, config: ModelConfig, gate: Callable[[Array], tuple[Array, Routing]], shared_divisor: int = 1
    ) -> None:
        width = config.hidden_size
        inner = config.moe_intermediate_size
        self.gate = gate
        self.experts = Experts(config.n_routed_experts, width, inner)
        self.shared_experts = GatedMLP(width, config.n_shared_experts * inner) if config.n_shared_experts else None
        self.shared_divisor = shared_divisor

    def __call__(
        self, x: Float[Array, "batch time embed"], kernel: str
    ) -> tuple[Float[Array, "batch time embed"], Routing]:
        tokens = x.reshape(-1, x.shape[-1])  # [batch*time, embed]
        weights, routing = self.gate(tokens)
        out = self.experts(tokens, routing.chosen, weights, kernel)
        if self.shared_experts is not None:
            out += self.shared_experts(tokens) / self.shared_divisor
        out = out.reshape(x.shape)
        routing = jax.tree.map(lambda array: array.reshape(*x.shape[:-1], -1), routing)
        return out, routing


class Router(nnx.Module):
    """Chooses each token's experts and their weights. It always computes in fp32.

    Experts are ranked by their sigmoid score plus a bias, which the training step adjusts to balance their loads. The
    router keeps the `topk_group` best groups of experts, and chooses `num_experts_per_tok` experts from those. Their
    weights are the scores without the bias, normalized and scaled.
    """

    def __init__(self, config: ModelConfig) -> None:
        self.weight = parameter(config.n_routed_experts, config.hidden_size, role="router")
        self.e_score_correction_bias = Buffer(
            jax.ShapeDtypeStruct((config.n_routed_experts,), jnp.float32), role="bias"
        )
        self.config = config

    def __call__(self, x: Float[Array, "tokens embed"]) -> tuple[Float[Array, "tokens k"], Routing]:
        config = self.config
        logits = einsum("te,ne->tn", x.astype(jnp.float32), self.weight[...])  # [tokens, experts]
        scores = nnx.sigmoid(logits)
        biased_scores = jax.lax.stop_gradient(scores) + self.e_score_correction_bias[...]
        if config.topk_group < config.n_group:
            biased_scores = self._mask_weaker_groups(biased_scores)
        _, chosen = jax.lax.top_k(biased_scores, config.num_experts_per_tok)
        weights = jnp.take_along_axis(scores, chosen, axis=1)
        if config.norm_topk_prob:
            weights /= weights.sum(-1, keepdims=True) + 1e-20
        return weights * config.routed_scaling_factor, Routing(logits, chosen)

    def _mask_weaker_groups(self, scores: Float[Array, "tokens experts"]) -> Float[Array, "tokens experts"]:
        """Sets the scores outside the best groups to -inf. A group is ranked by the sum of its two best scores."""
        by_group = scores.reshape(len(scores), self.config.n_group, -1)  # [tokens, groups, experts per group]
        best_two, _ = jax.lax.top_k(by_group, 2)
        _, best_groups = jax.lax.top_k(best_two.sum(-1), self.config.topk_group)
        is_allowed = (best_groups[:, :, None] == jnp.arange(self.config.n_group)).any(1)  # [tokens, groups]
        return jnp.where(is_allowed[..., None], by_group, -jnp.inf).reshape(scores.shape)


class GroupedLinear(nnx.Module):
    """A linear layer with one matrix for each expert. Its `weight` is (experts, outputs, inputs)."""

    def __init__(self, experts: int, inputs: int, outputs: int) -> None:
        self.weight = parameter(experts, outputs, inputs, role="matrix")

    def __call__(self, rows: grouped_matmul.Rows, layout: grouped_matmul.Tiling, kernel: str) -> grouped_matmul.Rows:
        return save_for_backward(grouped_matmul.KERNELS[kernel].call(rows, self.weight[...], layout))


class Experts(nnx.Module):
    """The routed experts, which are SwiGLU MLPs with their matrices stacked."""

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
        implementation = grouped_matmul.KERNELS[kernel]
        # Decoding has few rows and is memory-bound, so it always reads only the chosen experts' weights.
        if implementation.runs_all_experts and len(x) > FEW_ROWS:
            weight_per_expert = (jax.nn.one_hot(chosen, self.count) * weights[..., None]).sum(1)
            return self._run_all(x, weight_per_expert)
        layout = grouped_matmul.tiling(chosen, self.count, implementation.tile_size(chosen.size / self.count))
        rows = save_for_backward(grouped_matmul.dispatch(x, layout))  # [tiles, tile, embed]
        inner = swiglu(self.gate_proj(rows, layout, kernel), self.up_proj(rows, layout, kernel))
        return grouped_matmul.combine(self.down_proj(inner, layout, kernel), weights, layout)

    def _run_all(
        self, x: Float[Array, "tokens embed"], weights: Float[Array, "tokens experts"]
    ) -> Float[Array, "tokens embed"]:
        """Runs every expert on every token, as one wide MLP. With few experts, that is cheaper than sorting tokens."""
        tokens, width = x.shape
        gate = save_for_backward(linear(x, self.gate_proj.weight[...].reshape(-1, width)))  # [tokens, experts*inner]
        up = save_for_backward(linear(x, self.up_proj.weight[...].reshape(-1, width)))
        inner = swiglu(gate, up).reshape(tokens, self.count, -1) * weights[..., None]
        inner = inner.astype(x.dtype).reshape(tokens, -1)
        down_weight = self.down_proj.weight[...].swapaxes(0, 1).reshape(width, -1)  # [embed, experts*inner]
        return linear(inner, down_weight)
