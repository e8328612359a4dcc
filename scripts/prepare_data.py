"""The same as `jaxlm prepare`."""

from jaxlm.cli import launch

if __name__ == "__main__":
    launch("prepare")
