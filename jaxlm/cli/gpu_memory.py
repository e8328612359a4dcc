"""How much of a GPU a command takes. JAX reads these variables as it starts, and the user's own values win."""

import os

TRAINING_FRACTION = 0.9
"""In place of JAX's 0.75. The rest is for CUDA's context, NCCL and a sample drawn beside the run."""


def reserve_for_training() -> None:
    if "XLA_PYTHON_CLIENT_MEM_FRACTION" not in os.environ:  # the older name; JAX refuses to have both
        os.environ.setdefault("XLA_CLIENT_MEM_FRACTION", str(TRAINING_FRACTION))


def allocate_on_demand() -> None:
    """For commands that may share the card with a run."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
