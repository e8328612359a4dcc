"""The parts in which latent_moe, a simplified DeepSeek, differs from the real one.

Its latents have no norm. Half of each head is rotary, and one rotation of adjacent pairs spans all heads. Every layer
has experts, the shared ones are averaged, and the router's bias is a trained parameter inside the sigmoid. Its cache
holds keys and values.
"""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jaxlm.config import ModelConfig
from jaxlm.kernels.matmul import einsum
from jaxlm.models.attention import AttentionInputs, LayerCache, attend
from jaxlm.models.layers import Linear
from jaxlm.models.moe import Routing
from jaxlm.models.weights import parameter


class SimpleLatentAttention(nnx.Module):
    """Latents with no norm, and rotary keys for each head, in a band of frequencies of its own."""

    def __init__(self, config: ModelConfig) -> None:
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

    def __call__(
        self, x: Float[Array, "batch time embed"], inputs: AttentionInputs, cache: LayerCache | None
    ) -> tuple[Float[Array, "batch time embed"], LayerCache]:
        def join_by_head(*parts: Array) -> Float[Array, "batch time heads width"]:
            return jnp.concatenate([part.reshape(*x.shape[:2], self.heads, -1) for part in parts], axis=-1)

        def rotate(pairs: Array) -> Array:
            halves = pairs.reshape(*x.shape[:2], -1, 2).mT
            return inputs.rotate(halves.reshape(*x.shape[:2], 1, -1)).reshape(halves.shape).mT

        kv_latent, q_latent = self.kv_a_proj(x), self.q_a_proj(x)
        q = join_by_head(self.q_b_proj(q_latent), rotate(self.q_rotary_proj(q_latent)))
        k = join_by_head(self.k_b_proj(kv_latent), rotate(self.k_rotary_proj(x)))
        out, cache = attend(q, k, join_by_head(self.v_b_proj(kv_latent)), inputs, cache)
        return self.o_proj(out), cache


class SimpleRouter(nnx.Module):
    """With a trained bias inside the sigmoid, in place of a steered one."""

    def __init__(self, config: ModelConfig) -> None:
        self.weight = parameter(config.n_routed_experts, config.hidden_size, role="router")
        self.bias = parameter(config.n_routed_experts, role="bias")
        self.count = config.num_experts_per_tok

    def __call__(self, x: Float[Array, "tokens embed"]) -> tuple[Float[Array, "tokens k"], Routing]:
        logits = einsum("te,ne->tn", x.astype(jnp.float32), self.weight[...]) + self.bias[...]
        weights, chosen = jax.lax.top_k(nnx.sigmoid(logits), self.count)
        return weights / (weights.sum(-1, keepdims=True) + 1e-20), Routing(logits, chosen)
