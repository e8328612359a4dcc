"""The same as `jaxlm export`."""

from jaxlm.cli import launch

if __name__ == "__main__":
    launch("export")
