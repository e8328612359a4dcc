"""How a config runs on this machine: the mesh, the precision, the kernels and a micro-batch that fits."""

import dataclasses
import logging
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import jax.numpy as jnp
from jax.sharding import Mesh

from jaxlm.checkpoints.progress import Progress
from jaxlm.config import Config, ModelConfig, TrainConfig, updated
from jaxlm.errors import UserError
from jaxlm.kernels.selection import choose_attention, choose_experts
from jaxlm.models.adapters import build_model
from jaxlm.models.base import Execution, LanguageModel
from jaxlm.models.costs import activation_bytes, count_parameters, training_flops_per_token
from jaxlm.parallel.devices import compute_dtype, select_devices
from jaxlm.parallel.flops import peak_flops
from jaxlm.parallel.hosts import gather
from jaxlm.parallel.memory import free_memory
from jaxlm.parallel.mesh import make_mesh

log = logging.getLogger(__name__)

_USABLE_MEMORY = 0.85
_CPU_MICRO_BATCH_TOKENS = 2048  # matmuls on a CPU gain nothing from more


@dataclass(frozen=True)
class Plan:
    model: LanguageModel
    """Shapes alone."""
    mesh: Mesh
    micro_batch_size: int
    flops_per_token: int

    @property
    def peak_flops(self) -> float:
        return peak_flops(list(self.mesh.devices.flat), jnp.dtype(self.model.execution.dtype))


def make_plan(config: Config, progress: Progress, peers: Sequence[ModelConfig] = (), room: int | None = None) -> Plan:
    """`room` is the bytes to plan for on each device, if not those that are free."""
    devices = select_devices(config.parallel)
    mesh = make_mesh(devices, config.parallel.fsdp)
    device = mesh.local_devices[0]
    on_cpu, seq_len = device.platform == "cpu", config.data.seq_len
    dtype = compute_dtype(config.train.precision, device)
    kernels, masked = config.kernels, config.data.mask_documents or config.data.task == "chat"
    # A fused kernel is checked on one model's heads, and BERT has attention of its own.
    wanted = "blockwise" if kernels.attention == "auto" and (peers or not config.model.causal) else kernels.attention
    time = seq_len + config.adapter.prompt_length
    execution = Execution(
        dtype=dtype.name,
        attention=choose_attention(wanted, device, dtype, config.model, time, masked, config.train.deterministic),
        experts=choose_experts(kernels.experts, device),
        loss_chunk=kernels.loss_chunk or (512 if on_cpu else 4096),
    )
    sizes = _micro_batch_sizes(config.train, len(devices))
    remats = {"auto": [False, True], "none": [False], "full": [True]}[config.train.remat]
    if progress.micro_batch_size in sizes:  # however much memory is free today, so that the rounding stays the same
        sizes = [size for size in sizes if size == progress.micro_batch_size]
        remats = [remat for remat in remats if remat == progress.remat] or remats
    elif on_cpu:
        sizes = [size for size in sizes if size * seq_len <= _CPU_MICRO_BATCH_TOKENS] or sizes[-1:]

    models = [
        build_model(config.model, dataclasses.replace(execution, remat=remat), config.adapter, peers)
        for remat in remats
    ]
    megabytes = int((room or free_memory(mesh.local_devices)) / 1e6)
    free = 1e6 * min(gather(megabytes))  # all hosts must come to the same plan
    model, size = _first_that_fits(models, sizes, config, _USABLE_MEMORY * free)
    if progress.micro_batch_size not in (None, size):
        log.info(
            "The micro-batch changes from %s to %d rows, which changes the rounding.", progress.micro_batch_size, size
        )
    return Plan(model, mesh, size, training_flops_per_token(model, seq_len))


def fitted_to_devices(config: Config, typed: Collection[str]) -> Config:
    """For a resume on other devices: what no longer divides, and was not typed again, gives way."""
    parallel, micro = config.parallel, config.train.micro_batch_size
    found = len(select_devices(dataclasses.replace(parallel, device_count=None)))
    count = min(parallel.device_count or found, found)
    fitting = {
        "parallel.device_count": (parallel.device_count, parallel.device_count and count),
        "parallel.fsdp": (parallel.fsdp, math.gcd(parallel.fsdp, count)),
        "train.micro_batch_size": (micro, micro and math.gcd(micro, config.train.batch_size // count)),
    }
    changes = {name: new for name, (old, new) in fitting.items() if new != old and name not in typed}
    for name, value in changes.items():
        log.info("%s becomes %d, to fit %d device(s).", name, value, count)
    return updated(config, changes)


def step_bytes(model: LanguageModel, rows: int, seq_len: int, fsdp: int, summed: bool) -> int:
    """An estimate, on the high side, of one device's memory during a step.

    Gradients that are `summed`, over micro-batches or over devices, are held twice.
    """
    counts = count_parameters(model)
    held = 1 / fsdp + (fsdp > 1) + 0.5 * (model.execution.dtype == "bfloat16")  # the weights, gathered and cast too
    trained = 2 / fsdp + 1 + summed  # both moments, and whole gradients
    return int(4 * (held * counts.total + trained * counts.trained)) + activation_bytes(model, rows, seq_len)


def _micro_batch_sizes(train: TrainConfig, devices: int) -> list[int]:
    """The allowed sizes, largest first."""
    rows, left = divmod(train.batch_size, devices)
    if left:
        nearest = " or ".join(str(n * devices) for n in (rows, rows + 1) if n)
        raise UserError(f"train.batch_size {train.batch_size} does not divide among {devices} devices. Use {nearest}.")
    sizes = [size for size in range(rows, 0, -1) if rows % size == 0]
    if train.micro_batch_size not in (None, *sizes):
        raise UserError(
            f"train.micro_batch_size {train.micro_batch_size} does not divide the {rows} row(s) that each device has "
            f"in a step. These do: {', '.join(map(str, reversed(sizes)))}."
        )
    return sizes if train.micro_batch_size is None else [train.micro_batch_size]


def _first_that_fits(
    models: list[LanguageModel], sizes: list[int], config: Config, budget: float
) -> tuple[LanguageModel, int]:
    for model in models:
        for size in sizes:
            needed = step_bytes(model, size, config.data.seq_len, config.parallel.fsdp, size < config.train.batch_size)
            if needed <= budget:
                return model, size
    log.warning(
        "A step may need %.1f GB on each device, and %.1f GB are free. If it runs out of memory, lower --data.seq-len "
        "or --train.micro-batch-size, set --train.remat full, or raise --parallel.fsdp.",
        needed / 1e9,
        budget / _USABLE_MEMORY / 1e9,
    )
    return models[-1], sizes[-1]
