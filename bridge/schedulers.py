"""Converts between the state of torch's learning-rate schedulers and jaxlm's schedules.

A scheduler's state_dict does not name its class, so the class is recognised by the keys.

- `OneCycleLR`, `CosineAnnealingLR` and a falling `LinearLR` continue at the same rates. If the scheduler also cycles
  beta1, that stays at its current value.
- A `SequentialLR` of a linear warm-up and one of the last two also continues at the same rates, after its warm-up.
- A checkpoint of transformers' Trainer keeps its linear, cosine or constant schedule, which is read from
  `training_args.bin` and `trainer_state.json`.
- Without a scheduler, the current rate stays constant.
- If the state does not describe the schedule, as with a `LambdaLR`, `jaxlm train` asks for the `--schedule` flags.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from bridge.files.pickles import StandIn, fields_of
from bridge.optimizers import Group, is_muon_group

State = Mapping[str, Any]
"""A scheduler's state_dict."""

_POSITION_KEYS = ("last_epoch", "_step_count", "_last_lr", "lr_lambdas", "_milestones")
_TRAINER_KINDS = {
    "linear": "linear",
    "cosine": "cosine",
    "cosine_with_min_lr": "cosine",
    "constant": "constant",
    "constant_with_warmup": "constant",
}
# What reading the state of an unknown scheduler can raise.
_UNRECOGNISED = (LookupError, TypeError, ValueError, ZeroDivisionError)
# A gradient scaler skips a few updates that the scheduler still counts, so the two counts may differ by this fraction.
_MAX_DRIFT = 0.1


@dataclass(frozen=True)
class Schedule:
    """A learning-rate schedule, in jaxlm's terms."""

    peak: float
    steps: int
    settings: dict[str, Any]
    """Fields of jaxlm's `schedule` section, such as `kind` and `warmup`."""


# From torch


def schedule_from_scheduler(state: State | None, group_rates: Mapping[str, float]) -> Schedule | None:
    """Returns the schedule that a scheduler follows, or None if its state does not describe one that jaxlm has.

    `group_rates` are the values that the scheduler keeps in the optimizer's groups, such as `initial_lr`.
    """
    if not state:
        return None
    try:
        if state.get("_schedule_phases"):
            return _read_one_cycle(state, group_rates)
        return _read_warmup_and_decay(state, peak=group_rates["initial_lr"])
    except _UNRECOGNISED:
        return None


def schedule_from_trainer(arguments: object, trainer_state: Mapping[str, Any]) -> Schedule | None:
    """Returns the schedule of transformers' Trainer, from its `TrainingArguments` and its trainer_state.json.

    The Trainer's scheduler is a `LambdaLR`, whose own state does not describe the schedule.
    """
    try:
        return _read_training_arguments(fields_of(arguments), trainer_state["max_steps"])
    except _UNRECOGNISED:
        return None


def scheduler_step(state: State | None, updates: int) -> int | None:
    """Returns the scheduler's step, or None if it does not count optimizer updates (it may count epochs instead)."""
    step = state.get("last_epoch") if state else None
    if isinstance(step, int) and abs(step - updates) <= _MAX_DRIFT * updates:
        return step
    return None


def cycles_momentum(state: State | None) -> bool:
    return bool(state and state.get("cycle_momentum"))


def base_rates(state: State) -> list[float]:
    """Returns the learning rate that each group started from. Those of a `SequentialLR` are in its first part."""
    first = state.get("_schedulers", [state])[0]
    return first.get("base_lrs", [])


def _read_one_cycle(state: State, group_rates: Mapping[str, float]) -> Schedule:
    phases = state["_schedule_phases"]
    steps = state["total_steps"]
    settings = {
        "kind": "one_cycle",
        "pct_start": (phases[0]["end_step"] + 1) / steps,
        "div_factor": group_rates["max_lr"] / group_rates["initial_lr"],
        "final_div_factor": group_rates["initial_lr"] / group_rates["min_lr"],
        "three_phase": len(phases) == 3,
        "shape": "linear" if state.get("_anneal_func_type") == "linear" else "cosine",
    }
    return Schedule(group_rates["max_lr"], steps, settings)


