"""Finds which parameters are in which of a torch optimizer's groups, where they are stored by position."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from bridge.errors import BridgeError
from bridge.tensors import by_bare_key

Group = dict[str, Any]
"""A torch parameter group, whose `params` are keys of the state_dict and not positions."""

_MOST_GUESSES = 10_000


def find_members(
    groups: Sequence[Group], states: Sequence[Sequence[Any]], shapes: Mapping[str, tuple]
) -> list[list[str]]:
    """Each group's keys: by name if the file has names, and else by the only way to deal them out in order.

    `states` has the state of each member of each group, or None.
    """
    count = sum(len(group["params"]) for group in groups)
    if count != len(shapes):
        raise BridgeError(f"The optimizer has {count} parameters, but the model has {len(shapes)}. Were some frozen?")
    if all("param_names" in group for group in groups):
        names = [name for group in groups for name in group["param_names"]]
        keys, bare_names = by_bare_key(shapes), {name: plain for plain, name in by_bare_key(names).items()}
        if {*bare_names.values()} == keys.keys():
            return [[keys[bare_names[name]] for name in group["param_names"]] for group in groups]

    wanted = [[first_moment(state).shape if state else None for state in own] for own in states]
    # By how many each group has been dealt: the groups that the keys went to, or None if there are several ways.
    ways: dict[tuple[int, ...], tuple[int, ...] | None] = {(0,) * len(groups): ()}
    for shape in shapes.values():
        before, ways = ways, {}
        for dealt, way in before.items():
            for index, own in enumerate(wanted):
                if dealt[index] < len(own) and own[dealt[index]] in (shape, None):
                    after = (*dealt[:index], dealt[index] + 1, *dealt[index + 1 :])
                    ways[after] = None if way is None or after in ways else (*way, index)
        if len(ways) > _MOST_GUESSES:
            ways = {(): None}
            break
    if (way := next(iter(ways.values()), None)) is None:
        cause = "several ways fit their shapes" if ways else "their shapes do not follow the model's order"
        raise BridgeError(
            f"It is not certain which parameters are in which of the optimizer's {len(groups)} group(s): {cause}. "
            "Build the optimizer from named_parameters(), so that torch stores the names."
        )
    return [[key for key, group in zip(shapes, way, strict=True) if group == index] for index in range(len(groups))]


def first_moment(state: Mapping[str, np.ndarray]) -> np.ndarray:
    """AdamW's or Muon's."""
    return state["exp_avg" if "exp_avg" in state else "momentum_buffer"]
