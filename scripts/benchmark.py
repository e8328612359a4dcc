"""Measures jaxlm against its peers on this machine. See docs/performance.md."""

import sys

from jaxlm.errors import UserError

if __name__ == "__main__":
    # Each contender's process imports this file again. If that imported JAX, its memory would count against PyTorch.
    from benchmarks.commands import main

    try:
        main()
    except UserError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
