"""Time to a validation loss: `--recipe fast` against the same recipe in PyTorch, and against AdamW."""

import contextlib
import fnmatch
import functools
import logging
import math
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from benchmarks.processes import in_fresh_process, require_torch
from benchmarks.table import Row
from benchmarks.train import against, prepare
from jaxlm.config import Config, ScheduleConfig, load_config, updated
from jaxlm.data.batch import Batch
from jaxlm.errors import UserError
from jaxlm.launch.recipe import choose_fast_settings
from jaxlm.launch.request import make_request
from jaxlm.launch.resolve import resolve

_FRACTIONS = (0.2, 0.25, 1 / 3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0, 1.05, 1.1, 1.25, 1.5)
"""The lengths that jaxlm tries, as fractions of the length of the run that sets the goal."""

TrainFunction = Callable[[Config], float]
"""Trains with jaxlm or with PyTorch, and returns the validation loss."""


def compare(train: str, validation: str, config: str = "small", steps: int = 60) -> list[Row]:
    """Times the shortest run of jaxlm that reaches the best loss that PyTorch has after `steps`.

    Both follow the recipe, from the same weights and on the same batches, and each doubles or halves its rate while
    that helps. A run's time is its steps times what a step takes when the two alternate. Start-up is left out.

    Args:
        train: The SOURCE to train on.
        validation: The SOURCE to validate on.
        config: A preset or a config file.
        steps: The length of PyTorch's run.
    """
    require_torch()
    base = _load(config, train, validation)

    def loss(function: TrainFunction, length: int, lr_factor: float) -> float:
        return _measure(function, _with_recipe(base, length, lr_factor))

    goal = loss(_pytorch, steps, _find_best_factor(functools.partial(loss, _pytorch, steps)))
    factor = _find_best_factor(functools.partial(loss, _jaxlm, steps))
    length = _find_shortest(lambda length: loss(_jaxlm, length, factor), goal, steps, first=1.0)

    speeds = against(_with_recipe(base, steps), ("compile",), turns=8)[0].figures
    tokens = base.train.batch_size * base.data.seq_len
    lengths = {"jaxlm": length, "transformers, compile": steps}
    figures = {}
    for name, count in lengths.items():
        figures[f"{name}: {count} steps"] = [count * tokens / speed for speed in speeds[name]]
    return [Row(f"Time to a validation loss of {goal:.3f}", "s", figures, {"transformers": 1.5})]


def compare_recipes(train: str, validation: str, config: str = "tiny", steps: int = 200) -> list[Row]:
    """Counts the tokens that the untuned recipe needs to reach the loss of AdamW and a cosine schedule, when tuned.

    Args:
        train: The SOURCE to train on.
        validation: The SOURCE to validate on.
        config: A preset or a config file. Its learning rate is the first that AdamW tries.
        steps: The length of AdamW's run.
    """
    base = _load(config, train, validation)
    cosine = {"optimizer.kind": "adamw", "schedule": ScheduleConfig(warmup=0.1), "train.steps": steps}

    def adamw(factor: float) -> float:
        return _measure(_jaxlm, updated(base, cosine | {"optimizer.lr": factor * base.optimizer.lr}))

    goal = adamw(_find_best_factor(adamw))
    length = _find_shortest(lambda length: _measure(_jaxlm, _with_recipe(base, length)), goal, steps, first=1 / 3)
    tokens = base.train.batch_size * base.data.seq_len
    figures = {"jaxlm": [float(length * tokens)], "AdamW": [float(steps * tokens)]}
    return [Row(f"Training to a validation loss of {goal:.3f}", "tokens", figures, {"AdamW": 3})]


def compare_batches(
    train: str, validation: str, config: str = "tiny", tokens: int = 400_000, sizes: tuple[int, ...] = (2, 4, 8, 16, 32)
) -> None:
    """Prints the recipe's loss at each batch size, and at the size that it chooses with a weight decay of 0.1.

    Args:
        train: The SOURCE to train on.
        validation: The SOURCE to validate on.
        config: A preset or a config file.
        tokens: The length of each run.
        sizes: The batch sizes to try.
    """
    base = updated(_load(config, train, validation), {"recipe": "fast", "train.tokens": tokens})
    trials: list[dict[str, object]] = [{}, {"optimizer.weight_decay": 0.1}]
    trials += [{"train.batch_size": size} for size in sizes]
    configs = [in_fresh_process(_apply_recipe, base, changes) for changes in trials]
    for trial in dict.fromkeys(configs):  # the recipe's own choice may be among `sizes`
        loss = _measure(_jaxlm, trial)
        line = f"batch {trial.train.batch_size}, weight decay {trial.optimizer.weight_decay:g}: {loss:.3f}"
        if trial == configs[0]:
            line += ", the recipe's choice"
        print(line, flush=True)


