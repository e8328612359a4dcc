"""Converts the state of AdamW, and of a Muon used alongside it, between torch and jaxlm.

torch identifies a parameter by its position in the optimizer, and jaxlm by its name. The names come from `param_names`
if the file has them. Otherwise the parameters of each group must follow the model's order, and their shapes must allow
only one assignment of parameters to groups.

- All of AdamW's parameter groups must have the same learning rate, betas and epsilon. Each group has either the one
  shared weight decay or none.
- `torch.optim.Muon` must update the matrices inside the layers, follow AdamW's schedule, and keep torch's defaults for
  Nesterov momentum and the Newton-Schulz iteration.
"""

import functools
import logging
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bridge.configs import family_of
from bridge.errors import BridgeError, list_briefly
from bridge.families.table import Config, TensorSpec
from bridge.files.pickles import fields_of, scalar
from bridge.tensors import (
    EMBEDDING,
    HEAD,
    LazyTensors,
    Tensors,
    by_canonical_key,
    canonical_key,
    is_empty,
    to_keys,
    to_names,
    torch_keys,
)

log = logging.getLogger(__name__)

Group = dict[str, Any]
"""A torch parameter group. In a `Layout`, its `params` are keys of the state_dict and not positions."""

_ADAMW_FLAGS = {
    "amsgrad": False,
    "maximize": False,
    "foreach": None,
    "capturable": False,
    "differentiable": False,
    "fused": None,
    "decoupled_weight_decay": True,
}
_FIXED_MUON_SETTINGS = {"nesterov": True, "ns_coefficients": (3.4445, -4.775, 2.0315), "ns_steps": 5}
_MAX_PARTIAL_ASSIGNMENTS = 10_000


@dataclass(frozen=True)
class Muon:
    """The settings of a Muon optimizer that updates a model's matrices while AdamW updates the rest."""

    names: frozenset[str]
    """The names of the matrices that Muon updates."""
    lr_ratio: float
    """Muon's learning rate divided by AdamW's."""
    momentum: float
    weight_decay: float
    scaling: str
    """torch's `adjust_lr_fn`."""


@dataclass(frozen=True)
class AdamW:
    """The state and the settings of AdamW, with tensors under jaxlm's names."""

    updates: int
    """The number of updates so far, which torch calls `step`."""
    mu: Tensors
    """The first moments, which torch calls `exp_avg`."""
    nu: Tensors
    """The second moments, which torch calls `exp_avg_sq`."""
    lr: float
    """The learning rate of the next update."""
    betas: tuple[float, float]
    eps: float
    weight_decay: float
    decayed: frozenset[str]
    """The names of the tensors to which weight decay applies."""
    extras: dict[str, Any] = field(default_factory=dict)
    """The values that a scheduler has added to the parameter groups, such as `initial_lr`."""
    muon: Muon | None = None
    """Muon's settings, if it is used. The momentum of its matrices is in `mu`, and they have no entry in `nu`."""

    @property
    def initial_lr(self) -> float | None:
        """The learning rate that a scheduler started from, if there was one."""
        return self.extras.get("initial_lr")


def is_muon(state_dict: object) -> bool:
    """Returns whether an optimizer's state_dict is that of `torch.optim.Muon`."""
    groups = fields_of(state_dict).get("param_groups")
    return isinstance(groups, list) and any(is_muon_group(fields_of(group)) for group in groups)


def is_muon_group(group: Group) -> bool:
    return "ns_coefficients" in group


# From torch


