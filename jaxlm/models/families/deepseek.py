"""DeepSeek's multi-head latent attention: keys and values come from one narrow latent, and one shared rotary key."""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jaxlm.config import ModelConfig
from jaxlm.kernels import attention
from jaxlm.kernels.matmul import einsum
from jaxlm.models.attention import AttentionInputs, LayerCache, attend_rows, update_kv_cache
from jaxlm.models.execution import keep
from jaxlm.models.layers import Linear, RMSNorm, apply_together
from jaxlm.models.rope import yarn_correction

LATENT_EPS = 1e-6  # fixed in transformers, whatever rms_norm_eps is


def score_scale(config: ModelConfig) -> float:
    is_corrected = config.rope_type == "yarn" and config.rope_mscale_all_dim
    return config.head_size**-0.5 * (
        yarn_correction(config, config.rope_mscale_all_dim or 0) ** 2 if is_corrected else 1
    )


class LatentAttention(nnx.Module):
    def __init__(self, config: ModelConfig) -> None:
        width, heads, bias = config.hidden_size, config.num_attention_heads, config.attention_bias
        if config.q_lora_rank is None:
            self.q_proj = Linear(width, heads * config.head_size)
        else:
            self.q_a_proj = Linear(width, config.q_lora_rank, bias)
            self.q_a_layernorm = RMSNorm(config.q_lora_rank, LATENT_EPS)
            self.q_b_proj = Linear(config.q_lora_rank, heads * config.head_size)
        self.kv_a_proj_with_mqa = Linear(width, config.kv_lora_rank + config.qk_rope_head_dim, bias)
        self.kv_a_layernorm = RMSNorm(config.kv_lora_rank, LATENT_EPS)
        self.kv_b_proj = Linear(config.kv_lora_rank, heads * (config.qk_nope_head_dim + config.v_head_dim))
        self.o_proj = Linear(heads * config.v_head_dim, width, bias)
        self.scale = score_scale(config)
        self.config = config

    def __call__(
        self, x: Float[Array, "batch time embed"], inputs: AttentionInputs, cache: LayerCache | None
    ) -> tuple[Float[Array, "batch time embed"], LayerCache]:
        config, (batch, time, _) = self.config, x.shape
        heads, content = config.num_attention_heads, config.qk_nope_head_dim
        projected = apply_together([self.q_a_proj if config.q_lora_rank else self.q_proj, self.kv_a_proj_with_mqa], x)
        q, kv = jnp.split(keep(projected), [config.q_lora_rank or heads * config.head_size], axis=-1)
        q = self.q_b_proj(self.q_a_layernorm(q)) if config.q_lora_rank else q
        q_content, q_rotary = jnp.split(q.reshape(batch, time, heads, -1), [content], axis=-1)
        latent, k_rotary = jnp.split(kv[:, :, None], [config.kv_lora_rank], axis=-1)
        latent = self.kv_a_layernorm(latent)
        q_rotary, k_rotary = (inputs.rotate(self._as_halves(part)) for part in (q_rotary, k_rotary))
        (memory,) = update_kv_cache(cache, (jnp.concatenate([latent, k_rotary], axis=-1),), inputs.positions)

        if cache is None:
            k_content, v = jnp.split(self.kv_b_proj(latent).reshape(batch, time, heads, -1), [content], axis=-1)
            q = jnp.concatenate([q_content, q_rotary], axis=-1)
            k = jnp.concatenate([k_content, jnp.broadcast_to(k_rotary, q_rotary.shape)], axis=-1)
            out = attend_rows(q, k, v, inputs, self.scale)
        else:
            out = self._attend_to_latents(q_content[:, 0], q_rotary[:, 0], memory, inputs.positions[:, 0])
        return self.o_proj(out.reshape(batch, time, -1)), (memory,)

    def _attend_to_latents(
        self,
        q_content: Float[Array, "batch heads content"],
        q_rotary: Float[Array, "batch heads rotary"],
        memory: Float[Array, "batch capacity latent+rotary"],
        positions: Array,
    ) -> Float[Array, "batch heads v"]:
        """Attends to the latents themselves: the keys' up-projection moves to the query, the values' to the result."""
        rank = self.config.kv_lora_rank
        up = self.kv_b_proj.matrix.reshape(q_content.shape[1], -1, rank)
        to_keys, to_values = jnp.split(up, [q_content.shape[-1]], axis=1)
        q = jnp.concatenate([einsum("bhc,hcr->bhr", q_content, to_keys), q_rotary], axis=-1)
        mixed = attention.cached(q, memory, memory, positions, self.scale)
        return einsum("bhr,hvr->bhv", mixed[..., :rank], to_values)

    def _as_halves(self, x: Float[Array, "*batch rotary"]) -> Float[Array, "*batch rotary"]:
        """Reorders adjacent pairs into two halves. Queries and keys get the same order, so no score changes."""
        return x.reshape(*x.shape[:-1], -1, 2).mT.reshape(x.shape) if self.config.rope_interleave else x
