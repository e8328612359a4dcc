"""Time to a validation loss: jaxlm's best recipe against PyTorch with AdamW and a cosine schedule."""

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

_FRACTIONS = (0.25, 0.3, 0.35, 0.4, 0.45, 0.5, 0.6, 0.7, 0.8, 1.0, 1.25, 1.5)


def compare(train: str, validation: str, config: str = "small", steps: int = 100) -> list[Row]:
    """PyTorch's best loss after `steps` is the goal, and jaxlm shortens its run for as long as it gets there.

    Both start from the same weights and read the same batches. Each doubles or halves its rate while that helps.
    A run's time is its steps times what a step takes when the two alternate. Start-up has a benchmark of its own.

    Args:
        train: A SOURCE.
        validation: Another.
        config: The model, and jaxlm's recipe.
        steps: Of PyTorch's run.
    """
    require_torch()
    changes = {"data.train": [train], "data.validation": [validation], "validation.every": 0, "sample.every": 0}
    ours = updated(load_config(config), changes | {"train.steps": steps, "parallel.device_count": 1})
    theirs = updated(ours, {"optimizer.kind": "adamw", "schedule": ScheduleConfig(kind="cosine", warmup=0.1)})

    @functools.cache
    def loss(side: Callable[[Config], float], length: int, lr: float) -> float:
        settings = updated(ours if side is _jaxlm else theirs, {"train.steps": length, "optimizer.lr": lr})
        found = in_fresh_process(side, settings)
        print(f"{side.__name__[1:]}, {length} steps at {lr:g}: loss {found:.4f}", file=sys.stderr)
        return found

    lengths, at = [round(fraction * steps) for fraction in _FRACTIONS], _FRACTIONS.index(0.5)
    our_lr = _best_rate(functools.partial(loss, _jaxlm, lengths[at]), ours.optimizer.lr)
    their_lr = _best_rate(functools.partial(loss, _pytorch, steps), ours.optimizer.lr / 2)
    goal = loss(_pytorch, steps, their_lr)
    while at + 1 < len(lengths) and loss(_jaxlm, lengths[at], our_lr) > goal:
        at += 1
    while at and loss(_jaxlm, lengths[at - 1], our_lr) <= goal:
        at -= 1
    if (reached := loss(_jaxlm, lengths[at], our_lr)) > goal:
        raise UserError(f"jaxlm has not reached PyTorch's loss of {goal:.3f} in {lengths[at]} steps.")

    speeds, tokens = against(ours, ("compile",), turns=8)[0].figures, ours.train.batch_size * ours.data.seq_len
    runs = {
        "jaxlm": (lengths[at], f"at {our_lr:g}, to {reached:.3f}"),
        "transformers, compile": (steps, f"at {their_lr:g}"),
    }
    figures = {f"{name}: {n} steps {how}": [n * tokens / x for x in speeds[name]] for name, (n, how) in runs.items()}
    return [Row(f"Time to a validation loss of {goal:.3f}", "s", figures, {"transformers": 2})]


def _best_rate(loss: Callable[[float], float], lr: float) -> float:
    while (better := min((lr, lr / 2, lr * 2), key=lambda x: math.inf if math.isnan(loss(x)) else loss(x))) != lr:
        lr = better
    return lr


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
    from jaxlm.launch.plan import plan_stages
    from jaxlm.launch.request import make_request
    from jaxlm.launch.resolve import resolve

    logging.disable(logging.WARNING)
    with contextlib.ExitStack() as stack:
        _, (stage,) = plan_stages(resolve(make_request(config, {"run_dir": run})), stack)
        size = config.train.batch_size
        spans = next(iter(stage.validation.values())).rows
        return (
            [
                (stage.corpus.batch(step * size, (step + 1) * size), stage.schedule(step))
                for step in range(config.train.steps)
            ],
            [stage.corpus.pack(spans[first : first + size], size) for first in range(0, len(spans), size)],
        )
