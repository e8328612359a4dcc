"""The state of AdamW, and of a Muon beside it, between torch's form, by position, and jaxlm's, by name.

An optimizer's groups must share their rate, betas and epsilon, and have one weight decay or none. A group's members are
taken from `param_names`, or else from the only way to deal the model's parameters out in order that fits their shapes.
Muon has to hold the matrices inside the layers, follow AdamW's schedule, and keep torch's Nesterov momentum and
Newton-Schulz settings.

Finds which parameters are in which of a torch optimizer's groups, where they are stored by position.

The settings of `torch.optim.Muon`, which trains a model's matrices beside an AdamW for the rest.
"""

import functools
import logging
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy as np

from bridge.architecture import scalar
from bridge.configs import family_of
from bridge.errors import BridgeError, some
from bridge.families.table import Config, Entry
from bridge.files.pickles import fields_of
from bridge.tensors import HEAD, LazyTensors, Tensors, bare, by_bare_key, keyed, named, stored_as

log = logging.getLogger(__name__)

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


_FIXED = {"nesterov": True, "ns_coefficients": (3.4445, -4.775, 2.0315), "ns_steps": 5}


@dataclass(frozen=True)
class Muon:
    names: frozenset[str]
    """Of the matrices that it updates."""
    lr_ratio: float
    """Its rate over AdamW's."""
    momentum: float
    weight_decay: float
    scaling: str
    """torch's `adjust_lr_fn`."""


def is_muon(stored: object) -> bool:
    """Of an optimizer's state_dict."""
    groups = fields_of(stored).get("param_groups")
    return isinstance(groups, list) and any("ns_coefficients" in fields_of(group) for group in groups)


def read_muon(groups: Sequence[Group], adamw: Group, names: frozenset[str], weight_decay: float) -> Muon:
    for group in groups:
        for name, usual in _FIXED.items():
            if (tuple(group[name]) if isinstance(usual, tuple) else group[name]) != usual:
                raise BridgeError(f"Muon has {name}={group[name]!r:.100}, and jaxlm's always has {usual}.")
    peak = next(name for name in ("max_lr", "initial_lr", "lr") if name in adamw and name in groups[0])
    settings = {
        (scalar(group[peak]) / scalar(adamw[peak]), scalar(group["momentum"]), group["adjust_lr_fn"] or "original")
        for group in groups
    }
    if len(settings) > 1:
        raise BridgeError("Muon's groups differ in their rate, momentum or adjust_lr_fn, and jaxlm has one for all.")
    ratio, momentum, scaling = settings.pop()
    if abs(scalar(groups[0]["lr"]) - ratio * scalar(adamw["lr"])) > 1e-4 * scalar(groups[0][peak]):
        raise BridgeError("Muon's rate has followed another schedule than AdamW's, and jaxlm has one for both.")
    return Muon(names, ratio, momentum, weight_decay, scaling)


def describe_muon(muon: Muon, rates: Mapping[str, float]) -> dict[str, Any]:
    """What each of its groups holds. `rates` are AdamW's: `lr`, and what a scheduler keeps beside that."""
    own = {name: rate * muon.lr_ratio for name, rate in rates.items() if name.endswith("lr")}
    return own | _FIXED | {"momentum": muon.momentum, "eps": 1e-7, "adjust_lr_fn": muon.scaling}


_FLAGS = {"amsgrad": False, "maximize": False, "foreach": None, "capturable": False, "differentiable": False}
_FLAGS |= {"fused": None, "decoupled_weight_decay": True}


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
    muon: Muon | None = None
    """If that updates some matrices. Their momentum is in `mu`, and they are not in `nu`."""


def parameter_keys(keys: Sequence[str], config: Config) -> list[str]:
    """The keys that `parameters()` goes through: all but buffers and the second name of a tied weight."""
    found = by_bare_key(keys)
    wanted = {bare(key) for entry in _trained(config) for key in stored_as(entry, found)}
    if config["tie_word_embeddings"]:
        wanted = wanted - {"embed_tokens.weight"} | {next(x for x in found if x in (HEAD, "embed_tokens.weight"))}
    return [key for name, key in found.items() if name in wanted]


