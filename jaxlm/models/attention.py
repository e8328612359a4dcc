"""The grouped-query attention layer, its KV cache and its cost."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int, Num

from jaxlm.config import ModelConfig
from jaxlm.kernels import attention
from jaxlm.kernels.masks import Attended, Keys, Queries, Values
from jaxlm.kernels.matmul import from_bits, to_bits
from jaxlm.models.execution import Execution, Workload, attention_shape
from jaxlm.models.layers import NORMS, Linear, fused_linear
from jaxlm.models.mixers import AttentionInputs, LayerCache, MixerCost
from jaxlm.models.remat import save_for_backward


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class KVCache:
    """The cache of one attention layer, which has an entry for each token."""

    stored: tuple[Num[Array, "batch*heads capacity width"], ...]
    """Usually the keys and the values.

    They have the shape that the attention matmuls take. With a reshape between the update and the matmuls, XLA would
    copy the whole cache at every step. On a CPU, they are stored as `to_bits` gives them.
    """
    window: int | None = field(metadata={"static": True})
    """With a sliding window, the cache is a ring buffer, in which position p is at p % window."""

    @property
    def arrays(self) -> tuple[Float[Array, "batch*heads capacity width"], ...]:
        return tuple(map(from_bits, self.stored))

    def resized(self, batch: int, rows: Int[Array, " rows"], capacity: int) -> "KVCache":
        """Takes these `rows` of the `batch` that it has, and pads or cuts each to hold a text of `capacity` tokens."""
        capacity = min(self.window or capacity, capacity)

        def resize(x: Num[Array, "batch*heads old_capacity width"]) -> Num[Array, "rows*heads capacity width"]:
            x = x.reshape(batch, -1, *x.shape[1:])[rows, :, :capacity]
            return jnp.pad(x, ((0, 0), (0, 0), (0, capacity - x.shape[2]), (0, 0))).reshape(-1, capacity, x.shape[3])

        return jax.tree.map(resize, self)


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
        self, x: Float[Array, "batch time embed"], inputs: AttentionInputs, cache: LayerCache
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
    q: Queries, k: Keys, v: Values, inputs: AttentionInputs, cache: KVCache | None
) -> tuple[Float[Array, "batch time heads*v"], KVCache]:
    """Computes causal attention, and returns the concatenated heads and the new KV cache.

    `q`, `k` and `v` are [batch, time, heads, width], and `k` and `v` may have fewer heads than `q`. The scores are
    scaled by `inputs.scale`, or by default by `width ** -0.5`. Without a cache, the run's attention kernel processes
    whole rows. With a cache, each row is one new token.
    """
    batch, time, _, width = q.shape
    new_cache = update_kv_cache(cache, (k, v), inputs)
    scale = inputs.scale or width**-0.5
    if cache is None:
        out = attend_without_cache(q, k, v, inputs, scale)
    else:
        keys, values = new_cache.arrays
        out = attention.cached(q[:, 0], keys, values, inputs.positions[:, 0], scale)
    return out.reshape(batch, time, -1), new_cache


def attend_without_cache(q: Queries, k: Keys, v: Values, inputs: AttentionInputs, scale: float) -> Attended:
    kernel = attention.KERNELS[inputs.execution.attention]
    if not kernel.copies_inputs:  # if it did, XLA would save both these arrays and the kernel's copies
        q, k, v = (save_for_backward(x) for x in (q, k, v))
    return kernel.call(q, k, v, inputs.segment_ids, scale, inputs.window, inputs.branch_ids)


def update_kv_cache(
    cache: KVCache | None, new: tuple[Float[Array, "batch time heads width"], ...], inputs: AttentionInputs
) -> KVCache:
    """Writes each row's one new token into the cache. If there is no cache yet, builds one from whole rows.

    A prompt's padding may stay in the cache. It lies beyond the row's position, so it is masked and then overwritten.
    """
    _, time, heads, _ = new[0].shape
    entries = tuple(x.swapaxes(1, 2).reshape(-1, time, x.shape[3]) for x in new)  # [batch*heads, time, width]
    if inputs.execution.on_cpu:
        entries = tuple(map(to_bits, entries))
    if cache is None:
        if inputs.lengths is not None and inputs.window and inputs.window < time:
            entries = tuple(_to_ring_buffer(x, inputs.lengths.repeat(heads), inputs.window) for x in entries)
        return KVCache(entries, inputs.window)
    cache_rows, capacity, _ = cache.stored[0].shape
    slots = jnp.repeat(inputs.positions[:, 0] % capacity, heads)

    def write(old: Array, entry: Array) -> Array:
        return old.at[jnp.arange(cache_rows), slots].set(entry[:, 0], mode="promise_in_bounds")

    return KVCache(tuple(map(write, cache.stored, entries)), cache.window)


def _to_ring_buffer(
    x: Num[Array, "rows time width"], lengths: Int[Array, " rows"], window: int
) -> Num[Array, "rows window width"]:
    """Keeps the last `window` tokens before each row's padding."""
    last = lengths[:, None] - 1
    positions = jnp.maximum(last - (last - jnp.arange(window)) % window, 0)  # [rows, window]
    return jnp.take_along_axis(x, positions[..., None], axis=1)


def attention_cost(config: ModelConfig, index: int, execution: Execution, workload: Workload) -> MixerCost:
    """Returns the cost of attention in one layer. As in the PaLM paper, the FLOPs count the masked half too."""
    itemsize = jnp.dtype(execution.dtype).itemsize
    heads = config.num_attention_heads
    kernel = attention.KERNELS[execution.attention]
    shape = attention_shape(config, workload, execution.dtype)
    spec = config.layer(index)
    keys = min(spec.window or workload.time, workload.time)

    kept = 2 * (heads + config.kv_heads) * max(config.head_size, config.value_size)
    if config.family.qk_norm:  # the norms keep the whole projection
        kept += (heads + 2 * config.kv_heads) * config.head_size
    if spec.mixer == "gated":
        kept += heads * config.head_size
    return MixerCost(
        flops=6 * heads * (config.head_size + config.value_size) * keys,
        kept_bytes=kept * itemsize + kernel.kept_bytes(shape),
        scratch_bytes=kernel.scratch_bytes(shape),
        cache_bytes=keys * config.kv_heads * (config.head_size + config.value_size) * itemsize,
    )
