"""What logging and saving cost a real run, and whether its memory grows.

At the default cadence both costs are far below the noise of a step. So they are measured where they come often,
between neighbouring steps of one run, and then spread over the default intervals.
"""

import statistics
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import rich.console
import rich.table

import jaxlm
from benchmarks.processes import in_fresh_process
from jaxlm.config import Config
from jaxlm.files import read_lines

_ONLY_STEPS: dict[str, Any] = {
    "data.train": ["builtin"],
    "data.tokenizer": "bpe",
    "sample.every": 0,
    "validation.every": 0,
    "validation.batches": 1,
    "parallel.device_count": 1,
}
_SAVE_EVERY = 5
_BLOCK_STEPS = 20


def measure(
    config: str = "smollm2_135m", batch_size: int = 2, seq_len: int = 512, saves: int = 5, tiny_steps: int = 5000
) -> None:
    """Trains for real, and reads the times and the memory that the runs log.

    Args:
        config: A preset or a config file, whose checkpoints are timed.
        batch_size: The rows in a step.
        seq_len: The tokens in a row.
        saves: How many saves to time.
        tiny_steps: The length of the run of `tiny` whose memory is watched.
    """
    defaults = Config()
    table = rich.table.Table("", "measured", "at the default cadence", title="Overhead")
    step, costs = _time_saves(config, batch_size, seq_len, saves)
    between_saves = min(60 * defaults.checkpoint.every_minutes, step * defaults.validation.every)
    table.add_row(
        f"A save of {config}",
        f"{statistics.mean(costs):.2f} s ({min(costs):.2f} to {max(costs):.2f}), with steps of {step:.2f} s",
        f"{statistics.mean(costs) / between_saves:.2%}",
    )
    tiny_step, line = _time_logging()
    share = line / defaults.log.every
    table.add_row(
        "A line of metrics",
        f"{1e3 * line:.2f} ms, with steps of {1e3 * tiny_step:.0f} ms",
        f"{share / tiny_step:.2%} of tiny, {share / step:.3%} of {config}",
    )
    fifths, growth = _watch_memory(tiny_steps)
    table.add_row(
        f"Memory over {tiny_steps:,} steps of tiny",
        f"{', '.join(f'{x:,.0f}' for x in fifths)} MB in each fifth",
        f"{growth:+.1f} MB in 1,000 steps, after the first fifth",
    )
    rich.console.Console(width=140).print(table)


def _time_saves(config: str, batch_size: int, seq_len: int, saves: int) -> tuple[float, list[float]]:
    """Returns the seconds of a step, and of each save.

    A save runs in the background, so its cost is the extra time of the steps after it. The last two steps before the
    next save give the time of an undisturbed step.
    """
    settings = {"train.steps": _SAVE_EVERY * (saves + 1) + 1, "checkpoint.every": _SAVE_EVERY, "log.every": 1}
    times = _step_end_times(config, _ONLY_STEPS | settings | {"train.batch_size": batch_size, "data.seq_len": seq_len})
    step_seconds = []
    costs = []
    for saved in range(_SAVE_EVERY, _SAVE_EVERY * saves + 1, _SAVE_EVERY):
        end = saved + _SAVE_EVERY
        undisturbed = (times[end] - times[end - 2]) / 2
        step_seconds.append(undisturbed)
        costs.append(times[end] - times[saved] - _SAVE_EVERY * undisturbed)
    return statistics.median(step_seconds), costs


def _time_logging() -> tuple[float, float]:
    """Returns the seconds of a step of `tiny`, and of writing one line of metrics.

    Stages that log every step alternate with stages that log one step in 20. The second half of each is timed.
    """
    stage_steps = 2 * _BLOCK_STEPS
    stages = [{"steps": stage_steps, "settings": {"log.every": every}} for every in (1, _BLOCK_STEPS) * 15]
    times = _step_end_times("tiny", _ONLY_STEPS | {"stages": stages})
    ends = range(stage_steps, max(times) + 1, stage_steps)
    step_seconds = [(times[end] - times[end - _BLOCK_STEPS]) / _BLOCK_STEPS for end in ends]
    with_lines = step_seconds[::2]
    without_lines = step_seconds[1::2]
    extra = float(np.median(np.subtract(with_lines, without_lines)))
    return statistics.median(without_lines), extra * _BLOCK_STEPS / (_BLOCK_STEPS - 1)


def _watch_memory(steps: int) -> tuple[list[float], float]:
    """Returns the median MB in each fifth of a run, and their growth in 1,000 steps after the first fifth.

    The run validates, samples and saves as often as the preset says.
    """
    records = in_fresh_process(_records, "tiny", {"train.steps": steps, "log.every": 10})
    records = [record for record in records if "perf/memory_gb" in record]
    samples = np.array([(record["step"], 1e3 * record["perf/memory_gb"]) for record in records])
    fifths = np.array_split(samples, 5)
    later = np.concatenate(fifths[1:])
    slope, _ = np.polyfit(later[:, 0], later[:, 1], 1)
    return [float(np.median(fifth[:, 1])) for fifth in fifths], 1000 * slope


def _step_end_times(config: str, overrides: dict[str, Any]) -> dict[int, float]:
    records = in_fresh_process(_records, config, overrides)
    return {record["step"]: record["time"] for record in records if "train/loss" in record}


def _records(config: str, overrides: dict[str, Any]) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder:
        return read_lines(jaxlm.train(config, overrides | {"run_dir": str(Path(folder, "run"))}) / "metrics.jsonl")
