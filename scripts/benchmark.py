"""Measures jaxlm against its peers on this machine. See docs/performance.md."""

import importlib.metadata
import os
import platform
import sys
from collections.abc import Callable
from typing import Any

import tyro
from benchmarks import convert, data, decode, experts, gpu, learn, overhead, startup, train
from benchmarks.table import Row, table

from jaxlm.errors import UserError


def cpu(text: tuple[str, str] | None = None) -> list[Row]:
    """Measures every row that a CPU can, which takes about an hour on two cores.

    Args:
        text: The training and the validation text for the time to a loss. None: that row is left out.
    """
    os.environ["JAX_PLATFORMS"] = "cpu"
    rows = train.compare() + train.compare(batch_size=1, seq_len=2048) + train.compare("deepseek_v3_small")
    return rows + decode.compare() + startup.compare() + (learn.compare(*text) if text else [])


BENCHMARKS: dict[str, Callable[..., Any]] = {
    "cpu": cpu,
    "gpu": gpu.compare,
    "train": train.compare,
    "decode": decode.compare,
    "startup": startup.compare,
    "learn": learn.compare,
    "experts": experts.compare,
    "data": data.compare,
    "convert": convert.measure,
    "overhead": overhead.measure,
}

if __name__ == "__main__":
    try:
        if rows := tyro.extras.subcommand_cli_from_dict(BENCHMARKS, args=sys.argv[1:] or ["cpu"]):
            print(
                f"{table(rows)}\n\njax {importlib.metadata.version('jax')}, {os.cpu_count()} {platform.machine()} cores"
            )
    except UserError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
