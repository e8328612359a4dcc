"""The attention and the router of `latent_moe`, a simplified DeepSeek.

It differs from DeepSeek-V3 in these ways:

- The latents are not normalized, and the KV cache holds ordinary keys and values.
- Half of each head is rotary, and each head has its own rotary key. One RoPE of adjacent pairs spans the rotary halves
  of all heads, so each head gets its own band of frequencies.
- Every layer has experts, and the shared experts are averaged instead of summed.
- The router's bias is inside the sigmoid. It is trained by gradient descent, and not adjusted by the experts' loads.
"""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jaxlm.config import ModelConfig
from jaxlm.kernels.matmul import einsum
from jaxlm.models.attention import attend
from jaxlm.models.layers import Linear
from jaxlm.models.mixers import AttentionInputs, LayerCache
from jaxlm.models.moe import Routing
from jaxlm.models.weights import parameter


class SimpleLatentAttention(nnx.Module):
    def __init__(self, config: ModelConfig) -> None:
        width = config.hidden_size
        kv_rank = config.kv_lora_rank
        q_rank = config.q_lora_rank or 0  # `ModelConfig.check` refuses None for this family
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
        self, x: Float[Array, "batch time embed"], inputs: AttentionInputs, cache: LayerCache
    ) -> tuple[Float[Array, "batch time embed"], LayerCache]:
        batch, time, _ = x.shape

        def join_by_head(*parts: Float[Array, "batch time *channels"]) -> Float[Array, "batch time heads width"]:
            return jnp.concatenate([part.reshape(batch, time, self.heads, -1) for part in parts], axis=-1)

        def rotate(interleaved: Float[Array, "batch time pairs*2"]) -> Float[Array, "batch time pairs 2"]:
            halves = interleaved.reshape(batch, time, -1, 2).mT  # [batch, time, 2, pairs]
            rotated = inputs.rotate(halves.reshape(batch, time, 1, -1))  # as a single wide head
            return rotated.reshape(halves.shape).mT

        kv_latent = self.kv_a_proj(x)
        q_latent = self.q_a_proj(x)
        q = join_by_head(self.q_b_proj(q_latent), rotate(self.q_rotary_proj(q_latent)))
        k = join_by_head(self.k_b_proj(kv_latent), rotate(self.k_rotary_proj(x)))
        v = join_by_head(self.v_b_proj(kv_latent))
        out, cache = attend(q, k, v, inputs, cache)
        return self.o_proj(out), cache


class SimpleRouter(nnx.Module):
    """Chooses the experts with the highest sigmoid scores. Their weights are those scores, normalized."""

    def __init__(self, config: ModelConfig) -> None:
        self.weight = parameter(config.n_routed_experts, config.hidden_size, role="router")
        self.bias = parameter(config.n_routed_experts, role="bias")
        self.experts_per_token = config.num_experts_per_tok

    def __call__(self, x: Float[Array, "tokens embed"]) -> tuple[Float[Array, "tokens k"], Routing]:
        logits = einsum("te,ne->tn", x.astype(jnp.float32), self.weight[...]) + self.bias[...]
        weights, chosen = jax.lax.top_k(nnx.sigmoid(logits), self.experts_per_token)
        return weights / (weights.sum(-1, keepdims=True) + 1e-20), Routing(logits, chosen)