def _read_warmup_and_decay(state: State, peak: float) -> Schedule | None:
    """Reads a `CosineAnnealingLR` or a falling `LinearLR`, alone or after a linear warm-up in a `SequentialLR`."""
    warmup_steps = 0
    decay = state
    if state.get("_schedulers"):
        (warmup_steps,) = state["_milestones"]
        warmup, decay = state["_schedulers"]
        if warmup["end_factor"] != 1:
            return None
    if "T_max" in decay:
        steps = warmup_steps + decay["T_max"]
        settings = {"kind": "cosine", "final_ratio": decay["eta_min"] / peak}
    elif decay["start_factor"] == 1:
        steps = warmup_steps + decay["total_iters"]
        settings = {"kind": "linear", "final_ratio": decay["end_factor"]}
    else:
        return None
    return Schedule(peak, steps, settings | {"warmup": _warmup_setting(warmup_steps, steps)})


def _read_training_arguments(arguments: Mapping[str, Any], steps: int) -> Schedule | None:
    name = arguments["lr_scheduler_type"]
    if isinstance(name, StandIn):  # an enum member, which is pickled by either its value or its name
        name = name.arguments[-1].lower()
    peak = arguments["learning_rate"]
    options = dict(arguments.get("lr_scheduler_kwargs") or {})
    final_ratio = options.pop("min_lr_rate", None)
    if not final_ratio:
        final_ratio = (options.pop("min_lr", None) or 0) / peak
    if name not in _TRAINER_KINDS or any(options.values()):
        return None

    warmup = arguments.get("warmup_steps") or arguments.get("warmup_ratio") or 0
    if name == "constant":
        warmup_steps = 0
    elif warmup < 1:
        warmup_steps = math.ceil(warmup * steps)
    else:
        warmup_steps = math.ceil(warmup)
    settings = {
        "kind": _TRAINER_KINDS[name],
        "warmup": _warmup_setting(warmup_steps, steps),
        "final_ratio": final_ratio,
    }
    return Schedule(peak, steps, settings)


def _warmup_setting(warmup_steps: int, steps: int) -> float:
    """Returns `schedule.warmup`. jaxlm shortens a warm-up of over half the run, unless it is given as a fraction."""
    return warmup_steps if warmup_steps <= steps / 2 else warmup_steps / steps


# To torch


def group_rates_for(schedule: Schedule) -> dict[str, float]:
    """Returns the values that torch's scheduler for this schedule expects to find in the optimizer's groups."""
    if schedule.settings["kind"] != "one_cycle":
        return {"initial_lr": schedule.peak}
    initial = schedule.peak / schedule.settings["div_factor"]
    return {"initial_lr": initial, "max_lr": schedule.peak, "min_lr": initial / schedule.settings["final_div_factor"]}


def keep_position_only(state: State) -> dict[str, Any]:
    """Removes the entries that describe the schedule. `load_state_dict` then keeps the new scheduler's own."""
    position = {key: state[key] for key in _POSITION_KEYS if key in state}
    if "_schedulers" in state:
        position["_schedulers"] = [keep_position_only(part) for part in state["_schedulers"]]
    return position


def scheduler_to_torch(imported: State | None, step: int, groups: list[Group]) -> dict[str, Any]:
    """Returns the state_dict of the scheduler for an optimizer with these `groups`, after `step` steps.

    Without an `imported` state, the result has just the entries that any of torch's schedulers needs for its position.
    """
    rates: list[Any] = [group.get("initial_lr", group["lr"]) for group in groups]
    state: dict[str, Any] = dict(imported or {"base_lrs": rates, "lr_lambdas": [None] * len(groups), "_step_count": 0})
    if is_muon_group(groups[0]):  # only AdamW's scheduler is kept on import
        state = _with_base_rates(state, rates)
    state["last_epoch"] = step
    state["_last_lr"] = [group["lr"] for group in groups]
    if "_step_count" in state:
        state["_step_count"] = step + 1
    milestones = state.get("_milestones")
    if milestones:  # in a SequentialLR, the active part counts the steps since its own start
        active = sum(milestone <= step for milestone in milestones)
        start = [0, *milestones][active]
        parts = list(state["_schedulers"])
        parts[active] = scheduler_to_torch(parts[active], step - start, groups)
        state["_schedulers"] = parts
    return state


def _with_base_rates(state: State, rates: list[float]) -> dict[str, Any]:
    """Adapts a scheduler's state to an optimizer whose groups start from these learning rates."""
    adapted = dict(state)
    if "base_lrs" in state:
        adapted["base_lrs"] = rates
    if "lr_lambdas" in state:
        adapted["lr_lambdas"] = [None] * len(rates)
    if "_schedulers" in state:
        adapted["_schedulers"] = [_with_base_rates(part, rates) for part in state["_schedulers"]]
    if state.get("eta_min") and state.get("base_lrs"):
        adapted["eta_min"] = state["eta_min"] * rates[0] / state["base_lrs"][0]
    return adapted
