"""The parts in which latent_moe, a simplified DeepSeek, differs from the real one."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jaxlm.config import ModelConfig
from jaxlm.kernels.matmul import einsum
from jaxlm.models.attention import LayerCache, Layout, attend
from jaxlm.models.layers import Linear, parameter
from jaxlm.models.moe import Routing


class SimpleLatentAttention(nnx.Module):
    """Latents with no norm, and rotary keys for each head, in a band of frequencies of its own."""

    def __init__(self, config: ModelConfig, kernel: str) -> None:
        width, kv_rank, q_rank = config.hidden_size, config.kv_lora_rank, config.q_lora_rank or 0
        self.kv_a_proj = Linear(width, kv_rank)
        self.q_a_proj = Linear(width, q_rank)
        self.k_b_proj = Linear(kv_rank, width // 2)
        self.v_b_proj = Linear(kv_rank, width)
        self.q_b_proj = Linear(q_rank, width // 2)
        self.k_rotary_proj = Linear(width, width // 2)
        self.q_rotary_proj = Linear(q_rank, width // 2)
        self.o_proj = Linear(width, width)
        self.heads = config.num_attention_heads
        self.kernel = kernel

    def __call__(
        self, x: Float[Array, "batch time embed"], layout: Layout, cache: LayerCache | None
    ) -> tuple[Float[Array, "batch time embed"], LayerCache]:
        def by_head(*parts: Array) -> Float[Array, "batch time heads width"]:
            return jnp.concatenate([part.reshape(*x.shape[:2], self.heads, -1) for part in parts], axis=-1)

        def rotated(pairs: Array) -> Array:
            halves = pairs.reshape(*x.shape[:2], -1, 2).mT
            return layout.rotate(halves.reshape(*x.shape[:2], 1, -1)).reshape(halves.shape).mT

        kv_latent, q_latent = self.kv_a_proj(x), self.q_a_proj(x)
        q = by_head(self.q_b_proj(q_latent), rotated(self.q_rotary_proj(q_latent)))
        k = by_head(self.k_b_proj(kv_latent), rotated(self.k_rotary_proj(x)))
        out, kept = attend(q, k, by_head(self.v_b_proj(kv_latent)), layout, cache, self.kernel)
        return self.o_proj(out), kept


class SimpleRouter(nnx.Module):
    """With a trained bias inside the sigmoid, in place of a steered one."""

    def __init__(self, config: ModelConfig) -> None:
        self.weight = parameter(config.n_routed_experts, config.hidden_size)
        self.bias = parameter(config.n_routed_experts)
        self.count = config.num_experts_per_tok

    def __call__(self, x: Float[Array, "tokens embed"]) -> tuple[Float[Array, "tokens k"], Routing]:
        logits = einsum("te,ne->tn", x.astype(jnp.float32), self.weight[...]) + self.bias[...]
        weights, chosen = jax.lax.top_k(nnx.sigmoid(logits), self.count)
        return weights / (weights.sum(-1, keepdims=True) + 1e-20), Routing(logits, chosen)
