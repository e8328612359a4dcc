"""Rotary position embeddings, and the ways to stretch them over a longer context."""

import dataclasses
import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxlm.config import ModelConfig
from jaxlm.kernels.matmul import einsum


class Rotation(NamedTuple):
    """The turn of each pair of channels at each position."""

    cos: Float[Array, "batch time 1 pairs"]
    sin: Float[Array, "batch time 1 pairs"]

    def __call__(self, x: Float[Array, "batch time heads width"]) -> Float[Array, "batch time heads width"]:
        """Turns each channel of the first half with its partner in the second."""
        first, second = jnp.split(x.astype(jnp.float32), 2, axis=-1)
        turned = [first * self.cos - second * self.sin, second * self.cos + first * self.sin]
        return jnp.concatenate(turned, axis=-1).astype(x.dtype)


class NoRotation(NamedTuple):
    def __call__(self, x: Float[Array, "batch time heads width"]) -> Float[Array, "batch time heads width"]:
        return x


def make_rotation(
    config: ModelConfig, positions: Int[Array, "batch time"], kind: str = "global"
) -> Rotation | NoRotation:
    """`kind` is a layer's `rope`."""
    if kind == "none":
        return NoRotation()
    if kind == "local":
        config = dataclasses.replace(config, rope_theta=config.rope_local_base_freq, rope_type="default", rope_factor=1)
    angles = positions[..., None, None].astype(jnp.float32) * frequencies(config, config.rotary_size)
    # Scaling by a matmul makes XLA store the tables. It would otherwise take cos and sin anew for every head and layer.
    scale = amplitude(config) * jnp.eye(angles.shape[-1])
    return Rotation(*(einsum("bthp,pq->bthq", wave(angles), scale) for wave in (jnp.cos, jnp.sin)))


def frequencies(config: ModelConfig, width: int) -> Float[np.ndarray, " pairs"]:
    """Radians a position. Each kind of scaling only decides how much of the stretch each pair of channels gets."""
    pairs = np.arange(width // 2)
    plain = config.rope_theta ** (-2 * pairs / width)
    match config.rope_type:
        case "default" | "linear":
            stretched = np.ones(len(pairs))
        case "llama3":
            turns = plain * config.original_context / math.tau
            stretched = np.interp(turns, [config.rope_low_freq_factor, config.rope_high_freq_factor], [1, 0])
        case "yarn":
            first, last = (
                width / 2 * math.log(config.original_context / (beta * math.tau), config.rope_theta)
                for beta in (config.rope_beta_fast, config.rope_beta_slow)
            )
            if config.rope_truncate:
                first, last = math.floor(first), math.ceil(last)
            first, last = max(first, 0), min(last, width - 1)
            stretched = np.clip((pairs - first) / (last - first or 1e-3), 0, 1)
    return (plain * (1 - stretched + stretched / config.rope_factor)).astype(np.float32)


def yarn_correction(config: ModelConfig, strength: float) -> float:
    return 1 + 0.1 * strength * math.log(max(config.rope_factor, 1))


def amplitude(config: ModelConfig) -> float:
    if config.rope_type != "yarn":
        return 1.0
    if config.rope_attention_factor is not None:
        return config.rope_attention_factor
    if config.rope_mscale and config.rope_mscale_all_dim:
        return yarn_correction(config, config.rope_mscale) / yarn_correction(config, config.rope_mscale_all_dim)
    return yarn_correction(config, 1)
