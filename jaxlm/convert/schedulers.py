"""torch's learning-rate schedulers as jaxlm's schedules. A scheduler's state does not name its class.

- `OneCycleLR`, `CosineAnnealingLR` and a falling `LinearLR` keep their rates. A cycling beta1 stays at its present
  value.
- So does a `SequentialLR` of a linear warm-up and one of the last two, after the warm-up.
- A checkpoint of transformers' Trainer keeps its linear, cosine or constant schedule, from `training_args.bin` and
  `trainer_state.json`.
- With no scheduler, the present rate is held.
- If the shape is not stored, as for a `LambdaLR`, `train` asks for the `--schedule` flags.
"""

import logging
import math
from collections.abc import Mapping
from typing import Any

import bridge
from bridge.files.pickles import fields_of
from jaxlm.config import Config, updated
from jaxlm.optimizers.schedule import Schedule, schedule_of

log = logging.getLogger(__name__)

_POSITION = ("last_epoch", "_step_count", "_last_lr", "lr_lambdas", "_milestones")
_TRAINER_KINDS = {
    "linear": "linear",
    "cosine": "cosine",
    "cosine_with_min_lr": "cosine",
    "constant": "constant",
    "constant_with_warmup": "constant",
}


def schedule_settings(state: Mapping[str, object] | None, extras: Mapping[str, float]) -> dict[str, Any] | None:
    """The settings that continue a scheduler, by dotted name, or None if its state does not tell its shape."""
    try:
        return _settings(state or {}, extras)
    except (LookupError, TypeError, ValueError, ZeroDivisionError):
        return None


def trainer_settings(arguments: object, state: Mapping[str, Any]) -> dict[str, Any] | None:
    """The same for the Trainer's `LambdaLR`, from its `TrainingArguments` and its trainer_state.json."""
    try:
        return _trainer_settings(fields_of(arguments), state["max_steps"])
    except (LookupError, TypeError, ValueError, ZeroDivisionError):
        return None


def _trainer_settings(arguments: Mapping[str, Any], steps: int) -> dict[str, Any] | None:
    name, peak = arguments["lr_scheduler_type"], arguments["learning_rate"]
    if isinstance(name, bridge.StandIn):  # a member of an enum, which is pickled by its value or by its name
        name = name.arguments[-1].lower()
    options = dict(arguments.get("lr_scheduler_kwargs") or {})
    lowest = options.pop("min_lr_rate", None) or (options.pop("min_lr", None) or 0) / peak
    if name not in _TRAINER_KINDS or any(options.values()):
        return None
    warmup = arguments.get("warmup_steps") or arguments.get("warmup_ratio") or 0
    warmup = 0 if name == "constant" else math.ceil(warmup * steps if warmup < 1 else warmup)
    span = warmup if warmup <= steps / 2 else warmup / steps  # as a fraction, it is never shrunk to fit
    schedule = {"kind": _TRAINER_KINDS[name], "warmup": span, "final_ratio": lowest}
    return {"optimizer.lr": peak, "train.steps": steps, "schedule": schedule}


def group_extras(schedule: Schedule) -> dict[str, float]:
    """What torch's schedulers expect to find in the optimizer's groups."""
    if schedule.config.kind != "one_cycle":
        return {"initial_lr": schedule.peak}
    first = schedule.peak / schedule.config.div_factor
    return {"initial_lr": first, "max_lr": schedule.peak, "min_lr": first / schedule.config.final_div_factor}


def update_scheduler_state(state: dict[str, Any] | None, schedule: Schedule) -> dict[str, Any] | None:
    """An imported scheduler's state, less its shape if the run has left that. torch would load the old one."""
    extras = group_extras(schedule)
    settings = schedule_settings(state, extras)
    if not (state and settings):
        return state
    old = schedule_of(updated(Config(), settings), 0)
    first_rates = state.get("_schedulers", [state])[0].get("base_lrs", [])
    steps = range(0, schedule.steps, schedule.steps // 16 + 1)
    pairs = [(old(step), schedule(schedule.start + step)) for step in steps] + [
        (x, extras["initial_lr"]) for x in first_rates
    ]
    if old.steps == schedule.steps and all(math.isclose(*pair) for pair in pairs):
        return state
    log.warning("The schedule has changed since the import. Build torch's scheduler anew; the file holds its position.")
    return _position_alone(state)


def _position_alone(state: Mapping[str, Any]) -> dict[str, Any]:
    parts = {"_schedulers": [*map(_position_alone, state["_schedulers"])]} if "_schedulers" in state else {}
    return {key: state[key] for key in _POSITION if key in state} | parts


def _settings(state: Mapping[str, Any], extras: Mapping[str, float]) -> dict[str, Any] | None:
    if phases := state.get("_schedule_phases"):
        steps, first, peak = state["total_steps"], extras["initial_lr"], extras["max_lr"]
        schedule = {
            "kind": "one_cycle",
            "pct_start": (phases[0]["end_step"] + 1) / steps,
            "div_factor": peak / first,
            "final_div_factor": first / extras["min_lr"],
            "three_phase": len(phases) == 3,
            "shape": "linear" if state.get("_anneal_func_type") == "linear" else "cosine",
        }
        return {"optimizer.lr": peak, "train.steps": steps, "schedule": schedule}

    warmup, peak = 0, extras["initial_lr"]
    if parts := state.get("_schedulers"):  # a SequentialLR, of a warm-up and a decay
        (warmup,), (rise, state) = state["_milestones"], parts
        if rise["end_factor"] != 1:
            return None
    if "T_max" in state:
        kind, steps, ratio = "cosine", state["T_max"], state["eta_min"] / peak
    elif state["start_factor"] == 1:
        kind, steps, ratio = "linear", state["total_iters"], state["end_factor"]
    else:
        return None
    span = warmup if warmup <= steps else warmup / (warmup + steps)  # as a fraction, it is never shrunk to fit
    schedule = {"kind": kind, "warmup": span, "final_ratio": ratio}
    return {"optimizer.lr": peak, "train.steps": warmup + steps, "schedule": schedule}
