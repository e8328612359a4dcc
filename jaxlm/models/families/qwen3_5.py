"""Qwen3.5's two token mixers: Gated DeltaNet, which most layers have, and attention with a gate on its output."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Key

from jaxlm.config import ModelConfig
from jaxlm.kernels import delta_rule
from jaxlm.models.attention import GroupedQueryAttention, attend
from jaxlm.models.layers import Linear, RMSNorm, fused_linear, swiglu
from jaxlm.models.mixers import AttentionInputs, LayerCache, MixerCost
from jaxlm.models.recurrent import CausalConv, recur
from jaxlm.models.remat import save_for_backward
from jaxlm.models.weights import parameter

_L2_EPS = 1e-6


class GatedAttention(GroupedQueryAttention):
    """For each head, `q_proj` gives a query and then a gate, whose sigmoid multiplies the head's output."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.q_proj = Linear(config.hidden_size, 2 * self.heads * self.head_size, config.attention_bias)

    def __call__(
        self, x: Float[Array, "batch time embed"], inputs: AttentionInputs, cache: LayerCache
    ) -> tuple[Float[Array, "batch time embed"], LayerCache]:
        batch, time, _ = x.shape
        projected = save_for_backward(fused_linear([self.q_proj, self.k_proj, self.v_proj], x))
        projected = projected.reshape(batch, time, -1, self.head_size)
        queries_and_gates, k, v = jnp.split(projected, [2 * self.heads, 2 * self.heads + self.kv_heads], axis=2)
        q, gate = jnp.split(queries_and_gates.reshape(batch, time, self.heads, -1), 2, axis=-1)
        out, cache = attend(inputs.rotate(self.q_norm(q)), inputs.rotate(self.k_norm(k)), v, inputs, cache)
        gate = nnx.sigmoid(gate.reshape(out.shape).astype(jnp.float32))
        return self.o_proj((out * gate).astype(x.dtype)), cache


class GatedDeltaNet(nnx.Module):
    """A short convolution, and then the gated delta rule. The cache is a pair of theirs."""

    def __init__(self, config: ModelConfig) -> None:
        width = config.hidden_size
        self.key_heads = config.linear_num_key_heads
        self.value_heads = config.linear_num_value_heads
        self.key_size = config.linear_key_head_dim
        self.value_size = config.linear_value_head_dim
        self.qkv_width = 2 * self.key_heads * self.key_size + self.value_heads * self.value_size

        self.in_proj_qkv = Linear(width, self.qkv_width)
        self.in_proj_z = Linear(width, self.value_heads * self.value_size)  # the gate on the output
        self.in_proj_b = Linear(width, self.value_heads)  # how strongly a token writes
        self.in_proj_a = Linear(width, self.value_heads)  # how much of the state it erases
        self.conv1d = CausalConv(self.qkv_width, config.linear_conv_kernel_dim)
        self.dt_bias = parameter(self.value_heads, fill=1)
        self.A_log = parameter(self.value_heads)
        self.A_log.set_metadata(sampler=_sample_log_decay_rates)
        self.norm = RMSNorm(self.value_size, config.rms_norm_eps)  # unlike the family's other norms, it has no offset
        self.out_proj = Linear(self.value_heads * self.value_size, width)

    def __call__(
        self, x: Float[Array, "batch time embed"], inputs: AttentionInputs, cache: LayerCache
    ) -> tuple[Float[Array, "batch time embed"], LayerCache]:
        batch, time, _ = x.shape
        conv_cache, state = cache or (None, None)
        qkv, conv_cache = self.conv1d(self.in_proj_qkv(x), inputs, conv_cache)
        q, k, v = self._split_heads(nnx.silu(qkv.astype(jnp.float32)))
        b, a = jnp.split(fused_linear([self.in_proj_b, self.in_proj_a], x).astype(jnp.float32), 2, axis=-1)
        tokens = delta_rule.Tokens(
            q=(q * self.key_size**-0.5).astype(x.dtype),
            k=k.astype(x.dtype),
            v=v.astype(x.dtype),
            log_decay=-jnp.exp(self.A_log[...]) * nnx.softplus(a + self.dt_bias[...]),
            beta=nnx.sigmoid(b),
        )
        if state is None:
            out, state = delta_rule.chunked(tokens, inputs.starts, inputs.padding)
        else:
            out, state = recur(delta_rule.step, jnp.zeros_like(state), tokens, inputs, state)
        out = swiglu(self.in_proj_z(x), self.norm(out).reshape(batch, time, -1))
        return self.out_proj(out), (conv_cache, state)

    def cost(self, time: int, dtype: DTypeLike) -> MixerCost:
        itemsize = jnp.dtype(dtype).itemsize
        state = self.value_heads * self.key_size * self.value_size
        qkv = self.value_heads * (2 * self.key_size + self.value_size)
        gate_and_output = 2 * self.value_heads * self.value_size
        return MixerCost(
            flops=6 * (3 * state + 2 * delta_rule.CHUNK * self.value_heads * (self.key_size + self.value_size)),
            kept_bytes=itemsize * (self.qkv_width + qkv + gate_and_output) + 4 * state // delta_rule.CHUNK,
            scratch_bytes=2 * 4 * qkv,
            cache_bytes=4 * state + itemsize * (self.conv1d.taps - 1) * self.qkv_width,
        )

    def _split_heads(self, qkv: Float[Array, "batch time qkv"]) -> tuple[Array, Array, Array]:
        """Returns queries and keys of length 1, and values. A key head serves several consecutive value heads."""
        batch, time, _ = qkv.shape
        qk, v = jnp.split(qkv, [2 * self.key_heads * self.key_size], axis=-1)
        qk = qk.reshape(-1, self.key_size)
        qk *= jax.lax.rsqrt(jnp.square(qk).sum(-1, keepdims=True) + _L2_EPS)
        qk = qk.reshape(batch, time, -1, self.key_size).repeat(self.value_heads // self.key_heads, axis=2)
        q, k = jnp.split(qk, 2, axis=2)
        return q, k, v.reshape(batch, time, self.value_heads, self.value_size)


def _sample_log_decay_rates(key: Key[Array, ""], shape: tuple[int, ...]) -> Array:
    return jnp.log(jax.random.uniform(key, shape, minval=0.01, maxval=16))
