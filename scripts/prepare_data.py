"""The same as `jaxlm prepare`."""

import sys

from jaxlm.cli import main

if __name__ == "__main__":
    sys.exit(main(["prepare", *sys.argv[1:]]))
