"""DeepSeek's multi-head latent attention (MLA).

Each token's keys and values are projected up from one narrow latent vector. A query or key head has a content part,
which carries no position, and a rotary part, which gets RoPE. All heads share one rotary key. So the KV cache holds
only the latent and that rotary key.
"""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxlm.config import ModelConfig
from jaxlm.kernels import attention
from jaxlm.kernels.matmul import einsum
from jaxlm.models.attention import KVCache, attend_without_cache, update_kv_cache
from jaxlm.models.layers import Linear, RMSNorm, fused_linear
from jaxlm.models.mixers import AttentionInputs
from jaxlm.models.remat import save_for_backward
from jaxlm.models.rope import yarn_correction

LATENT_EPS = 1e-6  # transformers uses this for the latents' norms, whatever rms_norm_eps is


def score_scale(config: ModelConfig) -> float:
    """Returns the factor on the attention scores, which includes DeepSeek's correction for YaRN."""
    scale = config.head_size**-0.5
    if config.rope_type == "yarn" and config.rope_mscale_all_dim:
        scale *= yarn_correction(config, config.rope_mscale_all_dim) ** 2
    return scale


class LatentAttention(nnx.Module):
    def __init__(self, config: ModelConfig) -> None:
        width = config.hidden_size
        heads = config.num_attention_heads
        bias = config.attention_bias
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
        self, x: Float[Array, "batch time embed"], inputs: AttentionInputs, cache: KVCache | None
    ) -> tuple[Float[Array, "batch time embed"], KVCache]:
        batch, time, _ = x.shape
        heads = self.config.num_attention_heads
        content_size = self.config.qk_nope_head_dim

        q, compressed_kv = self._project(x)
        q = q.reshape(batch, time, heads, -1)  # [batch, time, heads, content + rotary]
        q_content, q_rotary = jnp.split(q, [content_size], axis=-1)
        compressed_kv = compressed_kv[:, :, None]  # [batch, time, 1, latent + rotary]
        latent, k_rotary = jnp.split(compressed_kv, [self.config.kv_lora_rank], axis=-1)
        latent = self.kv_a_layernorm(latent)
        q_rotary = inputs.rotate(self._deinterleave(q_rotary))
        k_rotary = inputs.rotate(self._deinterleave(k_rotary))
        new_cache = update_kv_cache(cache, (jnp.concatenate([latent, k_rotary], axis=-1),), inputs)

        if cache is None:
            kv = self.kv_b_proj(latent).reshape(batch, time, heads, -1)  # [batch, time, heads, content + v]
            k_content, v = jnp.split(kv, [content_size], axis=-1)
            q = jnp.concatenate([q_content, q_rotary], axis=-1)
            k = jnp.concatenate([k_content, jnp.broadcast_to(k_rotary, q_rotary.shape)], axis=-1)
            out = attend_without_cache(q, k, v, inputs, self.scale)
        else:
            (latent_cache,) = new_cache.arrays
            out = self._attend_to_latents(q_content[:, 0], q_rotary[:, 0], latent_cache, inputs.positions[:, 0])
        return self.o_proj(out.reshape(batch, time, -1)), new_cache

    def _project(
        self, x: Float[Array, "batch time embed"]
    ) -> tuple[Float[Array, "batch time heads*qk"], Float[Array, "batch time latent+rotary"]]:
        """Returns the queries, and the latent together with the rotary key."""
        has_query_latent = self.config.q_lora_rank is not None
        first_q_proj = self.q_a_proj if has_query_latent else self.q_proj
        projected = save_for_backward(fused_linear([first_q_proj, self.kv_a_proj_with_mqa], x))
        q, compressed_kv = jnp.split(projected, [len(first_q_proj.weight[...])], axis=-1)
        if has_query_latent:
            q = self.q_b_proj(self.q_a_layernorm(q))
        return q, compressed_kv

    def _attend_to_latents(
        self,
        q_content: Float[Array, "batch heads content"],
        q_rotary: Float[Array, "batch heads rotary"],
        latent_cache: Float[Array, "batch capacity latent+rotary"],
        positions: Int[Array, " batch"],
    ) -> Float[Array, "batch heads v"]:
        """Attends to the cached latents without expanding them into keys and values.

        The keys' up-projection is absorbed into the query, and the values' is applied to the attention's result.
        """
        _, heads, content_size = q_content.shape
        rank = self.config.kv_lora_rank
        up = self.kv_b_proj.effective_weight.reshape(heads, -1, rank)  # [heads, content + v, latent]
        to_keys, to_values = jnp.split(up, [content_size], axis=1)
        q = jnp.concatenate([einsum("bhc,hcr->bhr", q_content, to_keys), q_rotary], axis=-1)
        attended = attention.cached(q, latent_cache, latent_cache, positions, self.scale)
        return einsum("bhr,hvr->bhv", attended[..., :rank], to_values)

    def _deinterleave(self, x: Float[Array, "*batch rotary"]) -> Float[Array, "*batch rotary"]:
        """Reorders the channels [a0, b0, a1, b1] into [a0, a1, b0, b1], which is how `Rotation` pairs them.

        Queries and keys are reordered alike, so no score changes.
        """
        if not self.config.rope_interleave:
            return x
        return x.reshape(*x.shape[:-1], -1, 2).mT.reshape(x.shape)
