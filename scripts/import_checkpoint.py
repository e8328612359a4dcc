"""The same as `jaxlm import`."""

from jaxlm.cli import launch

if __name__ == "__main__":
    launch("import")
