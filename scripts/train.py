"""The same as `jaxlm train`."""

from jaxlm.cli import launch

if __name__ == "__main__":
    launch("train")