def _apply_recipe(config: Config, overrides: dict[str, object]) -> Config:
    """Returns the config with the recipe's choices as ordinary settings."""
    with tempfile.TemporaryDirectory() as folder:
        resolved = resolve(make_request(config, overrides | {"run_dir": folder}))
    return updated(resolved.config, {"recipe": None, "run_dir": None})


def _load(config: str, train: str, validation: str) -> Config:
    changes = {"data.train": [train], "data.validation": [validation], "validation.every": 0, "sample.every": 0}
    return updated(load_config(config), changes | {"parallel.device_count": 1})


def _with_recipe(base: Config, steps: int, lr_factor: float = 1.0) -> Config:
    config = updated(base, {"train.steps": steps})
    config = updated(config, choose_fast_settings(config))
    return updated(config, {"optimizer.lr": lr_factor * config.optimizer.lr})


@functools.cache
def _measure(function: TrainFunction, config: Config) -> float:
    loss = in_fresh_process(function, config)
    name = function.__name__.removeprefix("_")
    run = f"{name}, {config.train.steps} steps of {config.optimizer.kind} at {config.optimizer.lr:g}"
    print(f"{run}: loss {loss:.4f}", file=sys.stderr)
    return math.inf if math.isnan(loss) else loss


def _find_best_factor(loss: Callable[[float], float]) -> float:
    """Doubles or halves a factor on the learning rate for as long as the loss falls."""
    factor = 1.0
    while True:
        best = min((factor, factor / 2, factor * 2), key=loss)
        if best == factor:
            return factor
        factor = best


def _find_shortest(loss: Callable[[int], float], goal: float, steps: int, first: float) -> int:
    """Returns the fewest steps that reach the goal. The search starts at the fraction `first` of `steps`."""
    lengths = [round(fraction * steps) for fraction in _FRACTIONS]
    index = _FRACTIONS.index(first)
    while loss(lengths[index]) > goal:
        index += 1
        if index == len(lengths):
            raise UserError(f"jaxlm has not reached the loss of {goal:.3f} in {lengths[-1]} steps.")
    while index > 0 and loss(lengths[index - 1]) <= goal:
        index -= 1
    return lengths[index]


def _jaxlm(config: Config) -> float:
    import jaxlm
    from jaxlm.files import read_lines

    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        records = list(read_lines(jaxlm.train(config, {"run_dir": f"{folder}/run"}) / "metrics.jsonl"))
    (name,) = fnmatch.filter(records[-1], "val/*/loss")
    return records[-1][name]


def _pytorch(config: Config) -> float:
    from benchmarks.peer import Peer

    with tempfile.TemporaryDirectory() as folder:
        machine = in_fresh_process(prepare, config, Path(folder))
        batches, held_out = in_fresh_process(_batches, config, Path(folder) / "run")
        peer = Peer(config, Path(folder), machine, "compile")
    for batch, lr in batches:
        peer.step(batch, lr)
    return peer.score(held_out)


def _batches(config: Config, run: Path) -> tuple[list[tuple[Batch, float]], list[Batch]]:
    """Returns the batches that jaxlm would train on, each with its learning rate, and those for validation."""
    from jaxlm.launch.plan import plan_run

    logging.disable(logging.WARNING)
    with contextlib.ExitStack() as stack:
        (stage,) = plan_run(resolve(make_request(config, {"run_dir": run})), stack).stages
        size = config.train.batch_size
        training = []
        for step in range(config.train.steps):
            training.append((stage.corpus.batch(step * size, (step + 1) * size), stage.schedule(step)))
        rows = next(iter(stage.validation.values())).rows
        validation = [stage.corpus.pack(rows[first : first + size], size) for first in range(0, len(rows), size)]
    return training, validation