def adamw_from_torch(adamw: Any, tensors: Tensors, config: Config, muon: Any = None) -> tuple[AdamW, list[Group]]:
    """Converts the state_dicts of AdamW and of an optional Muon. Also returns their groups, for a later export.

    `tensors` is the model's state_dict, in its original order.
    """
    _check_adamw(adamw["state"], adamw["param_groups"])
    groups = []
    states_by_group = []
    for optimizer in [adamw, muon] if muon else [adamw]:
        for group in optimizer["param_groups"]:
            groups.append(group)
            states_by_group.append([optimizer["state"].get(position) for position in group["params"]])

    shapes = {key: tensors[key].shape for key in _parameter_keys(list(tensors), config)}
    keys_by_group = _find_group_members(groups, states_by_group, shapes)
    state_of_key: dict[str, Any] = {}
    group_of_key: dict[str, Group] = {}
    for group, members, states in zip(groups, keys_by_group, states_by_group, strict=True):
        state_of_key.update(zip(members, states, strict=True))
        group_of_key.update(dict.fromkeys(members, group))
    never_updated = [key for key, state in state_of_key.items() if not state]
    if never_updated:
        log.warning(
            "These parameters were never updated, so their moments start at zero: %s.", list_briefly(never_updated)
        )

    # One of jaxlm's tensors, such as a stack of experts, can be several torch parameters, in different groups.
    keys = _index_keys(list(tensors), shapes, config)
    table = [spec for spec in _trained_tensors(config) if not is_empty(spec)]
    groups_of_name = {spec.name: [group_of_key[key] for key in _stored_keys(spec, keys)] for spec in table}
    muon_table = [spec for spec in table if any(map(is_muon_group, groups_of_name[spec.name]))]
    muon_names = frozenset(spec.name for spec in muon_table)
    adamw_table = [spec for spec in table if spec.name not in muon_names]
    _check_muon_matrices(muon_table, groups_of_name, keys)

    def read_moment(select: Callable[[Any], np.ndarray], key: str) -> np.ndarray:
        state = state_of_key[key]
        return select(state) if state else np.zeros_like(tensors[key])

    def moments(select: Callable[[Any], np.ndarray], specs: list[TensorSpec]) -> Tensors:
        return to_names(specs, LazyTensors({key: functools.partial(read_moment, select, key) for key in shapes}), keys)

    decays = {name: {scalar(group["weight_decay"]) for group in own} for name, own in groups_of_name.items()}
    first = groups[0]
    muon_decay = _shared_weight_decay([decays[name] for name in muon_names])
    converted = AdamW(
        updates=_count_updates(adamw["state"]),
        mu=moments(_first_moment, table),
        nu=moments(_second_moment, adamw_table),
        lr=scalar(first["lr"]),
        betas=_betas(first),
        eps=scalar(first["eps"]),
        weight_decay=_shared_weight_decay([decays[spec.name] for spec in adamw_table]),
        decayed=frozenset(name for name, values in decays.items() if values != {0}),
        extras={name: scalar(value) for name, value in first.items() if str(name).endswith(("_lr", "_momentum"))},
        muon=_muon_from_torch(muon["param_groups"], first, muon_names, muon_decay) if muon else None,
    )
    layout_groups = [
        {"params": members, "named": "param_names" in group}
        for group, members in zip(groups, keys_by_group, strict=True)
    ]
    return converted, layout_groups


def _check_adamw(states: Mapping[Any, Any], groups: Sequence[Group]) -> None:
    """Refuses an optimizer that jaxlm's AdamW cannot continue."""
    updated_states = [state for state in states.values() if state]
    if not all("betas" in group for group in groups) or not all("exp_avg_sq" in state for state in updated_states):
        raise BridgeError("The optimizer is not AdamW, whose state consists of exp_avg and exp_avg_sq.")
    for state in updated_states:
        for moment in (state["exp_avg"], state["exp_avg_sq"]):
            if not isinstance(moment, np.ndarray) or "float" not in moment.dtype.name:
                raise BridgeError("The optimizer's moments are not plain floating-point tensors.")
    for group in groups:
        for flag in ("amsgrad", "maximize"):
            if group.get(flag):
                raise BridgeError(f"The optimizer uses {flag}, which jaxlm's AdamW does not support.")
        if group["weight_decay"] and group.get("decoupled_weight_decay") is False:
            raise BridgeError("The optimizer is Adam, which adds weight decay to the gradient, and not AdamW.")
    settings = {
        "learning rates": {scalar(group["lr"]) for group in groups},
        "betas": {_betas(group) for group in groups},
        "epsilons": {scalar(group["eps"]) for group in groups},
    }
    for label, values in settings.items():
        if len(values) > 1:
            raise BridgeError(
                f"The parameter groups have different {label}, {sorted(values)}, but jaxlm uses the same for all."
            )


