"""LFM2's gated short convolution, which takes the place of attention in most of its layers."""

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxlm.config import ModelConfig
from jaxlm.models.layers import Linear
from jaxlm.models.mixers import AttentionInputs, LayerCache, MixerCost
from jaxlm.models.recurrent import CausalConv


class ShortConv(nnx.Module):
    """A convolution over a few tokens, with a gate before it and a gate after it. It has no activation."""

    def __init__(self, config: ModelConfig) -> None:
        self.width = config.hidden_size
        self.in_proj = Linear(self.width, 3 * self.width, config.conv_bias)
        self.conv = CausalConv(self.width, config.conv_L_cache, config.conv_bias)
        self.out_proj = Linear(self.width, self.width, config.conv_bias)

    def __call__(
        self, x: Float[Array, "batch time embed"], inputs: AttentionInputs, cache: LayerCache
    ) -> tuple[Float[Array, "batch time embed"], LayerCache]:
        input_gate, output_gate, values = jnp.split(self.in_proj(x), 3, axis=-1)
        mixed, cache = self.conv(input_gate * values, inputs, cache)
        return self.out_proj(output_gate * mixed), cache

    def cost(self, time: int, dtype: DTypeLike) -> MixerCost:
        row_bytes = jnp.dtype(dtype).itemsize * self.width
        taps = self.conv.taps
        return MixerCost(
            flops=6 * taps * self.width, kept_bytes=3 * row_bytes, scratch_bytes=0, cache_bytes=(taps - 1) * row_bytes
        )
