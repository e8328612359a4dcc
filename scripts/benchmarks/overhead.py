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

_QUIET: dict[str, Any] = {
    "data.train": ["builtin"],
    "data.tokenizer": "bpe",
    "sample.every": 0,
    "parallel.device_count": 1,
}
_QUIET |= {"validation.every": 0, "validation.batches": 1}
_STEPS_A_SAVE = 5
_BLOCK = 20


def measure(
    config: str = "smollm2_135m", batch_size: int = 2, seq_len: int = 512, saves: int = 5, tiny_steps: int = 5000
) -> None:
    """Trains for real, and reads the times and the memory that the runs log.

    Args:
        config: A preset or a config file, whose checkpoints are timed.
        batch_size: Rows in a step.
        seq_len: Tokens in a row.
        saves: How many saves to time.
        tiny_steps: The length of the run of `tiny` whose memory is watched.
    """
    defaults = Config()
    table = rich.table.Table("", "measured", "at the default cadence", title="Overhead")
    step, costs = _saving(config, batch_size, seq_len, saves)
    between_saves = min(60 * defaults.checkpoint.every_minutes, step * defaults.validation.every)
    table.add_row(
        f"A save of {config}",
        f"{statistics.mean(costs):.2f} s ({min(costs):.2f} to {max(costs):.2f}), with steps of {step:.2f} s",
        f"{statistics.mean(costs) / between_saves:.2%}",
    )
    tiny_step, line = _logging()
    share = line / defaults.log.every
    table.add_row(
        "A line of metrics",
        f"{1e3 * line:.2f} ms, with steps of {1e3 * tiny_step:.0f} ms",
        f"{share / tiny_step:.2%} of tiny, {share / step:.3%} of {config}",
    )
    fifths, growth = _memory(tiny_steps)
    table.add_row(
        f"Memory over {tiny_steps:,} steps of tiny",
        f"{', '.join(f'{x:,.0f}' for x in fifths)} MB in each fifth",
        f"{growth:+.1f} MB in 1,000 steps, after the first fifth",
    )
    rich.console.Console(width=140).print(table)


def _saving(config: str, batch_size: int, seq_len: int, saves: int) -> tuple[float, list[float]]:
    """A save costs what the steps after it take beyond the pace of the last two before the next."""
    settings = {"train.steps": _STEPS_A_SAVE * (saves + 1) + 1, "checkpoint.every": _STEPS_A_SAVE, "log.every": 1}
    times = _times(config, _QUIET | settings | {"train.batch_size": batch_size, "data.seq_len": seq_len})
    paces, costs = [], []
    for saved in range(_STEPS_A_SAVE, _STEPS_A_SAVE * saves + 1, _STEPS_A_SAVE):
        end = saved + _STEPS_A_SAVE
        paces.append((times[end] - times[end - 2]) / 2)
        costs.append(times[end] - times[saved] - _STEPS_A_SAVE * paces[-1])
    return statistics.median(paces), costs


def _logging() -> tuple[float, float]:
    """Blocks of steps that all write a line alternate with blocks in which only the last does."""
    stages = [{"steps": 2 * _BLOCK, "settings": {"log.every": every}} for every in (1, _BLOCK) * 15]
    times = _times("tiny", _QUIET | {"stages": stages})
    blocks = [(times[end] - times[end - _BLOCK]) / _BLOCK for end in range(2 * _BLOCK, max(times) + 1, 2 * _BLOCK)]
    extra = statistics.median(loud - quiet for loud, quiet in zip(blocks[::2], blocks[1::2], strict=True))
    return statistics.median(blocks[1::2]), extra * _BLOCK / (_BLOCK - 1)


def _memory(steps: int) -> tuple[list[float], float]:
    """With validation, samples and saves at the preset's cadence."""
    records = in_fresh_process(_records, "tiny", {"train.steps": steps, "log.every": 10})
    found = np.array([(r["step"], 1e3 * r["perf/memory_gb"]) for r in records if "perf/memory_gb" in r])
    fifths = np.array_split(found, 5)
    later = np.concatenate(fifths[1:])
    return [float(np.median(part[:, 1])) for part in fifths], 1000 * np.polyfit(later[:, 0], later[:, 1], 1)[0]


def _times(config: str, overrides: dict[str, Any]) -> dict[int, float]:
    records = in_fresh_process(_records, config, overrides)
    return {record["step"]: record["time"] for record in records if "train/loss" in record}


def _records(config: str, overrides: dict[str, Any]) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder:
        return read_lines(jaxlm.train(config, overrides | {"run_dir": str(Path(folder, "run"))}) / "metrics.jsonl")
