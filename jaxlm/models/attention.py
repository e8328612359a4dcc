"""Grouped-query attention, over whole rows or one cached token at a time."""

from collections.abc import Callable
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int, Key

from jaxlm.config import ModelConfig
from jaxlm.kernels import attention
from jaxlm.kernels.attention import Attended, Keys, Queries, Values
from jaxlm.models.execution import Execution, keep
from jaxlm.models.layers import NORMS, Linear, apply_together
from jaxlm.models.rope import NoRotation, Rotation

LayerCache = tuple[Float[Array, "batch*heads capacity width"], ...]
"""In the shape that the matmuls take. With a reshape between them and the update, XLA copies the cache each step."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class AttentionInputs:
    """What a layer is given besides the tokens' states.

    `positions` and `segment_ids` are [rows, time], and the ids are None if a row is one text. `rotate(x)` applies RoPE.
    `dropout_keys` has a key for each row, other ones for each layer, and is None outside training. `window` and
    `scale` are the layer's own, if its family gives it any, and `attend` applies them.
    """

    positions: Int[Array, "batch time"]
    segment_ids: Int[Array, "batch time"] | None
    rotate: Rotation | NoRotation
    dropout_keys: Key[Array, " batch"] | None
    execution: Execution = field(metadata={"static": True})
    window: int | None = field(default=None, metadata={"static": True})
    scale: float | None = field(default=None, metadata={"static": True})


Attention = Callable[[Array, AttentionInputs, LayerCache | None], tuple[Array, LayerCache | None]]


def update_kv_cache(
    cache: LayerCache | None, new: tuple[Float[Array, "batch time heads width"], ...], at: Array
) -> LayerCache:
    """A cache made of whole rows, or `cache` with one more token in each row, at that row's position.

    A sliding layer's cache is a ring of its window's length.
    """
    rows = tuple(x.swapaxes(1, 2).reshape(-1, x.shape[1], x.shape[3]) for x in new)
    if cache is None:
        return rows
    index = (jnp.arange(len(rows[0])), jnp.repeat(at[:, 0] % cache[0].shape[1], new[0].shape[2]))
    return tuple(old.at[index].set(x[:, 0], mode="promise_in_bounds") for old, x in zip(cache, rows, strict=True))


def size_cache(
    cache: LayerCache | None, lengths: Int[Array, " batch"], capacity: int, window: int | None
) -> LayerCache | None:
    """From one of whole rows, which hold `lengths` tokens, to one with room for `capacity` or for the window."""
    if window is None or window >= capacity:
        return jax.tree.map(lambda x: jnp.pad(x, ((0, 0), (0, capacity - x.shape[1]), (0, 0))), cache)
    last = lengths[:, None] - 1
    kept = jnp.maximum(last - (last - jnp.arange(window)) % window, 0)  # for each slot, its latest position
    return jax.tree.map(lambda x: jnp.take_along_axis(x, kept.repeat(len(x) // len(kept), 0)[..., None], 1), cache)


def attend_rows(q: Queries, k: Keys, v: Values, inputs: AttentionInputs, scale: float) -> Attended:
    kernel = attention.KERNELS[inputs.execution.attention]
    if not kernel.copies_inputs:  # otherwise XLA would keep both these and the copies
        q, k, v = keep(q), keep(k), keep(v)
    return kernel.call(q, k, v, inputs.segment_ids, scale, inputs.window)


def attend(
    q: Queries, k: Keys, v: Values, inputs: AttentionInputs, cache: LayerCache | None
) -> tuple[Float[Array, "batch time heads*v"], LayerCache]:
    """Causal attention by the run's kernel or, given a cache, of one new token a row.

    Takes [rows, time, heads, width], with the same or fewer heads in `k` and `v`, and by default scales by
    `width ** -0.5`. Returns the heads side by side, and the new cache.
    """
    keys, values = update_kv_cache(cache, (k, v), inputs.positions)
    scale = inputs.scale or q.shape[-1] ** -0.5
    if cache is None:
        out = attend_rows(q, k, v, inputs, scale)
    else:
        out = attention.cached(q[:, 0], keys, values, inputs.positions[:, 0], scale)
    return out.reshape(*q.shape[:2], -1), (keys, values)


class GroupedQueryAttention(nnx.Module):
    """Llama's attention. `project(x)` gives its queries, keys and values, each [rows, time, heads, width]."""

    def __init__(self, config: ModelConfig) -> None:
        width, size, family = config.hidden_size, config.head_size, config.family
        bias = config.attention_bias or "qkv" in family.biases
        self.q_proj = Linear(width, config.num_attention_heads * size, bias)
        self.k_proj = Linear(width, config.kv_heads * size, bias)
        self.v_proj = Linear(width, config.kv_heads * size, bias)
        self.o_proj = Linear(config.num_attention_heads * size, width, config.attention_bias or "o" in family.biases)
        self.heads, self.kv_heads, self.head_size = config.num_attention_heads, config.kv_heads, size
        self.qk_norm = family.qk_norm
        if family.qk_norm:
            spanned = (1, 1) if family.qk_norm == "head" else (self.heads, self.kv_heads)
            self.q_norm, self.k_norm = (NORMS[family.norm](heads * size, config.rms_norm_eps) for heads in spanned)

    def __call__(
        self, x: Float[Array, "batch time embed"], inputs: AttentionInputs, cache: LayerCache | None
    ) -> tuple[Float[Array, "batch time embed"], LayerCache]:
        q, k, v = self.project(x)
        out, cache = attend(inputs.rotate(q), inputs.rotate(k), v, inputs, cache)
        return self.o_proj(out), cache

    def project(self, x: Float[Array, "batch time embed"]) -> tuple[Queries, Keys, Values]:
        projected = keep(apply_together([self.q_proj, self.k_proj, self.v_proj], x))
        all_heads = projected.reshape(*x.shape[:2], -1, self.head_size)
        q, k, v = jnp.split(all_heads, [self.heads, self.heads + self.kv_heads], axis=2)
        if self.qk_norm:
            pairs = ((self.q_norm, q), (self.k_norm, k))
            q, k = (norm(y.reshape(*x.shape[:2], -1, len(norm.weight[...]))).reshape(y.shape) for norm, y in pairs)
        return q, k, v
