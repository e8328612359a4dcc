"""Grouped-query attention, over whole rows or one cached token at a time."""

from typing import NamedTuple

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int, Key

from jaxlm.config import ModelConfig
from jaxlm.kernels import attention
from jaxlm.models.layers import Linear, apply_together
from jaxlm.models.remat import keep
from jaxlm.models.rope import Rotation

LayerCache = tuple[Float[Array, "batch*heads capacity width"], ...]
"""In the shape that the matmuls take. With a reshape between them and the update, XLA copies the cache each step."""


class Layout(NamedTuple):
    """Where each token stands in its row."""

    positions: Int[Array, "batch time"]
    segment_ids: Int[Array, "batch time"] | None
    rotate: Rotation
    dropout_keys: Key[Array, " batch"] | None = None
    """Only in training. Each layer gets its own."""


def update_kv_cache(
    cache: LayerCache | None, new: tuple[Float[Array, "batch time heads width"], ...], at: Array
) -> LayerCache:
    """A cache made of whole rows, or `cache` with one more token in each row, at that row's position."""
    rows = tuple(x.swapaxes(1, 2).reshape(-1, x.shape[1], x.shape[3]) for x in new)
    if cache is None:
        return rows
    index = (jnp.arange(len(rows[0])), jnp.repeat(at[:, 0], new[0].shape[2]))
    return tuple(old.at[index].set(x[:, 0], mode="promise_in_bounds") for old, x in zip(cache, rows, strict=True))


def attend_rows(
    q: attention.Queries, k: attention.Keys, v: attention.Values, layout: Layout, scale: float, kernel: str
) -> attention.Attended:
    if kernel == "cudnn":  # it reads them as they are. The others make copies, which XLA would then keep as well
        q, k, v = keep(q), keep(k), keep(v)
    return attention.KERNELS[kernel](q, k, v, layout.segment_ids, scale)


def attend(
    q: attention.Queries, k: attention.Keys, v: attention.Values, layout: Layout, cache: LayerCache | None, kernel: str
) -> tuple[Float[Array, "batch time heads*v"], LayerCache]:
    keys, values = update_kv_cache(cache, (k, v), layout.positions)
    scale = q.shape[-1] ** -0.5
    if cache is None:
        out = attend_rows(q, k, v, layout, scale, kernel)
    else:
        out = attention.cached(q[:, 0], keys, values, layout.positions[:, 0], scale)
    return out.reshape(*q.shape[:2], -1), (keys, values)


class GroupedQueryAttention(nnx.Module):
    def __init__(self, config: ModelConfig, kernel: str, bias: bool) -> None:
        width, size = config.hidden_size, config.head_size
        self.q_proj = Linear(width, config.num_attention_heads * size, bias)
        self.k_proj = Linear(width, config.kv_heads * size, bias)
        self.v_proj = Linear(width, config.kv_heads * size, bias)
        self.o_proj = Linear(config.num_attention_heads * size, width, bias)
        self.heads, self.kv_heads, self.head_size = config.num_attention_heads, config.kv_heads, size
        self.kernel = kernel

    def __call__(
        self, x: Float[Array, "batch time embed"], layout: Layout, cache: LayerCache | None
    ) -> tuple[Float[Array, "batch time embed"], LayerCache]:
        batch, time, _ = x.shape
        projected = keep(apply_together([self.q_proj, self.k_proj, self.v_proj], x))
        all_heads = projected.reshape(batch, time, -1, self.head_size)
        q, k, v = jnp.split(all_heads, [self.heads, self.heads + self.kv_heads], axis=2)
        out, kept = attend(layout.rotate(q), layout.rotate(k), v, layout, cache, self.kernel)
        return self.o_proj(out), kept
