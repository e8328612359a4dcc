"""Time to a validation loss: `--recipe fast` against the same recipe in PyTorch, and against AdamW."""

import contextlib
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

Side = Callable[[Config], float]
"""Trains, and returns the validation loss."""


def compare(train: str, validation: str, config: str = "small", steps: int = 60) -> list[Row]:
    """PyTorch's best loss after `steps` is the goal, and jaxlm finds the shortest run that gets there.

    Both follow the recipe, from the same weights and on the same batches, and each doubles or halves its rate while
    that helps. A run's time is its steps times what a step takes when the two alternate. Start-up is left out.

    Args:
        train: A SOURCE.
        validation: Another.
        config: The model.
        steps: Of PyTorch's run.
    """
    require_torch()
    base = _load(config, train, validation)

    def loss(side: Side, length: int, factor: float) -> float:
        return _measure(side, _with_recipe(base, length, factor))

    goal = loss(_pytorch, steps, _find_best_factor(functools.partial(loss, _pytorch, steps)))
    factor = _find_best_factor(functools.partial(loss, _jaxlm, steps))
    length = _find_shortest(lambda length: loss(_jaxlm, length, factor), goal, steps, first=1.0)

    speeds = against(_with_recipe(base, steps), ("compile",), turns=8)[0].figures
    tokens = base.train.batch_size * base.data.seq_len
    lengths = {"jaxlm": length, "transformers, compile": steps}
    figures = {f"{name}: {n} steps": [n * tokens / speed for speed in speeds[name]] for name, n in lengths.items()}
    return [Row(f"Time to a validation loss of {goal:.3f}", "s", figures, {"transformers": 1.5})]


def compare_recipes(train: str, validation: str, config: str = "tiny", steps: int = 200) -> list[Row]:
    """The tokens that the untuned recipe needs for the loss of AdamW and a cosine schedule, at their best rate.

    Args:
        train: A SOURCE.
        validation: Another.
        config: The model, and the first rate that AdamW tries.
        steps: Of AdamW's run.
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
    """The recipe's loss after one budget of tokens: at each batch size, and at its own with a weight decay of 0.1.

    Args:
        train: A SOURCE.
        validation: Another.
        config: The model.
        tokens: Of each run.
        sizes: Rows in a step.
    """
    base = updated(_load(config, train, validation), {"recipe": "fast", "train.tokens": tokens})
    trials: list[dict[str, object]] = [{}, {"optimizer.weight_decay": 0.1}]
    trials += [{"train.batch_size": size} for size in sizes]
    settled = [in_fresh_process(_settle, base, changes) for changes in trials]
    for one in dict.fromkeys(settled):
        row = f"batch {one.train.batch_size}, weight decay {one.optimizer.weight_decay:g}: {_measure(_jaxlm, one):.3f}"
        print(row + (", the recipe's choice" if one == settled[0] else ""), flush=True)


def _settle(config: Config, overrides: dict[str, object]) -> Config:
    """With what the recipe chooses written out."""
    with tempfile.TemporaryDirectory() as folder:
        settled = resolve(make_request(config, overrides | {"run_dir": folder})).config
    return updated(settled, {"recipe": None, "run_dir": None})


def _load(config: str, train: str, validation: str) -> Config:
    changes = {"data.train": [train], "data.validation": [validation], "validation.every": 0, "sample.every": 0}
    return updated(load_config(config), changes | {"parallel.device_count": 1})


def _with_recipe(base: Config, steps: int, factor: float = 1.0) -> Config:
    config = updated(base, {"train.steps": steps})
    config = updated(config, choose_fast_settings(config))
    return updated(config, {"optimizer.lr": factor * config.optimizer.lr})


@functools.cache
def _measure(side: Side, config: Config) -> float:
    loss, optimizer = in_fresh_process(side, config), config.optimizer
    run = f"{side.__name__[1:]}, {config.train.steps} steps of {optimizer.kind} at {optimizer.lr:g}"
    print(f"{run}: loss {loss:.4f}", file=sys.stderr)
    return math.inf if math.isnan(loss) else loss


def _find_best_factor(loss: Callable[[float], float]) -> float:
    factor = 1.0
    while (better := min((factor, factor / 2, factor * 2), key=loss)) != factor:
        factor = better
    return factor


def _find_shortest(loss: Callable[[int], float], goal: float, steps: int, first: float) -> int:
    lengths, at = [round(fraction * steps) for fraction in _FRACTIONS], _FRACTIONS.index(first)
    while loss(lengths[at]) > goal:
        at += 1
        if at == len(lengths):
            raise UserError(f"jaxlm has not reached the loss of {goal:.3f} in {lengths[-1]} steps.")
    while at and loss(lengths[at - 1]) <= goal:
        at -= 1
    return lengths[at]


def _jaxlm(config: Config) -> float:
    import jaxlm
    from jaxlm.files import read_lines

    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        records = list(read_lines(jaxlm.train(config, {"run_dir": f"{folder}/run"}) / "metrics.jsonl"))
    return next(value for name, value in records[-1].items() if name.startswith("val/") and name.endswith("/loss"))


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
    """Those that jaxlm would train on, each with its rate, and those that it would validate on."""
    from jaxlm.launch.plan import plan_run

    logging.disable(logging.WARNING)
    with contextlib.ExitStack() as stack:
        (stage,) = plan_run(resolve(make_request(config, {"run_dir": run})), stack).stages
        size = config.train.batch_size
        spans = next(iter(stage.validation.values())).rows
        return (
            [
                (stage.corpus.batch(step * size, (step + 1) * size), stage.schedule(step))
                for step in range(config.train.steps)
            ],
            [stage.corpus.pack(spans[first : first + size], size) for first in range(0, len(spans), size)],
        )
