"""Measures jaxlm against its peers on this machine. See docs/performance.md."""

import sys

import tyro
from benchmarks import data, experts, train

from jaxlm.errors import UserError

if __name__ == "__main__":
    try:
        tyro.extras.subcommand_cli_from_dict({"train": train.compare, "experts": experts.compare, "data": data.compare})
    except UserError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
