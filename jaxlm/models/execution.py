"""How a model is computed. None of this is stored with the weights, so all of it can change between runs."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Execution:
    dtype: str = "float32"
    attention: str = "blockwise"
    experts: str = "loop"
    remat: bool = False
    loss_chunk: int = 512
    gather_by_layer: bool = False
    """Under FSDP: each layer gathers its weights when it runs, in place of all being gathered once a step."""
    on_cpu: bool = True
    """On a CPU memory is what is scarce, and on an accelerator passes over it."""
