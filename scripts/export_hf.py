"""The same as `jaxlm export`."""

import sys

from jaxlm.cli import main

if __name__ == "__main__":
    sys.exit(main(["export", *sys.argv[1:]]))
