"""Train small language models in JAX, and move them to and from Hugging Face without loss."""

import importlib
from typing import TYPE_CHECKING, Any

from jaxlm.errors import UserError

if TYPE_CHECKING:
    from jaxlm.callbacks.builtin import every
    from jaxlm.convert.exporting import export
    from jaxlm.convert.loading import load
    from jaxlm.data.batch import Batch
    from jaxlm.inference.evaluation import evaluate
    from jaxlm.inference.generation import generate, generate_ids
    from jaxlm.launch.train import train
    from jaxlm.losses.language_model import token_logprobs
    from jaxlm.losses.sums import LossSums
    from jaxlm.reporting.comparison import compare
    from jaxlm.reporting.curves import metrics

__all__ = [
    "Batch",
    "LossSums",
    "UserError",
    "compare",
    "evaluate",
    "every",
    "export",
    "generate",
    "generate_ids",
    "load",
    "metrics",
    "token_logprobs",
    "train",
]

# Imported on first use, so that the command line starts without JAX.
_HOMES = {
    "Batch": "jaxlm.data.batch",
    "LossSums": "jaxlm.losses.sums",
    "compare": "jaxlm.reporting.comparison",
    "evaluate": "jaxlm.inference.evaluation",
    "every": "jaxlm.callbacks.builtin",
    "export": "jaxlm.convert.exporting",
    "generate": "jaxlm.inference.generation",
    "generate_ids": "jaxlm.inference.generation",
    "load": "jaxlm.convert.loading",
    "metrics": "jaxlm.reporting.curves",
    "token_logprobs": "jaxlm.losses.language_model",
    "train": "jaxlm.launch.train",
}
_MODULES = ("config", "nn")


def __dir__() -> list[str]:
    return [*__all__, *_MODULES]


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f"jaxlm.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'jaxlm' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