def _find_group_members(
    groups: Sequence[Group], states_by_group: Sequence[Sequence[Any]], shapes: Mapping[str, tuple]
) -> list[list[str]]:
    """Returns the state_dict keys of each group's parameters. A parameter that was never updated has None as state."""
    count = sum(len(group["params"]) for group in groups)
    if count != len(shapes):
        raise BridgeError(f"The optimizer has {count} parameters, but the model has {len(shapes)}. Were some frozen?")
    members = _match_by_name(groups, shapes)
    if members is not None:
        return members
    shapes_by_group = []
    for states in states_by_group:
        shapes_by_group.append([_first_moment(state).shape if state else None for state in states])
    return _match_by_shape(shapes_by_group, shapes)


def _match_by_name(groups: Sequence[Group], model_keys: Collection[str]) -> list[list[str]] | None:
    """Matches `param_names` to the model's keys, whatever their prefixes. Returns None if they are absent or differ."""
    if not all("param_names" in group for group in groups):
        return None
    all_names = []
    for group in groups:
        all_names += group["param_names"]
    names = by_canonical_key(all_names)
    keys = by_canonical_key(model_keys)
    if names.keys() != keys.keys():
        return None
    key_of_name = {name: keys[canonical] for canonical, name in names.items()}
    members = []
    for group in groups:
        members.append([key_of_name[name] for name in group["param_names"]])
    return members


def _match_by_shape(shapes_by_group: list[list[tuple | None]], model_shapes: Mapping[str, tuple]) -> list[list[str]]:
    """Finds the only assignment of the model's parameters to groups that keeps their order and fits their shapes.

    For example, if the model's shapes are A, B, A and the groups' are [A, A] and [B], the assignment is (0, 1, 0). A
    shape of None fits any parameter.
    """
    # This is a dynamic program over the model's parameters. A key counts the parameters that each group has received.
    # Its value lists the group of every parameter so far, or is None if several assignments lead to those counts.
    assignments: dict[tuple[int, ...], tuple[int, ...] | None] = {(0,) * len(shapes_by_group): ()}
    for shape in model_shapes.values():
        extended: dict[tuple[int, ...], tuple[int, ...] | None] = {}
        for counts, assignment in assignments.items():
            for group, group_shapes in enumerate(shapes_by_group):
                position = counts[group]
                if position == len(group_shapes) or group_shapes[position] not in (shape, None):
                    continue
                new_counts = (*counts[:group], position + 1, *counts[group + 1 :])
                if assignment is None or new_counts in extended:
                    extended[new_counts] = None
                else:
                    extended[new_counts] = (*assignment, group)
        assignments = extended
        if not assignments:
            raise _unknown_members(len(shapes_by_group), "their shapes do not follow the model's order")
        if len(assignments) > _MAX_PARTIAL_ASSIGNMENTS:
            raise _unknown_members(len(shapes_by_group), "several assignments fit their shapes")

    (assignment,) = assignments.values()
    if assignment is None:
        raise _unknown_members(len(shapes_by_group), "several assignments fit their shapes")
    members: list[list[str]] = [[] for _ in shapes_by_group]
    for key, group in zip(model_shapes, assignment, strict=True):
        members[group].append(key)
    return members


def _unknown_members(group_count: int, cause: str) -> BridgeError:
    return BridgeError(
        f"It is not certain which parameters belong to which of the optimizer's {group_count} group(s): {cause}. "
        "Build the optimizer from named_parameters(), so that torch stores the names."
    )


def _count_updates(states: Mapping[Any, Any]) -> int:
    counts = {int(scalar(state["step"])) for state in states.values() if state}
    if len(counts) > 1:
        log.warning(
            "The parameters have had between %d and %d updates. All continue from the higher count.",
            min(counts),
            max(counts),
        )
    return max(counts, default=0)


def _shared_weight_decay(decays_by_tensor: list[set[float]]) -> float:
    """Returns the one weight decay in use, given the decays of the torch parameters that make up each tensor."""
    nonzero = set().union(*decays_by_tensor) - {0}
    if len(nonzero) > 1 or any(len(decays) > 1 for decays in decays_by_tensor):
        raise BridgeError(
            f"The parameter groups have the weight decays {sorted(nonzero)}. jaxlm supports only one value, which is "
            "either on or off for a whole tensor."
        )
    return max(nonzero, default=0.0)


