"""The parts of token mixers that hold a state of a fixed size: a recurrence, and a short causal convolution.

Both start from zero at each document, and leave a prompt's padding out of their cache.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, PyTree

from jaxlm.models.mixers import AttentionInputs, LayerCache
from jaxlm.models.weights import parameter


def recur(
    step: Callable[[PyTree, PyTree], tuple[PyTree, PyTree]],
    initial: PyTree,
    xs: PyTree,
    inputs: AttentionInputs,
    cache: LayerCache,
) -> tuple[PyTree, LayerCache]:
    """Runs a recurrence over time, and returns its outputs and the new cache.

    The state returns to `initial` at the start of each document, and padding does not change it.

    Args:
        step: Called for each token as `state, output = step(state, x)`. Each array has the batch as its first axis.
        initial: The state before a document's first token, as an array or a tuple or dict of arrays.
        xs: The input of every step, as an array or a tuple or dict of arrays, of shape [batch, time, ...].
        inputs: The layer's `inputs`.
        cache: The cache that an earlier call returned, or None.
    """

    def advance(state: PyTree, token: tuple[PyTree, Array | None, Array | None]) -> tuple[PyTree, PyTree]:
        x, is_start, is_padding = token
        new_state, output = step(_where(is_start, initial, state), x)
        return _where(is_padding, state, new_state), output

    tokens = _swap_batch_and_time((xs, inputs.starts, inputs.padding))
    state, outputs = jax.lax.scan(advance, initial if cache is None else cache, tokens)
    return _swap_batch_and_time(outputs), state


def _where(rows: Bool[Array, " batch"] | None, chosen: PyTree, other: PyTree) -> PyTree:
    if rows is None:
        return other
    return jax.tree.map(lambda a, b: jnp.where(jnp.expand_dims(rows, range(1, b.ndim)), a, b), chosen, other)


def _swap_batch_and_time(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: x.swapaxes(0, 1), tree)


class CausalConv(nnx.Module):
    """A depthwise convolution over each token and the `taps - 1` before it in its document.

    It is called as `output, cache = conv(x, inputs, cache)`. Its `weight` is (channels, 1, taps), as in PyTorch.
    """

    def __init__(self, channels: int, taps: int, bias: bool = False) -> None:
        self.weight = parameter(channels, 1, taps, role="table")  # as a matrix, it would get Muon
        self.bias = parameter(channels, role="bias") if bias else None
        self.taps = taps

    def __call__(
        self,
        x: Float[Array, "batch time channels"],
        inputs: AttentionInputs,
        cache: Float[Array, "batch taps-1 channels"] | None,
    ) -> tuple[Float[Array, "batch time channels"], Float[Array, "batch taps-1 channels"]]:
        batch, time, channels = x.shape
        reach = self.taps - 1
        earlier = jnp.zeros((batch, reach, channels), x.dtype) if cache is None else cache
        history = jnp.concatenate([earlier, x], axis=1)  # [batch, reach + time, channels]
        starts = inputs.starts
        documents = None if starts is None else jnp.pad(starts.cumsum(axis=1), ((0, 0), (reach, 0)))

        out = jnp.zeros(x.shape, jnp.float32)
        for tap in range(self.taps):  # the last tap meets the current token
            shifted = history[:, tap : tap + time].astype(jnp.float32)
            if documents is not None:
                is_same_document = documents[:, tap : tap + time] == documents[:, reach:]
                shifted *= is_same_document[..., None]
            out += shifted * self.weight[...][:, 0, tap]
        if self.bias is not None:
            out += self.bias[...]

        if inputs.lengths is None:
            return out.astype(x.dtype), history[:, time:]
        last_tokens = inputs.lengths[:, None] + jnp.arange(reach)
        return out.astype(x.dtype), jnp.take_along_axis(history, last_tokens[..., None], axis=1)
