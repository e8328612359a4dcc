"""The grouped-query attention layer, and its KV cache."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int, Key

from jaxlm.config import ModelConfig
from jaxlm.kernels import attention
from jaxlm.kernels.masks import Attended, Keys, Queries, Values
from jaxlm.models.execution import Execution, save_for_backward
from jaxlm.models.layers import NORMS, Linear, fused_linear
from jaxlm.models.rope import NoRotation, Rotation

LayerCache = tuple[Float[Array, "batch*heads capacity width"], ...]
"""One layer's KV cache, which usually is (keys, values).

It has the shape that the attention matmuls take. With a reshape between the update and the matmuls, XLA would copy the
whole cache at every step.
"""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class AttentionInputs:
    """Everything that an attention layer is given besides the hidden states and its cache.

    Args:
        positions: The position of each token, as [batch, time].
        segment_ids: The document that each token belongs to, as [batch, time]. It is None if each row is one text.
        rotate: `rotate(x)` applies RoPE to queries or keys.
        dropout_keys: A random key for each row, which differs from layer to layer. It is None outside training.
        execution: The run's dtype and kernels.
        window: This layer's sliding window, if it has one. `attend` applies it.
        scale: This layer's factor on the attention scores, if its family sets one. `attend` applies it.
        branch_ids: It lets several answers share one prompt in a built-in model. In your own model, it is None.
    """

    positions: Int[Array, "batch time"]
    segment_ids: Int[Array, "batch time"] | None
    rotate: Rotation | NoRotation
    dropout_keys: Key[Array, " batch"] | None
    execution: Execution = field(metadata={"static": True})
    window: int | None = field(default=None, metadata={"static": True})
    scale: float | None = field(default=None, metadata={"static": True})
    branch_ids: Int[Array, "batch time"] | None = None


Attention = Callable[[Array, AttentionInputs, LayerCache | None], tuple[Array, LayerCache | None]]


class GroupedQueryAttention(nnx.Module):
    """Llama's attention layer.

    A subclass can call `project(x)` for the queries, keys and values, each as [batch, time, heads, width].
    """

    def __init__(self, config: ModelConfig) -> None:
        family = config.family
        self.heads = config.num_attention_heads
        self.kv_heads = config.kv_heads
        self.head_size = config.head_size

        q_width = self.heads * self.head_size
        kv_width = self.kv_heads * self.head_size
        qkv_bias = config.attention_bias or "qkv" in family.biases
        o_bias = config.attention_bias or "o" in family.biases
        self.q_proj = Linear(config.hidden_size, q_width, qkv_bias)
        self.k_proj = Linear(config.hidden_size, kv_width, qkv_bias)
        self.v_proj = Linear(config.hidden_size, kv_width, qkv_bias)
        self.o_proj = Linear(q_width, config.hidden_size, o_bias)

        self.qk_norm = family.qk_norm
        norm = NORMS[family.norm]
        if family.qk_norm == "head":
            self.q_norm = norm(self.head_size, config.rms_norm_eps)
            self.k_norm = norm(self.head_size, config.rms_norm_eps)
        elif family.qk_norm == "width":
            self.q_norm = norm(q_width, config.rms_norm_eps)
            self.k_norm = norm(kv_width, config.rms_norm_eps)

    def __call__(
        self, x: Float[Array, "batch time embed"], inputs: AttentionInputs, cache: LayerCache | None
    ) -> tuple[Float[Array, "batch time embed"], LayerCache]:
        q, k, v = self.project(x)
        out, cache = attend(inputs.rotate(q), inputs.rotate(k), v, inputs, cache)
        return self.o_proj(out), cache

    def project(self, x: Float[Array, "batch time embed"]) -> tuple[Queries, Keys, Values]:
        batch, time, _ = x.shape
        qkv = save_for_backward(fused_linear([self.q_proj, self.k_proj, self.v_proj], x))
        qkv = qkv.reshape(batch, time, -1, self.head_size)  # [batch, time, heads + 2 * kv_heads, head_size]
        q, k, v = jnp.split(qkv, [self.heads, self.heads + self.kv_heads], axis=2)
        if self.qk_norm:  # a norm spans one head or all heads, as the length of its weight says
            q = self.q_norm(q.reshape(batch, time, -1, len(self.q_norm.weight[...]))).reshape(q.shape)
            k = self.k_norm(k.reshape(batch, time, -1, len(self.k_norm.weight[...]))).reshape(k.shape)
        return q, k, v


def attend(
    q: Queries, k: Keys, v: Values, inputs: AttentionInputs, cache: LayerCache | None
) -> tuple[Float[Array, "batch time heads*v"], LayerCache]:
    """Computes causal attention, and returns the concatenated heads and the new KV cache.

    `q`, `k` and `v` are [batch, time, heads, width], and `k` and `v` may have fewer heads than `q`. The scores are
    scaled by `inputs.scale`, or by default by `width ** -0.5`. Without a cache, the run's attention kernel processes
    whole rows. With a cache, each row is one new token.
    """
    batch, time, _, width = q.shape
    keys, values = update_kv_cache(cache, (k, v), inputs)
    scale = inputs.scale or width**-0.5
    if cache is None:
        out = attend_without_cache(q, k, v, inputs, scale)
    else:
        out = attention.cached(q[:, 0], keys, values, inputs.positions[:, 0], scale)
    return out.reshape(batch, time, -1), (keys, values)


def attend_without_cache(q: Queries, k: Keys, v: Values, inputs: AttentionInputs, scale: float) -> Attended:
    kernel = attention.KERNELS[inputs.execution.attention]
    if not kernel.copies_inputs:  # if it did, XLA would save both these arrays and the kernel's copies
        q, k, v = (save_for_backward(x) for x in (q, k, v))
    return kernel.call(q, k, v, inputs.segment_ids, scale, inputs.window, inputs.branch_ids)


def update_kv_cache(
    cache: LayerCache | None, new: tuple[Float[Array, "batch time heads width"], ...], inputs: AttentionInputs
) -> LayerCache:
    """Writes each row's one new token into the cache. If there is no cache yet, builds one from whole rows.

    The cache of a sliding-window layer is a ring buffer, which is as long as the window.
    """
    _, time, heads, _ = new[0].shape
    entries = tuple(x.swapaxes(1, 2).reshape(-1, time, x.shape[3]) for x in new)  # [batch*heads, time, width]
    if cache is None:
        return entries
    cache_rows, capacity, _ = cache[0].shape
    slots = jnp.repeat(inputs.positions[:, 0] % capacity, heads)

    def write(old: Array, entry: Array) -> Array:
        if inputs.execution.on_cpu and old.dtype == jnp.bfloat16:  # a scatter would convert it all to fp32 and back
            return jnp.where((jnp.arange(capacity) == slots[:, None])[..., None], entry, old)
        return old.at[jnp.arange(cache_rows), slots].set(entry[:, 0], mode="promise_in_bounds")

    return tuple(map(write, cache, entries))


@functools.partial(jax.jit, static_argnames="window")
def to_ring_buffer(cache: LayerCache | None, lengths: Int[Array, " batch"], window: int) -> LayerCache | None:
    """Keeps the last `window` tokens of a prefill whose rows hold `lengths` tokens. Position p goes to p % window."""
    last = lengths[:, None] - 1
    positions = jnp.maximum(last - (last - jnp.arange(window)) % window, 0)  # [batch, window]

    def fill_ring(x: Float[Array, "batch*heads time width"]) -> Float[Array, "batch*heads window width"]:
        heads = len(x) // len(lengths)
        return jnp.take_along_axis(x, positions.repeat(heads, axis=0)[..., None], axis=1)

    return jax.tree.map(fill_ring, cache)


@functools.partial(jax.jit, static_argnames=("batch", "capacity"))
def resize_cache(cache: LayerCache | None, batch: int, rows: Int[Array, " rows"], capacity: int) -> LayerCache | None:
    """Takes these `rows` of a cache that has `batch`, and pads or cuts each to `capacity` tokens."""

    def resize(x: Float[Array, "batch*heads old_capacity width"]) -> Float[Array, "rows*heads capacity width"]:
        x = x.reshape(batch, -1, *x.shape[1:])[rows, :, :capacity]
        return jnp.pad(x, ((0, 0), (0, 0), (0, capacity - x.shape[2]), (0, 0))).reshape(-1, capacity, x.shape[3])

    return jax.tree.map(resize, cache)