def _check_muon_matrices(
    table: list[TensorSpec], groups_of_name: Mapping[str, list[Group]], keys: Collection[str]
) -> None:
    """Checks that Muon orthogonalises the same matrices in jaxlm as it did in PyTorch."""
    partial = [spec.name for spec in table if not all(map(is_muon_group, groups_of_name[spec.name]))]
    if partial:
        raise BridgeError(f"Muon updates only a part of {list_briefly(partial)}, and jaxlm cannot split those tensors.")
    regrouped = []
    for spec in table:
        matrix_count = math.prod(spec.shape[:-2])
        is_always_fused = not spec.keys
        if is_always_fused or len(torch_keys(spec, keys)) != matrix_count:
            regrouped.append(spec.name)
    if regrouped:
        log.warning(
            "PyTorch fuses or splits these matrices differently, so Muon's updates will differ from here on: %s.",
            list_briefly(regrouped),
        )


def _muon_from_torch(groups: Sequence[Group], adamw_group: Group, names: frozenset[str], weight_decay: float) -> Muon:
    for group in groups:
        for name, supported in _FIXED_MUON_SETTINGS.items():
            value = tuple(group[name]) if isinstance(supported, tuple) else group[name]
            if value != supported:
                raise BridgeError(f"Muon has {name}={group[name]!r:.100}, but jaxlm's Muon always uses {supported}.")
    # The ratio is taken at the peak if a scheduler has stored that, because the current rates may be 0.
    peak = next(name for name in ("max_lr", "initial_lr", "lr") if name in adamw_group and name in groups[0])
    settings = set()
    for group in groups:
        lr_ratio = scalar(group[peak]) / scalar(adamw_group[peak])
        settings.add((lr_ratio, scalar(group["momentum"]), group["adjust_lr_fn"] or "original"))
    if len(settings) > 1:
        raise BridgeError(
            "Muon's groups differ in their learning rate, momentum or adjust_lr_fn, but jaxlm uses the same for all."
        )
    lr_ratio, momentum, scaling = settings.pop()
    expected_lr = lr_ratio * scalar(adamw_group["lr"])
    if abs(scalar(groups[0]["lr"]) - expected_lr) > 1e-4 * scalar(groups[0][peak]):
        raise BridgeError("Muon and AdamW follow different learning-rate schedules, but jaxlm uses one for both.")
    return Muon(names, lr_ratio, momentum, weight_decay, scaling)


def _first_moment(state: Mapping[str, np.ndarray]) -> np.ndarray:
    """Returns AdamW's first moment or Muon's momentum."""
    return state["exp_avg"] if "exp_avg" in state else state["momentum_buffer"]


def _second_moment(state: Mapping[str, np.ndarray]) -> np.ndarray:
    return state["exp_avg_sq"]


def _betas(group: Group) -> tuple[float, float]:
    beta1, beta2 = group["betas"]
    return scalar(beta1), scalar(beta2)


# To torch


def optimizers_to_torch(
    adamw: AdamW, model_keys: Sequence[str], config: Config, groups: Sequence[Group] = ()
) -> list[dict[str, Any]]:
    """Returns the state_dict of `torch.optim.AdamW`, followed by that of `torch.optim.Muon` if it is used.

    `model_keys` are the keys of the model's state_dict, and `groups` the parameter groups that it was imported with.
    """
    parameters = _parameter_keys(model_keys, config)
    keys = _index_keys(model_keys, parameters, config)
    table = _trained_tensors(config)
    muon_names = adamw.muon.names if adamw.muon else frozenset()

    def keys_of(names: Collection[str]) -> set[str]:
        found = set()
        for spec in table:
            if spec.name in names:
                found.update(_stored_keys(spec, keys))
        return found

    def by_model_key(moments: Tensors, specs: list[TensorSpec]) -> dict[str, np.ndarray]:
        return {keys[canonical_key(key)]: moment for key, moment in to_keys(specs, moments, keys).items()}

    mu = by_model_key(adamw.mu, table)
    nu = by_model_key(adamw.nu, [spec for spec in table if spec.name not in muon_names])
    decayed = keys_of(adamw.decayed)
    rates = {"lr": adamw.lr, **adamw.extras}

    states = {
        key: {"step": np.array(adamw.updates, np.float32), "exp_avg": mu[key], "exp_avg_sq": nu[key]}
        for key in parameters
        if key in nu
    }
    settings = {"betas": adamw.betas, "eps": adamw.eps, "weight_decay": adamw.weight_decay, **_ADAMW_FLAGS, **rates}
    state_dicts = [_build_state_dict(states, settings, decayed, groups)]
    if adamw.muon:
        muon_keys = keys_of(muon_names)
        states = {key: {"momentum_buffer": mu[key]} for key in parameters if key in muon_keys}
        state_dicts.append(_build_state_dict(states, _muon_group_settings(adamw.muon, rates), decayed, groups))
    return state_dicts


