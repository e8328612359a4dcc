"""Sets the environment variables that JAX reads when it starts on a GPU. A value that the user has set is kept."""

import importlib.metadata
import importlib.util
import os

TRAINING_FRACTION = 0.9
"""The share of a GPU's memory that training takes, in place of JAX's default of 0.75.

The rest is left for CUDA's context, for NCCL, and for a `jaxlm generate` beside the run.
"""

# These versions of jaxlib compile an fp32 scatter-add, such as an embedding's gradient, to a compare-and-swap loop.
# When token ids repeat, that is hundreds of times slower than the atomic add, which the flag brings back.
# XLA aborts on a flag that it does not know, so the flag is set only for these versions.
_SLOW_SCATTER_VERSIONS = ("0.10.2", "0.11.0")
_ATOMIC_ADD_FLAG = "--xla_backend_extra_options=-nvptx-allow-ftz-atomics"


def configure_for_training() -> None:
    """Lets JAX take most of each GPU's memory, and works around a slow kernel in some versions of JAX."""
    if "XLA_PYTHON_CLIENT_MEM_FRACTION" not in os.environ:  # this is the older name, and JAX refuses to have both
        os.environ.setdefault("XLA_CLIENT_MEM_FRACTION", str(TRAINING_FRACTION))
    flags = os.environ.get("XLA_FLAGS", "")
    if _has_slow_scatter() and "--xla_backend_extra_options" not in flags:
        os.environ["XLA_FLAGS"] = f"{flags} {_ATOMIC_ADD_FLAG}".strip()


def allocate_on_demand() -> None:
    """Makes JAX allocate GPU memory only as needed, for commands that may share a GPU with a training run."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def _has_slow_scatter() -> bool:
    has_cuda = any(importlib.util.find_spec(f"jax_cuda{major}_plugin") for major in (12, 13))
    return has_cuda and importlib.metadata.version("jaxlib") in _SLOW_SCATTER_VERSIONS
