"""The state of AdamW, and of a Muon beside it, between torch's form, by position, and jaxlm's, by name.

An optimizer's groups must share their rate, betas and epsilon, and have one weight decay or none. A group's members are
taken from `param_names`, or else from the only way to deal the model's parameters out in order that fits their shapes.
Muon has to hold the matrices inside the layers, follow AdamW's schedule, and keep torch's Nesterov momentum and
Newton-Schulz settings.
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
from bridge.groups import Group, find_members, first_moment
from bridge.muon import Muon, describe_muon, read_muon
from bridge.tensors import HEAD, LazyTensors, Tensors, bare, by_bare_key, keyed, named, stored_as

log = logging.getLogger(__name__)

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
