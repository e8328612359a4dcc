"""The settings of `torch.optim.Muon`, which trains a model's matrices beside an AdamW for the rest."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from bridge.architecture import scalar
from bridge.errors import BridgeError
from bridge.files.pickles import fields_of
from bridge.groups import Group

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
