"""AdamW's state between torch's form, by position in groups, and jaxlm's, by parameter name."""

import functools
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bridge.architecture import scalar
from bridge.configs import family_of
from bridge.errors import BridgeError, some
from bridge.families.table import Config, Entry
from bridge.tensors import HEAD, LazyTensors, Tensors, bare, by_bare_key, keyed, named, stored_as

log = logging.getLogger(__name__)

Group = dict[str, Any]
"""A torch parameter group, whose `params` are keys of the state_dict and not positions."""

_FLAGS = {"amsgrad": False, "maximize": False, "foreach": None, "capturable": False, "differentiable": False}
_FLAGS |= {"fused": None, "decoupled_weight_decay": True}
_MOST_GUESSES = 10_000


@dataclass(frozen=True)
class AdamW:
    updates: int
    mu: Tensors
    nu: Tensors
    """The two moments, by jaxlm's names."""
    lr: float
    """Of the next update."""
    betas: tuple[float, float]
    eps: float
    weight_decay: float
    decayed: frozenset[str]
    """The names that get the weight decay."""
    extras: dict[str, Any] = field(default_factory=dict)
    """What a scheduler has put into the groups, such as `initial_lr`."""


def parameter_keys(keys: Sequence[str], config: Config) -> list[str]:
    """The keys that `parameters()` goes through: all but buffers and the second name of a tied weight."""
    found = by_bare_key(keys)
    wanted = {bare(key) for entry in _trained(config) for key in stored_as(entry, found)}
    if config["tie_word_embeddings"]:
        wanted = wanted - {"embed_tokens.weight"} | {next(x for x in found if x in (HEAD, "embed_tokens.weight"))}
    return [key for name, key in found.items() if name in wanted]


def adamw_from_torch(stored: Any, tensors: Tensors, config: Config) -> tuple[AdamW, list[Group]]:
    """`stored` is an optimizer's state_dict, and `tensors` the model's, in its own order."""
    states, groups = stored["state"], stored["param_groups"]
    _require_adamw(states, groups)
    shapes = {key: tensors[key].shape for key in parameter_keys(list(tensors), config)}
    members = _members(states, groups, shapes)
    state_of = {
        key: states.get(index)
        for group, keys in zip(groups, members, strict=True)
        for index, key in zip(group["params"], keys, strict=True)
    }
    if idle := [key for key, state in state_of.items() if not state]:
        log.warning("These parameters have never been updated, so their moments start at zero: %s.", some(idle))
    counts = {int(scalar(state["step"])) for state in state_of.values() if state}
    if len(counts) > 1:
        log.warning("The parameters have had %d to %d updates. All go on from the latter.", min(counts), max(counts))

    def moment(key: str, which: str) -> np.ndarray:
        state = state_of[key]
        return state[which] if state else np.zeros_like(tensors[key])

    keys = _as_embedding(by_bare_key(list(tensors)), shapes, config)
    table = [entry for entry in _trained(config) if 0 not in entry.shape]
    mu, nu = (
        named(table, LazyTensors({key: functools.partial(moment, key, which) for key in shapes}), keys)
        for which in ("exp_avg", "exp_avg_sq")
    )
    decay = {key: scalar(group["weight_decay"]) for group, own in zip(groups, members, strict=True) for key in own}
    decays = {entry.name: {decay[keys[bare(key)]] for key in stored_as(entry, keys)} for entry in table}
    rates = set(decay.values()) - {0}
    if len(rates) > 1 or any(len(found) > 1 for found in decays.values()):
        raise BridgeError(f"The groups have the weight decays {sorted(rates)}. jaxlm has one, on or off by tensor.")
    first = groups[0]
    adamw = AdamW(
        updates=max(counts, default=0),
        mu=mu,
        nu=nu,
        lr=scalar(first["lr"]),
        betas=_betas(first),
        eps=scalar(first["eps"]),
        weight_decay=max(rates, default=0.0),
        decayed=frozenset(name for name, found in decays.items() if found != {0}),
        extras={name: scalar(x) for name, x in first.items() if str(name).endswith(("_lr", "_momentum"))},
    )
    return adamw, [
        {"params": keys, "named": "param_names" in group} for group, keys in zip(groups, members, strict=True)
    ]


