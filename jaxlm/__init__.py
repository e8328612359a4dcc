"""Train small language models in JAX, and move them to and from Hugging Face without loss."""

import importlib
from typing import TYPE_CHECKING, Any

from jaxlm.errors import UserError

if TYPE_CHECKING:
    from jaxlm.convert.exporting import export
    from jaxlm.convert.loading import load
    from jaxlm.inference.generation import generate
    from jaxlm.launch.train import train

__all__ = ["UserError", "export", "generate", "load", "train"]

# Imported on first use, so that the command line starts without JAX.
_HOMES = {
    "export": "jaxlm.convert.exporting",
    "generate": "jaxlm.inference.generation",
    "load": "jaxlm.convert.loading",
    "train": "jaxlm.launch.train",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'jaxlm' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
