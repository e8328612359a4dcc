"""The same as `jaxlm import`."""

import sys

from jaxlm.cli import main

if __name__ == "__main__":
    sys.exit(main(["import", *sys.argv[1:]]))