def adamw_to_torch(adamw: AdamW, keys: Sequence[str], config: Config, groups: Sequence[Group] = ()) -> dict[str, Any]:
    """A state_dict for `torch.optim.AdamW`, for a model whose state_dict has these keys.

    It keeps `groups` if they still fit. Otherwise the decayed parameters come first, and then any others.
    """
    parameters, table = parameter_keys(keys, config), _trained(config)
    found = _as_embedding(by_bare_key(keys), parameters, config)
    mu, nu = (
        {found[bare(key)]: x for key, x in keyed(table, moment, found).items()} for moment in (adamw.mu, adamw.nu)
    )
    decayed = {found[bare(key)] for entry in table if entry.name in adamw.decayed for key in stored_as(entry, found)}
    decayed = decayed if adamw.weight_decay else set()
    listed = sorted(key for group in groups for key in group["params"])
    if listed != sorted(parameters) or any(len({key in decayed for key in group["params"]}) > 1 for group in groups):
        split = ([key for key in parameters if (key in decayed) == side] for side in (True, False))
        groups = [{"params": members} for members in split if members]

    position = {key: index for index, key in enumerate(key for group in groups for key in group["params"])}
    shared = {"lr": adamw.lr, "betas": adamw.betas, "eps": adamw.eps, **_FLAGS, **adamw.extras}
    return {
        "state": {
            index: {"step": np.array(adamw.updates, np.float32), "exp_avg": mu[key], "exp_avg_sq": nu[key]}
            for key, index in position.items()
        },
        "param_groups": [
            shared
            | {"weight_decay": adamw.weight_decay if decayed & {*group["params"]} else 0.0}
            | {"params": [position[key] for key in group["params"]]}
            | ({"param_names": group["params"]} if group.get("named") else {})
            for group in groups
        ],
    }


def _trained(config: Config) -> list[Entry]:
    return [entry for entry in family_of(config).table(config) if entry.trained]


def _as_embedding(keys: dict[str, str], parameters: Any, config: Config) -> dict[str, str]:
    """A tied weight's state goes by whichever of its two keys comes first."""
    head_first = config["tie_word_embeddings"] and keys.get(HEAD) in parameters
    return keys | {"embed_tokens.weight": keys[HEAD]} if head_first else keys


def _betas(group: Group) -> tuple[float, float]:
    first, second = map(scalar, group["betas"])
    return first, second


def _require_adamw(states: Mapping[Any, Any], groups: Sequence[Group]) -> None:
    if not all("betas" in group for group in groups) or not all("exp_avg_sq" in x for x in states.values() if x):
        raise BridgeError("The optimizer is not AdamW, whose state is exp_avg and exp_avg_sq.")
    moments = (state[name] for state in states.values() if state for name in ("exp_avg", "exp_avg_sq"))
    if not all(isinstance(moment, np.ndarray) and "float" in moment.dtype.name for moment in moments):
        raise BridgeError("The optimizer's moments are not plain tensors of floats.")
    for group in groups:
        if flags := [flag for flag in ("amsgrad", "maximize") if group.get(flag)]:
            raise BridgeError(f"The optimizer uses {flags[0]}, which jaxlm's AdamW does not.")
        if group["weight_decay"] and group.get("decoupled_weight_decay") is False:
            raise BridgeError("The optimizer is Adam with weight decay in the gradient, and not AdamW.")
    for name, values in {
        "learning rates": {scalar(group["lr"]) for group in groups},
        "betas": set(map(_betas, groups)),
        "epsilons": {scalar(group["eps"]) for group in groups},
    }.items():
        if len(values) > 1:
            raise BridgeError(
                f"The parameter groups have different {name}, {sorted(values)}, and jaxlm has one for all."
            )


def _members(states: Mapping[Any, Any], groups: Sequence[Group], shapes: Mapping[str, tuple]) -> list[list[str]]:
    """Each group's keys: by name if the file has names, and else by the only way to deal them out in order."""
    count = sum(len(group["params"]) for group in groups)
    if count != len(shapes):
        raise BridgeError(f"The optimizer has {count} parameters, but the model has {len(shapes)}. Were some frozen?")
    if all("param_names" in group for group in groups):
        names = [name for group in groups for name in group["param_names"]]
        keys, bare_names = by_bare_key(shapes), {name: plain for plain, name in by_bare_key(names).items()}
        if {*bare_names.values()} == keys.keys():
            return [[keys[bare_names[name]] for name in group["param_names"]] for group in groups]

    wanted = [[states[i]["exp_avg"].shape if states.get(i) else None for i in group["params"]] for group in groups]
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
