"""`--recipe fast`: the optimizer, rates, schedule and first weights, from the model's width and the run's length.

docs/performance.md has the ablations that chose them.
"""

import math

from jaxlm.config import Config, updated
from jaxlm.config.values import flatten
from jaxlm.errors import UserError
from jaxlm.launch.settings.origin import Origin
from jaxlm.launch.start.request import Request


def choose_fast_settings(config: Config) -> dict[str, object]:
    width, steps = config.model.hidden_size, config.train.steps
    memory = min(max(0.4 * math.sqrt(steps), 4), 20)  # in steps: a short run's gradients go stale sooner
    return {
        "optimizer.kind": "muon",
        "optimizer.lr": _round(4 / width / (1 + steps / 200) ** 0.25),
        "optimizer.muon_lr_ratio": 0.5,
        "optimizer.muon_momentum": _round(1 - 1 / memory),
        "optimizer.beta1": _round(1 - 2 / memory),
        "optimizer.weight_decay": 0.1,
        "schedule.kind": "wsd",
        "schedule.warmup": 0.03,
        "schedule.decay": 0.7,
        "schedule.final_ratio": 0.0,
        "train.zero_init_outputs": config.model.family.norms == "pre",  # a norm would blow a small output up again
    }


def follow_recipe(config: Config, request: Request, origin: Origin) -> Config:
    """Flags win over it. A run keeps what it has chosen, also if it is extended or branched."""
    if not config.recipe:
        return config
    settings, stored = choose_fast_settings(config), origin.stored.config if origin.stored else None
    if request.config is None and origin.base.recipe:  # the stored settings, with the flags of that time
        if origin.folder:
            return config
        then, chosen = flatten(origin.base), choose_fast_settings(origin.base)  # it starts anew, perhaps at other sizes
        settings = {name: value for name, value in settings.items() if then[name] == chosen[name]}
    elif stored and stored.recipe:
        settings = {name: flatten(stored)[name] for name in settings}
    elif stored or (config.init_from and not config.from_scratch):
        raise UserError(
            "--recipe fast is for a new run from scratch: its rates would undo trained weights. "
            "Leave it out, or start anew with --from-scratch or --fresh."
        )
    if request.code.optimizer:
        raise UserError("The recipe and optimizer= both choose the optimizer. Give one of them.")
    return updated(config, {name: value for name, value in settings.items() if name not in request.overrides})


def _round(value: float) -> float:
    return float(f"{value:.3g}")
