"""`--recipe fast`: the batch, optimizer, rates, schedule and first weights, from the model and the run's length.

docs/performance.md has the ablations that chose them.
"""

import functools
import math
from collections.abc import Collection

from flax import nnx

from jaxlm.config import Config, ModelConfig, updated
from jaxlm.config.values import flatten
from jaxlm.data.sources import open_sources
from jaxlm.errors import UserError
from jaxlm.launch.request import Request
from jaxlm.launch.settings.origin import Origin
from jaxlm.models.building import build_model
from jaxlm.models.weights import weights_of
from jaxlm.parallel.devices import select_devices

_MUON_LR_RATIO = 0.5
_LARGEST_DECAY = 0.5
_BYTES_PER_TOKEN = 4


def choose_batch_size(config: Config, request: Request, origin: Origin) -> int | None:
    """Step Law's (arXiv 2503.04715), for a length in tokens or epochs. None if the batch is not the recipe's to choose.

    In a run of so many steps, another batch would be another amount of training.
    """
    if not config.recipe or "train.batch_size" in request.overrides:
        return None
    if origin.stored:
        return origin.stored.config.train.batch_size if origin.stored.config.recipe else None
    if request.config is None and origin.base.recipe:  # it starts anew from its stored settings
        return None
    tokens = config.train.tokens or _estimate_tokens(config, request)
    if not tokens:
        return None
    devices = len(select_devices(config.parallel))
    rows_each = 0.58 * tokens**0.571 / (config.data.seq_len * config.data.sides * devices)
    rows_each = 2 ** max(round(math.log2(rows_each)), 0)
    return devices * math.lcm(rows_each, config.train.micro_batch_size or 1)


def choose_weight_decay(config: Config, lr: float) -> float:
    """The weights remember a share 1 / (lr x decay x steps) of a run. Power Lines (arXiv 2505.13738) has the best."""
    tokens = sum(steps * stage.step_tokens for steps, stage in zip(config.lengths, config.in_each_stage(), strict=True))
    share = 1.08 * (max(tokens, 1) / _count_parameters(config.model)) ** -0.53
    return _round(min(1 / (lr * config.train.steps * share), _LARGEST_DECAY))


def choose_fast_settings(config: Config, overrides: Collection[str] = ()) -> dict[str, object]:
    """A rate among the `overrides` is in `config` already, and the weight decay follows it."""
    width, steps = config.model.hidden_size, config.train.steps
    memory = min(max(0.4 * math.sqrt(steps), 4), 20)  # in steps: a short run's gradients go stale sooner
    lr = _round(4 / width / (1 + steps / 200) ** 0.25)
    muon_lr = config.optimizer.lr if "optimizer.lr" in overrides else lr
    muon_lr *= config.optimizer.muon_lr_ratio if "optimizer.muon_lr_ratio" in overrides else _MUON_LR_RATIO
    return {
        "optimizer.kind": "muon",
        "optimizer.lr": lr,
        "optimizer.muon_lr_ratio": _MUON_LR_RATIO,
        "optimizer.muon_momentum": _round(1 - 1 / memory),
        "optimizer.beta1": _round(1 - 2 / memory),
        "optimizer.weight_decay": choose_weight_decay(config, muon_lr),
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
    config.check()
    settings, stored = choose_fast_settings(config, request.overrides), origin.stored.config if origin.stored else None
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


def _estimate_tokens(config: Config, request: Request) -> float | None:
    """Of a run in epochs, from the size of its files. They are counted only after the batch is chosen."""
    if not config.train.epochs or not config.data.train:
        return None
    sources = open_sources(config.data, {}, request.code.items).train
    size = sum(reading.file.size or 0 for source in sources for reading in source.readings)
    return config.train.epochs * size / _BYTES_PER_TOKEN


@functools.lru_cache(maxsize=4)
def _count_parameters(model: ModelConfig) -> int:
    return sum(math.prod(weight.shape) for weight in weights_of(build_model(model), nnx.Param).values())


def _round(value: float) -> float:
    return float(f"{value:.3g}")
