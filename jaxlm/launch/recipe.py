"""`--recipe fast` chooses the batch, optimizer, rates, schedule and initialisation from the model and the run's length.

docs/performance.md has the ablations behind these choices.
"""

import functools
import math
from collections.abc import Collection

from flax import nnx

from jaxlm.config import Config, ModelConfig
from jaxlm.config.values import flatten
from jaxlm.data.sources import open_sources
from jaxlm.errors import UserError
from jaxlm.launch.origin import Origin
from jaxlm.launch.request import Request
from jaxlm.models.building import build_model
from jaxlm.models.weights import weights_of
from jaxlm.parallel.devices import select_devices

_MUON_LR_RATIO = 0.5
_MAX_WEIGHT_DECAY = 0.5
_BYTES_PER_TOKEN = 4


def recipe_settings(config: Config, request: Request, origin: Origin) -> dict[str, object]:
    """The settings that the recipe changes. Flags override it, and a resume or a branch keeps what it chose before."""
    settings = choose_fast_settings(config, request.overrides)
    stored = origin.stored_config
    if request.config is None and origin.base.recipe:  # the stored config has the recipe's choices already
        if origin.folder:
            return {}
        # A restart may change the sizes, so the recipe chooses again, except where a flag overrode it the first time.
        stored_values = flatten(origin.base)
        first_choice = choose_fast_settings(origin.base)
        settings = {name: value for name, value in settings.items() if stored_values[name] == first_choice[name]}
    elif stored and stored.recipe:
        stored_values = flatten(stored)
        settings = {name: stored_values[name] for name in settings}
    elif stored or (config.init_from and not config.from_scratch):
        raise UserError(
            "--recipe fast is for a new run from scratch: its rates would undo trained weights. "
            "Leave it out, or start again with --from-scratch or --fresh."
        )
    if request.code.optimizer:
        raise UserError("--recipe and optimizer= both choose the optimizer. Give one of them.")
    return {name: value for name, value in settings.items() if name not in request.overrides}


def choose_fast_settings(config: Config, flags: Collection[str] = ()) -> dict[str, object]:
    """If `flags` names a learning rate, `config` holds that rate already, and the weight decay is chosen to suit it."""
    steps = config.train.steps
    lr = _round(4 / config.model.hidden_size / (1 + steps / 200) ** 0.25)
    used_lr = config.optimizer.lr if "optimizer.lr" in flags else lr
    used_ratio = config.optimizer.muon_lr_ratio if "optimizer.muon_lr_ratio" in flags else _MUON_LR_RATIO
    momentum_steps = min(max(0.4 * math.sqrt(steps), 4), 20)  # the gradients of a short run go stale sooner
    return {
        "optimizer.kind": "muon",
        "optimizer.lr": lr,
        "optimizer.muon_lr_ratio": _MUON_LR_RATIO,
        "optimizer.muon_momentum": _round(1 - 1 / momentum_steps),
        "optimizer.beta1": _round(1 - 2 / momentum_steps),
        "optimizer.weight_decay": _choose_weight_decay(config, used_lr * used_ratio),
        "schedule.kind": "wsd",
        "schedule.warmup": 0.03,
        "schedule.decay": 0.7,
        "schedule.final_ratio": 0.0,
        # A norm after the output projection would scale a tiny output up again.
        "train.zero_init_outputs": config.model.family.norms == "pre",
    }


def choose_batch_size(config: Config, request: Request, origin: Origin) -> int | None:
    """The batch size of Step Law (arXiv 2503.04715), or None if the recipe leaves the batch alone.

    It needs a length in tokens or epochs. With a length in steps, another batch would change the amount of training.
    """
    if not config.recipe or "train.batch_size" in request.overrides:
        return None
    if origin.stored:
        return origin.stored.config.train.batch_size if origin.stored.config.recipe else None
    if request.config is None and origin.base.recipe:  # a restart keeps its stored batch
        return None
    tokens = config.train.tokens or _estimate_tokens_in_epochs(config, request)
    if not tokens:
        return None
    devices = len(select_devices(config.parallel))
    batch_tokens = 0.58 * tokens**0.571
    rows_per_device = batch_tokens / (config.data.seq_len * config.data.sides * devices)
    power_of_two = 2 ** max(round(math.log2(rows_per_device)), 0)
    return devices * math.lcm(power_of_two, config.train.micro_batch_size or 1)


def _choose_weight_decay(config: Config, lr: float) -> float:
    """Uses the fit of Power Lines (arXiv 2505.13738).

    AdamW's weights average the updates over a fraction 1 / (lr x decay x steps) of the run. That paper gives the best
    fraction for a number of tokens per parameter.
    """
    tokens = sum(steps * stage.step_tokens for steps, stage in zip(config.lengths, config.in_each_stage(), strict=True))
    tokens_per_parameter = max(tokens, 1) / _count_parameters(config.model)
    best_fraction = 1.08 * tokens_per_parameter**-0.53
    return _round(min(1 / (lr * config.train.steps * best_fraction), _MAX_WEIGHT_DECAY))


def _estimate_tokens_in_epochs(config: Config, request: Request) -> float | None:
    """Estimates the tokens from the size of the files, because they are counted only after the batch is chosen."""
    if not config.train.epochs or not config.data.train:
        return None
    size = 0
    for source in open_sources(config.data, {}, request.code.items).train:
        size += sum(reading.file.size or 0 for reading in source.readings)
    return config.train.epochs * size / _BYTES_PER_TOKEN


@functools.lru_cache(maxsize=4)
def _count_parameters(model: ModelConfig) -> int:
    return sum(math.prod(weight.shape) for weight in weights_of(build_model(model), nnx.Param).values())


def _round(value: float) -> float:
    """Rounds to three significant digits."""
    return float(f"{value:.3g}")