def adamw_from_torch(stored: Any, tensors: Tensors, config: Config, muon: Any = None) -> tuple[AdamW, list[Group]]:
    """`stored` and `muon` are the optimizers' state_dicts, and `tensors` the model's, in its own order."""
    _require_adamw(stored["state"], stored["param_groups"])
    optimizers = [stored, muon] if muon else [stored]
    groups = [group for one in optimizers for group in one["param_groups"]]
    states = [[one["state"].get(i) for i in group["params"]] for one in optimizers for group in one["param_groups"]]
    shapes = {key: tensors[key].shape for key in parameter_keys(list(tensors), config)}
    members = find_members(groups, states, shapes)
    state_of = dict(zip(chain(*members), chain(*states), strict=True))
    if idle := [key for key, state in state_of.items() if not state]:
        log.warning("These parameters have never been updated, so their moments start at zero: %s.", some(idle))
    counts = {int(scalar(state["step"])) for state in stored["state"].values() if state}
    if len(counts) > 1:
        log.warning("The parameters have had %d to %d updates. All go on from the latter.", min(counts), max(counts))

    def read(pick: Callable[[Any], np.ndarray], key: str) -> np.ndarray:
        return pick(state_of[key]) if state_of[key] else np.zeros_like(tensors[key])

    keys = _as_embedding(by_bare_key(list(tensors)), shapes, config)
    table = [entry for entry in _trained(config) if 0 not in entry.shape]
    group_of = {key: group for group, own in zip(groups, members, strict=True) for key in own}
    homes = {entry.name: [group_of[keys[bare(key)]] for key in stored_as(entry, keys)] for entry in table}
    by_muon = frozenset(name for name, own in homes.items() if any("ns_coefficients" in group for group in own))
    if muon:
        _require_whole_matrices([entry for entry in table if entry.name in by_muon], homes, keys)
    mu, nu = (
        named(entries, LazyTensors({key: functools.partial(read, pick, key) for key in shapes}), keys)
        for entries, pick in ((table, first_moment), ([x for x in table if x.name not in by_muon], _second_moment))
    )
    decays = {name: {scalar(group["weight_decay"]) for group in own} for name, own in homes.items()}
    first, muon_decay = groups[0], _find_weight_decay([decays[name] for name in by_muon])
    adamw = AdamW(
        updates=max(counts, default=0),
        mu=mu,
        nu=nu,
        lr=scalar(first["lr"]),
        betas=_betas(first),
        eps=scalar(first["eps"]),
        weight_decay=_find_weight_decay([decays[name] for name in nu]),
        decayed=frozenset(name for name, found in decays.items() if found != {0}),
        extras={name: scalar(x) for name, x in first.items() if str(name).endswith(("_lr", "_momentum"))},
        muon=read_muon(muon["param_groups"], first, by_muon, muon_decay) if muon else None,
    )
    return adamw, [
        {"params": keys, "named": "param_names" in group} for group, keys in zip(groups, members, strict=True)
    ]


def optimizers_to_torch(
    adamw: AdamW, keys: Sequence[str], config: Config, groups: Sequence[Group] = ()
) -> list[dict[str, Any]]:
    """The state_dicts of `torch.optim.AdamW` and of any Muon beside it, for a model whose state_dict has these keys."""
    parameters, table, muon = parameter_keys(keys, config), _trained(config), adamw.muon
    found = _as_embedding(by_bare_key(keys), parameters, config)

    def keys_of(names: Collection[str]) -> set[str]:
        return {found[bare(key)] for entry in table if entry.name in names for key in stored_as(entry, found)}

    def by_key(moments: Tensors, entries: list[Entry]) -> dict[str, np.ndarray]:
        return {found[bare(key)]: x for key, x in keyed(entries, moments, found).items()}

    by_muon, decayed = keys_of(muon.names if muon else ()), keys_of(adamw.decayed)
    mu, nu = by_key(adamw.mu, table), by_key(adamw.nu, [x for x in table if not (muon and x.name in muon.names)])
    step, rates = np.array(adamw.updates, np.float32), {"lr": adamw.lr, **adamw.extras}
    states = {key: {"step": step.copy(), "exp_avg": mu[key], "exp_avg_sq": nu[key]} for key in parameters if key in nu}
    shared = {"betas": adamw.betas, "eps": adamw.eps, "weight_decay": adamw.weight_decay, **_FLAGS, **rates}
    optimizers = [_make_state_dict(states, shared, decayed, groups)]
    if muon:
        momenta = {key: {"momentum_buffer": mu[key]} for key in parameters if key in by_muon}
        shared = describe_muon(muon, rates) | {"weight_decay": muon.weight_decay}
        optimizers.append(_make_state_dict(momenta, shared, decayed, groups))
    return optimizers


def _make_state_dict(
    states: Mapping[str, Any], shared: Group, decayed: set[str], groups: Sequence[Group]
) -> dict[str, Any]:
    """It keeps `groups` if they still fit. Otherwise the decayed parameters come first, and then any others."""
    decayed = decayed if shared["weight_decay"] else set()
    groups = [group for group in groups if states.keys() >= {*group["params"]}]
    listed = sorted(key for group in groups for key in group["params"])
    if listed != sorted(states) or any(len({key in decayed for key in group["params"]}) > 1 for group in groups):
        split = ([key for key in states if (key in decayed) == side] for side in (True, False))
        groups = [{"params": members} for members in split if members]
    position = {key: index for index, key in enumerate(key for group in groups for key in group["params"])}
    return {
        "state": {index: states[key] for key, index in position.items()},
        "param_groups": [
            shared
            | {"weight_decay": shared["weight_decay"] if decayed & {*group["params"]} else 0.0}
            | {"params": [position[key] for key in group["params"]]}
            | ({"param_names": group["params"]} if group.get("named") else {})
            for group in groups
        ],
    }


def _second_moment(state: Mapping[str, np.ndarray]) -> np.ndarray:
    return state["exp_avg_sq"]


def _find_weight_decay(decays: list[set[float]]) -> float:
    """From those of each tensor's parts."""
    rates = set().union(*decays) - {0}
    if len(rates) > 1 or any(len(found) > 1 for found in decays):
        raise BridgeError(f"The groups have the weight decays {sorted(rates)}. jaxlm has one, on or off by tensor.")
    return max(rates, default=0.0)


def _require_whole_matrices(table: list[Entry], homes: Mapping[str, list[Group]], keys: Collection[str]) -> None:
    if mixed := [x.name for x in table if not all("ns_coefficients" in group for group in homes[x.name])]:
        raise BridgeError(f"Muon updates only a part of {some(mixed)}.")
    if cut := [x.name for x in table if len(stored_as(x, keys)) != math.prod(x.shape[:-2]) or not x.keys]:
        log.warning("PyTorch cuts these into other matrices, so Muon's steps differ from here on: %s.", some(cut))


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
