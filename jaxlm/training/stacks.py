"""Keeps the weights of scanned layers stacked from one step to the next, and their moments too.

The step then has one array for each weight of a layer, however deep the model is, so its compile time hardly depends on
the depth. The state is unstacked for a checkpoint, and so is a callback's copy of the model.
"""

import contextlib
import dataclasses
import operator
from collections.abc import Callable, Hashable, Iterator
from typing import TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, PyTree

from jaxlm.models.base import LanguageModel
from jaxlm.models.decoder import Decoder
from jaxlm.models.families.bert import Bert
from jaxlm.models.scan import find_repeats, reuse_stacks
from jaxlm.models.weights import Weights, weights_of

Tree = TypeVar("Tree")


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Stacks:
    """Says which weights are stacked. A stack has the name of its first weight, and so that weight's role."""

    groups: tuple[tuple[str, ...], ...] = ()
    """The names in each stack, such as `layers.0.mlp.up_proj.weight`, `layers.1.mlp.up_proj.weight` and so on."""

    def stack(self, tree: Tree) -> Tree:
        """Stacks each dict of weights in the tree. The old arrays are deleted as it goes, to need no more memory."""
        return self._join_groups(tree, _stack_and_delete)

    def stack_shapes(self, tree: Tree) -> Tree:
        return self._join_groups(tree, lambda likes: likes[0].update(shape=(len(likes), *likes[0].shape)))

    def unstack(self, tree: Tree) -> Tree:
        """Undoes `stack`, and likewise deletes the stacks."""
        return self._split_groups(tree, _unstack_and_delete)

    @contextlib.contextmanager
    def by_name(self, arrays: Weights) -> Iterator[Weights]:
        """Gives a traced function every weight under its own name.

        A scan in the block gets the stacks themselves. So only code that reads a single weight pays for a slice.
        """
        weights = self._split_groups(arrays, jnp.unstack)
        stacked_groups = [names for names in self.groups if names[0] in arrays]
        with reuse_stacks([(arrays[names[0]], [weights[name] for name in names]) for names in stacked_groups]):
            yield weights

    def _join_groups(self, tree: Tree, join: Callable[[list], PyTree]) -> Tree:
        def join_group(weights: Weights, names: tuple[str, ...]) -> None:
            weights[names[0]] = join([weights.pop(name) for name in names])

        return self._change_groups(tree, join_group)

    def _split_groups(self, tree: Tree, split: Callable[[Array], tuple[Array, ...]]) -> Tree:
        def split_group(weights: Weights, names: tuple[str, ...]) -> None:
            weights.update(zip(names, split(weights[names[0]]), strict=True))

        return self._change_groups(tree, split_group)

    def _change_groups(self, tree: Tree, change: Callable[[Weights, tuple[str, ...]], None]) -> Tree:
        if not self.groups:
            return tree

        def change_dict(node: PyTree) -> PyTree:
            if not isinstance(node, dict):
                return node
            weights = dict(node)
            for names in self.groups:
                if names[0] in weights:
                    change(weights, names)
            return weights

        return jax.tree.map(change_dict, tree, is_leaf=lambda node: isinstance(node, dict))


def plan_stacks(model: LanguageModel, treatments: dict[str, Hashable]) -> Stacks:
    """Groups the weights that the scans of the model, its ensemble and its frozen models would stack.

    `treatments` says what training does to each weight that may be stacked, such as freezing or decaying it. Weights
    are stacked only if it does the same to all of them.
    """
    groups = []
    for path, member in nnx.iter_modules(model):
        if not isinstance(member, Decoder | Bert):
            continue
        repeats = find_repeats(member.layers, member.config.layers)
        if repeats is None:
            continue
        prefix = ".".join(map(str, (*path, "layers")))
        for first in range(repeats.start, repeats.start + repeats.period):
            indices = range(first, repeats.stop, repeats.period)
            for weight in weights_of(member.layers[first]):
                groups.append(tuple(f"{prefix}.{index}.{weight}" for index in indices))

    def is_uniform(names: tuple[str, ...]) -> bool:
        return treatments.keys() >= set(names) and len({treatments[name] for name in names}) == 1

    return Stacks(tuple(filter(is_uniform, groups)))


def _stack_and_delete(arrays: list[Array]) -> Array:
    stack = _stack(arrays).block_until_ready()
    for array in arrays:
        array.delete()
    return stack


def _unstack_and_delete(stack: Array) -> tuple[Array, ...]:
    arrays = jax.block_until_ready(tuple(_take(stack, index) for index in range(len(stack))))
    stack.delete()
    return arrays


_stack = jax.jit(jnp.stack)
_take = jax.jit(operator.getitem)  # the index is traced, so one small program serves all layers
