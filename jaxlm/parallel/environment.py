"""The environment variables that JAX reads as it starts on a GPU. The user's own values win."""

import importlib.metadata
import importlib.util
import os

TRAINING_FRACTION = 0.9
"""Of a card's memory, in place of JAX's 0.75. The rest is for CUDA's context, NCCL and a sample beside the run."""

# These versions compile an fp32 scatter-add, such as an embedding's gradient, to a compare-and-swap loop. With ids that
# repeat, it is hundreds of times slower than the atomic add that the flag brings back. An unknown flag aborts XLA.
_SLOW_SCATTER_VERSIONS = ("0.10.2", "0.11.0")
_ATOMIC_ADD_FLAG = "--xla_backend_extra_options=-nvptx-allow-ftz-atomics"


def configure_for_training() -> None:
    if "XLA_PYTHON_CLIENT_MEM_FRACTION" not in os.environ:  # the older name; JAX refuses to have both
        os.environ.setdefault("XLA_CLIENT_MEM_FRACTION", str(TRAINING_FRACTION))
    flags = os.environ.get("XLA_FLAGS", "")
    if _has_slow_scatter() and "--xla_backend_extra_options" not in flags:
        os.environ["XLA_FLAGS"] = f"{flags} {_ATOMIC_ADD_FLAG}".strip()


def allocate_on_demand() -> None:
    """For commands that may share the card with a run."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def _has_slow_scatter() -> bool:
    has_cuda = any(importlib.util.find_spec(f"jax_cuda{major}_plugin") for major in (12, 13))
    return has_cuda and importlib.metadata.version("jaxlib") in _SLOW_SCATTER_VERSIONS
