"""Time to a validation loss: jaxlm's best recipe against PyTorch with AdamW and a cosine schedule."""

import contextlib
import functools
import logging
import math
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from benchmarks.processes import in_fresh_process, require_torch
from benchmarks.table import Row
from benchmarks.train import prepare
from jaxlm.config import Config, load_config, updated
from jaxlm.config.schedule import schedule_of
from jaxlm.data.batch import Batch

_FRACTIONS = (0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0, 1.25, 1.5)


class Outcome(NamedTuple):
    loss: float
    step_seconds: list[float]


def compare(train: str, validation: str, config: str = "small", steps: int = 100) -> list[Row]:
    """PyTorch's best loss after `steps` is the goal, and jaxlm shortens its run for as long as it gets there.

    Both start from the same weights and read the same batches. Each doubles or halves its rate while that helps.
    A run's time is that of its steps: start-up has a benchmark of its own.

    Args:
        train: A SOURCE.
        validation: Another.
        config: The model, and jaxlm's recipe.
        steps: Of PyTorch's run.
    """
    require_torch()
    changes = {"data.train": [train], "data.validation": [validation], "validation.every": 0, "sample.every": 0}
    ours = updated(load_config(config), changes | {"train.steps": steps, "log.every": 1, "parallel.device_count": 1})
    theirs = updated(ours, {"optimizer.kind": "adamw", "schedule.kind": "cosine", "schedule.final_ratio": 0.1})

    @functools.cache
    def run(side: Callable[[Config], Outcome], length: int, lr: float) -> Outcome:
        settings = updated(ours if side is _jaxlm else theirs, {"train.steps": length, "optimizer.lr": lr})
        outcome = in_fresh_process(side, settings)
        said = (
            f"{length} steps at {lr:g}: loss {outcome.loss:.4f}, {statistics.median(outcome.step_seconds):.3f} s each"
        )
        print(f"{side.__name__[1:]}, {said}", file=sys.stderr)
        return outcome

    lengths, at = [round(fraction * steps) for fraction in _FRACTIONS], _FRACTIONS.index(0.5)
    our_lr = _best_rate(lambda lr: run(_jaxlm, lengths[at], lr).loss, ours.optimizer.lr)
    their_lr = _best_rate(lambda lr: run(_pytorch, steps, lr).loss, ours.optimizer.lr / 2)
    goal = run(_pytorch, steps, their_lr)
    while at + 1 < len(lengths) and run(_jaxlm, lengths[at], our_lr).loss > goal.loss:
        at += 1
    while at and run(_jaxlm, lengths[at - 1], our_lr).loss <= goal.loss:
        at -= 1
    best = run(_jaxlm, lengths[at], our_lr)

    recipe = f"{ours.optimizer.kind} and {ours.schedule.kind}"
    figures = {
        f"jaxlm, {recipe}: {best.loss:.3f} in {lengths[at]} steps at {our_lr:g}": _totals(best),
        f"transformers, compile: {steps} steps at {their_lr:g}": _totals(goal),
    }
    targets = {"transformers": 2.0} if best.loss <= goal.loss else {}
    return [
        Row(f"Time to a validation loss of {goal.loss:.3f}{', NOT REACHED' * (not targets)}", "s", figures, targets)
    ]


def _best_rate(loss: Callable[[float], float], lr: float) -> float:
    while (better := min((lr, lr / 2, lr * 2), key=lambda x: math.inf if math.isnan(loss(x)) else loss(x))) != lr:
        lr = better
    return lr


def _totals(outcome: Outcome) -> list[float]:
    """The run's length at each quartile of a step's time."""
    return [len(outcome.step_seconds) * seconds for seconds in statistics.quantiles(outcome.step_seconds)]


def _jaxlm(config: Config) -> Outcome:
    import jaxlm
    from jaxlm.files import read_lines

    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        records = list(read_lines(jaxlm.train(config, {"run_dir": f"{folder}/run"}) / "metrics.jsonl"))
    loss = next(value for name, value in records[-1].items() if name.startswith("val/") and name.endswith("/loss"))
    return Outcome(loss, [record["perf/step_seconds"] for record in records if "perf/step_seconds" in record])


def _pytorch(config: Config) -> Outcome:
    from benchmarks.peer import Peer

    with tempfile.TemporaryDirectory() as folder:
        machine = in_fresh_process(prepare, config, Path(folder))
        batches, held_out = in_fresh_process(_batches, config, Path(folder) / "run")
        peer = Peer(config, Path(folder), machine.on_cpu, machine.dtype, "compile")
    schedule, seconds = schedule_of(config, 0), []
    for done, batch in enumerate(batches):
        start = time.perf_counter()
        peer.step(batch, schedule(done), machine.micro_batch_size)
        seconds.append(time.perf_counter() - start)
    return Outcome(peer.score(held_out), seconds)


def _batches(config: Config, run: Path) -> tuple[list[Batch], list[Batch]]:
    """Those that jaxlm would train and validate on."""
    from jaxlm.checkpoints.run_folder import RunFolder
    from jaxlm.training.phases import open_phases
    from jaxlm.training.start import Start

    logging.disable(logging.WARNING)
    with contextlib.ExitStack() as stack:
        (phase,), size = open_phases(Start(config, RunFolder(run)), stack)[1], config.train.batch_size
        spans = next(iter(phase.validation.values())).rows
        return (
            [phase.corpus.batch(step * size, (step + 1) * size) for step in range(config.train.steps)],
            [phase.corpus.pack(spans[first : first + size], size) for first in range(0, len(spans), size)],
        )
