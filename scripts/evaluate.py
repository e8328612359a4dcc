"""The same as `jaxlm evaluate`."""

from jaxlm.cli import launch

if __name__ == "__main__":
    launch("evaluate")
