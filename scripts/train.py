"""The same as `jaxlm train`."""

import sys

from jaxlm.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
