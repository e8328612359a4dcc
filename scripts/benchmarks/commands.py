"""The subcommands of `scripts/benchmark.py`."""

import importlib.metadata
import os
import platform
import sys
from collections.abc import Callable
from typing import Any, Literal

import tyro

from benchmarks import (
    convert,
    data,
    decode,
    distillation,
    experts,
    gpu,
    growth,
    jobs,
    learn,
    overhead,
    precision,
    startup,
    stream,
    train,
    window,
)
from benchmarks.processes import in_fresh_process
from benchmarks.table import Row, table


def cpu(text: tuple[str, str] | None = None) -> list[Row]:
    """Runs the main benchmarks on the CPU. On two cores, this takes about an hour for each precision.

    Args:
        text: A training text and a validation text. With them, the time to reach a loss is measured too.
    """
    os.environ["JAX_PLATFORMS"] = "cpu"
    precisions: list[Literal["fp32", "bf16"]] = ["fp32"]
    if in_fresh_process(jobs.has_bf16):
        precisions.append("bf16")
    rows = []
    for name in precisions:
        rows += train.compare(precision=name)
        rows += train.compare(batch_size=1, seq_len=2048, precision=name)
        rows += train.compare("deepseek_v3_small", precision=name)
        rows += decode.compare(prefill_only=name == "bf16", precision=name)
    if "bf16" not in precisions:
        print("This CPU lacks avx512_bf16, so nothing is measured in bf16.", file=sys.stderr)
    rows += jobs.compare()
    rows += startup.compare()
    if text:
        rows += learn.compare(*text)
    return rows


BENCHMARKS: dict[str, Callable[..., Any]] = {
    "cpu": cpu,
    "gpu": gpu.measure,
    "jobs": jobs.compare,
    "train": train.compare,
    "precision": precision.compare,
    "decode": decode.compare,
    "startup": startup.compare,
    "compile": startup.compare_depths,
    "learn": learn.compare,
    "recipe": learn.compare_recipes,
    "batch": learn.compare_batches,
    "experts": experts.compare,
    "distill": distillation.compare,
    "window": window.compare,
    "data": data.compare,
    "stream": stream.measure,
    "growth": growth.measure,
    "convert": convert.measure,
    "overhead": overhead.measure,
}


def main() -> None:
    rows = tyro.extras.subcommand_cli_from_dict(BENCHMARKS, args=sys.argv[1:] or ["cpu"])
    if rows:  # the other benchmarks print their own results
        print(table(rows))
        print(f"\njax {importlib.metadata.version('jax')}, {os.cpu_count()} {platform.machine()} cores")
