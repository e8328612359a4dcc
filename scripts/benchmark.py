"""Measures jaxlm against its peers on this machine. See docs/performance.md."""

import sys
from collections.abc import Callable

import tyro
from benchmarks import convert, data, experts, overhead, train

from jaxlm.errors import UserError

BENCHMARKS: dict[str, Callable[..., None]] = {
    "train": train.compare,
    "experts": experts.compare,
    "data": data.compare,
    "convert": convert.measure,
    "overhead": overhead.measure,
}

if __name__ == "__main__":
    try:
        tyro.extras.subcommand_cli_from_dict(BENCHMARKS)
    except UserError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
