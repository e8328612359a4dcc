"""Rotary position embeddings (RoPE), and the kinds of RoPE scaling that extend a model's context."""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxlm.config import ModelConfig
from jaxlm.kernels.matmul import einsum


class Rotation(NamedTuple):
    """RoPE's cos and sin tables for a batch's positions. Call it on queries or keys to rotate them."""

    cos: Float[Array, "batch time 1 pairs"]
    sin: Float[Array, "batch time 1 pairs"]

    def __call__(self, x: Float[Array, "batch time heads width"]) -> Float[Array, "batch time heads width"]:
        # Channel i is paired with channel i + pairs, as in transformers' `rotate_half`. Any further channels stay.
        pairs = self.cos.shape[-1]
        first, second, rest = jnp.split(x.astype(jnp.float32), [pairs, 2 * pairs], axis=-1)
        rotated = [first * self.cos - second * self.sin, second * self.cos + first * self.sin, rest]
        return jnp.concatenate(rotated, axis=-1).astype(x.dtype)


class NoRotation(NamedTuple):
    """Takes the place of `Rotation` in a layer without RoPE."""

    def __call__(self, x: Float[Array, "batch time heads width"]) -> Float[Array, "batch time heads width"]:
        return x


@functools.partial(jax.jit, static_argnames=("config", "kind"))
def make_rotation(
    config: ModelConfig, positions: Int[Array, "batch time"], kind: str = "global"
) -> Rotation | NoRotation:
    """Computes the RoPE tables for these positions. `kind` is a layer's `rope`: "global", "local" or "none"."""
    if kind == "none":
        return NoRotation()
    if kind == "local":  # Gemma's sliding layers have their own base frequency, and no scaling
        config = dataclasses.replace(config, rope_theta=config.rope_local_base_freq, rope_type="default", rope_factor=1)
    angles = positions[..., None, None].astype(jnp.float32) * frequencies(config, config.rotary_size)
    # The amplitude is applied by a matmul because that makes XLA store the tables. Otherwise it would compute cos and
    # sin again for every head and layer.
    scale = amplitude(config) * jnp.eye(angles.shape[-1])
    cos = einsum("bthp,pq->bthq", jnp.cos(angles), scale)
    sin = einsum("bthp,pq->bthq", jnp.sin(angles), scale)
    return Rotation(cos, sin)


def frequencies(config: ModelConfig, width: int) -> Float[np.ndarray, " pairs"]:
    """Returns the frequency of each pair of channels, in radians per position.

    RoPE scaling interpolates between a pair's original frequency and that frequency divided by `rope_factor`. The
    kinds of scaling differ only in the weight that they give to the divided one.
    """
    pairs = np.arange(width // 2)
    original = config.rope_theta ** (-2 * pairs / width)
    match config.rope_type:
        case "default" | "linear":
            weight = np.ones(len(pairs))
        case "llama3":
            turns = original * config.original_context / math.tau  # full rotations within the original context
            weight = np.interp(turns, [config.rope_low_freq_factor, config.rope_high_freq_factor], [1, 0])
        case "yarn":
            weight = _yarn_ramp(config, width)
    return (original * (1 - weight + weight / config.rope_factor)).astype(np.float32)


def _yarn_ramp(config: ModelConfig, width: int) -> Float[np.ndarray, " pairs"]:
    """Returns 0 for the fast pairs, 1 for the slow pairs, and a linear ramp between them."""

    def pair_that_makes(turns: float) -> float:
        """Returns the fractional index of the pair that makes so many rotations within the original context."""
        return width / 2 * math.log(config.original_context / (turns * math.tau), config.rope_theta)

    first = pair_that_makes(config.rope_beta_fast)
    last = pair_that_makes(config.rope_beta_slow)
    if config.rope_truncate:
        first = math.floor(first)
        last = math.ceil(last)
    first = max(first, 0)
    last = min(last, width - 1)
    length = last - first if last != first else 1e-3
    return np.clip((np.arange(width // 2) - first) / length, 0, 1)


def yarn_correction(config: ModelConfig, strength: float) -> float:
    """Returns YaRN's factor on the magnitude of queries and keys, which DeepSeek's code calls `mscale`."""
    return 1 + 0.1 * strength * math.log(max(config.rope_factor, 1))


def amplitude(config: ModelConfig) -> float:
    """Returns the factor on the cos and sin tables, which transformers calls `attention_factor`."""
    if config.rope_type != "yarn":
        return 1.0
    if config.rope_attention_factor is not None:
        return config.rope_attention_factor
    if config.rope_mscale and config.rope_mscale_all_dim:
        return yarn_correction(config, config.rope_mscale) / yarn_correction(config, config.rope_mscale_all_dim)
    return yarn_correction(config, 1)
