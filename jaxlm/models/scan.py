"""Runs a model's layers in order: unrolled, or as a `lax.scan` over the layers that repeat.

XLA compiles every unrolled layer separately, and a scan's body only once. The weights are stacked inside the compiled
program, so their names and shapes are the same either way. A caller that has them stacked already says so with
`reuse_stacks`.
"""

import contextlib
import contextvars
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PyTree

LayerIndex = int | Int[Array, ""]
"""A layer's place in the model. Inside a scan, it is a traced number."""

CallLayer = Callable[[Any, Any, LayerIndex, Array], tuple[Array, PyTree]]
"""Called as `x, output = call(layer, spec, index, x)`."""

KnownStacks = Sequence[tuple[Array, Sequence[Array]]]
"""Stacked arrays, each with the slices that it was split into."""

_known_stacks: contextvars.ContextVar[KnownStacks] = contextvars.ContextVar("known_stacks", default=())


class Repeats(NamedTuple):
    """A block of `period` layers that comes `count` times in a row. In Gemma 3, five local and one global."""

    start: int
    period: int
    count: int  # type: ignore[assignment]

    @property
    def stop(self) -> int:
        return self.start + self.period * self.count


def run_layers(
    call: CallLayer, layers: Sequence[PyTree], specs: Sequence[Hashable], x: Array, scan: bool
) -> tuple[Array, list[PyTree]]:
    """Passes `x` through all layers. Returns the result, and each layer's further output."""
    layers = list(layers)
    repeats = find_repeats(layers, specs) if scan else None
    outputs: list[PyTree] = []
    while len(outputs) < len(layers):
        index = len(outputs)
        if repeats and index == repeats.start:
            x, scanned_outputs = _scan(call, layers, specs, x, repeats)
            outputs += scanned_outputs
        else:
            x, output = call(layers[index], specs[index], index, x)
            outputs.append(output)
    return x, outputs


@contextlib.contextmanager
def reuse_stacks(known: KnownStacks) -> Iterator[None]:
    """In the block, a scan over exactly these slices reads their stack, instead of stacking them again."""
    token = _known_stacks.set(known)
    try:
        yield
    finally:
        _known_stacks.reset(token)


def find_repeats(layers: Sequence[PyTree], specs: Sequence[Hashable]) -> Repeats | None:
    """Returns the scan that leaves the fewest layers to compile, or None if no layers repeat."""
    seen: list[object] = []
    kinds = []
    for layer, spec in zip(layers, specs, strict=True):
        arrays, structure = jax.tree.flatten(layer)
        description = (spec, structure, [(array.shape, array.dtype) for array in arrays])
        seen.append(description)
        kinds.append(seen.index(description))

    candidates = []
    for start in range(len(kinds)):
        for period in range(1, (len(kinds) - start) // 2 + 1):
            block = kinds[start : start + period]
            count = 1
            while kinds[start + count * period : start + (count + 1) * period] == block:
                count += 1
            if count > 1:
                candidates.append(Repeats(start, period, count))
    return max(candidates, key=lambda repeats: repeats.period * (repeats.count - 1), default=None)


def _scan(
    call: CallLayer, layers: list[PyTree], specs: Sequence[Hashable], x: Array, repeats: Repeats
) -> tuple[Array, list[PyTree]]:
    starts = range(repeats.start, repeats.stop, repeats.period)
    blocks = [layers[start : start + repeats.period] for start in starts]
    stacked_blocks = jax.tree.map(_find_or_stack, *blocks)

    def run_block(x: Array, block_and_start: tuple[list[PyTree], Array]) -> tuple[Array, list[PyTree]]:
        block, start = block_and_start
        outputs = []
        for offset, layer in enumerate(block):
            x, output = call(layer, specs[repeats.start + offset], start + offset, x)
            outputs.append(output)
        return x, outputs

    x, stacked_outputs = jax.lax.scan(run_block, x, (stacked_blocks, jnp.array(starts)))
    arrays, structure = jax.tree.flatten(stacked_outputs)
    unstacked = [_unstack(array) for array in arrays]
    outputs = []
    for number in range(repeats.count):
        outputs += jax.tree.unflatten(structure, [parts[number] for parts in unstacked])
    return x, outputs


def _find_or_stack(*arrays: Array) -> Array:
    for stack, slices in _known_stacks.get():
        if list(map(id, slices)) == list(map(id, arrays)):
            return stack
    return _stack(*arrays)


@jax.custom_vjp
def _stack(*arrays: Array) -> Array:
    return jnp.stack(arrays)


def _unstack(stack: Array) -> tuple[Array, ...]:
    return tuple(jax.lax.dynamic_index_in_dim(stack, index, keepdims=False) for index in _count_at_run_time(len(stack)))


def _count_at_run_time(count: int) -> list[Array]:
    """Returns 0, 1, 2 and so on as the results of a loop, whose values XLA does not know.

    XLA compiles a kernel for each slice at a constant index, and only one for all slices at unknown indices.
    """
    return jax.lax.fori_loop(0, count, lambda number, numbers: [*numbers[1:], number], [jnp.int32(0)] * count)


_stack.defvjp(lambda *arrays: (jnp.stack(arrays), None), lambda _, gradient: _unstack(gradient))
