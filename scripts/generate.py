"""The same as `jaxlm generate`."""

from jaxlm.cli import launch

if __name__ == "__main__":
    launch("generate")