def _muon_group_settings(muon: Muon, adamw_rates: Mapping[str, float]) -> Group:
    rates = {name: rate * muon.lr_ratio for name, rate in adamw_rates.items() if name.endswith("lr")}
    return {
        **rates,
        **_FIXED_MUON_SETTINGS,
        "momentum": muon.momentum,
        "eps": 1e-7,
        "adjust_lr_fn": muon.scaling,
        "weight_decay": muon.weight_decay,
    }


def _build_state_dict(
    states: Mapping[str, Any], settings: Group, decayed: set[str], imported_groups: Sequence[Group]
) -> dict[str, Any]:
    """Builds one optimizer's state_dict from its parameters' states, which are given by key."""
    if not settings["weight_decay"]:
        decayed = set()
    state_by_position: dict[int, Any] = {}
    param_groups = []
    for group in _choose_groups(list(states), decayed, imported_groups):
        members = group["params"]
        positions = list(range(len(state_by_position), len(state_by_position) + len(members)))
        state_by_position.update(zip(positions, (states[key] for key in members), strict=True))
        param_group = {**settings, "params": positions}
        if decayed.isdisjoint(members):
            param_group["weight_decay"] = 0.0
        if group.get("named"):
            param_group["param_names"] = members
        param_groups.append(param_group)
    return {"state": state_by_position, "param_groups": param_groups}


def _choose_groups(keys: list[str], decayed: set[str], imported_groups: Sequence[Group]) -> list[Group]:
    """Keeps the imported groups if they still fit. Otherwise the decayed parameters come first, and then the rest."""
    groups = [group for group in imported_groups if set(group["params"]) <= set(keys)]
    members = []
    for group in groups:
        members += group["params"]
    is_decay_uniform = all(
        decayed.issuperset(group["params"]) or decayed.isdisjoint(group["params"]) for group in groups
    )
    if sorted(members) == sorted(keys) and is_decay_uniform:
        return groups
    with_decay = [key for key in keys if key in decayed]
    without_decay = [key for key in keys if key not in decayed]
    return [{"params": params} for params in (with_decay, without_decay) if params]


# Both directions


def _trained_tensors(config: Config) -> list[TensorSpec]:
    return [spec for spec in family_of(config).table(config) if spec.trained]


def _parameter_keys(model_keys: Sequence[str], config: Config) -> list[str]:
    """Returns the keys that `model.parameters()` covers: all except buffers and the second key of a tied weight."""
    keys = by_canonical_key(model_keys)
    parameters: set[str] = set()
    for spec in _trained_tensors(config):
        parameters.update(canonical_key(key) for key in torch_keys(spec, keys))
    if config["tie_word_embeddings"]:
        parameters.discard(EMBEDDING)
        parameters.add(next(canonical for canonical in keys if canonical in (HEAD, EMBEDDING)))
    return [key for canonical, key in keys.items() if canonical in parameters]


def _index_keys(model_keys: Sequence[str], parameters: Collection[str], config: Config) -> dict[str, str]:
    """Maps canonical keys to the model's keys. If a tied head comes first, it stands for the embedding."""
    keys = by_canonical_key(model_keys)
    if config["tie_word_embeddings"] and keys.get(HEAD) in parameters:
        keys[EMBEDDING] = keys[HEAD]
    return keys


def _stored_keys(spec: TensorSpec, keys: Mapping[str, str]) -> list[str]:
    """Returns the keys under which this model's state_dict holds a tensor."""
    return [keys[canonical_key(key)] for key in torch_keys(spec, keys)]
