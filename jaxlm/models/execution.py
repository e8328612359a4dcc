"""How a model is computed. None of this is stored with the weights, so all of it can change between runs."""

from dataclasses import dataclass

from jaxlm.config import ModelConfig
from jaxlm.parallel.devices import Device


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


def choose_experts(wanted: str, device: Device, model: ModelConfig) -> str:
    """All the paths are plain XLA, so they need no check."""
    if wanted != "auto":
        return wanted
    if device.platform == "cpu":
        return "loop"
    return "dense" if model.n_routed_experts <= 2 * model.num_experts_per_tok else "batched"
