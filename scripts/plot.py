"""The same as `jaxlm plot`."""

from jaxlm.cli import launch

if __name__ == "__main__":
    launch("plot")
