"""How a config runs on this machine: the mesh, the precision, the kernels and a micro-batch that fits."""

import dataclasses
import logging
from dataclasses import dataclass

from jax.sharding import Mesh

from jaxlm.checkpoints.progress import Progress
from jaxlm.config import Config, TrainConfig
from jaxlm.errors import UserError
from jaxlm.kernels.selection import choose_attention, choose_experts
from jaxlm.models.costs import activation_bytes, count_parameters, training_flops_per_token
from jaxlm.models.decoder import Decoder, Execution
from jaxlm.parallel.devices import compute_dtype, free_memory, peak_flops, select_devices
from jaxlm.parallel.mesh import make_mesh

log = logging.getLogger(__name__)

_USABLE_MEMORY = 0.85
_CPU_MICRO_BATCH_TOKENS = 2048  # matmuls on a CPU gain nothing from more


@dataclass(frozen=True)
class Plan:
    model: Decoder
    """Shapes alone."""
    mesh: Mesh
    micro_batch_size: int
    flops_per_token: int
    peak_flops: float


def make_plan(config: Config, progress: Progress) -> Plan:
    devices = select_devices(config.parallel)
    mesh = make_mesh(devices, config.parallel.fsdp)
    on_cpu, seq_len = devices[0].platform == "cpu", config.data.seq_len
    dtype = compute_dtype(config.train.precision, devices[0])
    kernels = config.kernels
    execution = Execution(
        dtype=dtype.name,
        attention=choose_attention(
            kernels.attention, devices[0], dtype, config.model, seq_len, config.data.mask_documents
        ),
        experts=choose_experts(kernels.experts, devices[0]),
        loss_chunk=kernels.loss_chunk or (512 if on_cpu else 4096),
    )
    sizes = _micro_batch_sizes(config.train, len(devices))
    remats = {"auto": [False, True], "none": [False], "full": [True]}[config.train.remat]
    if progress.micro_batch_size in sizes:  # however much memory is free today, so that the rounding stays the same
        sizes = [size for size in sizes if size == progress.micro_batch_size]
        remats = [remat for remat in remats if remat == progress.remat] or remats
    elif on_cpu:
        sizes = [size for size in sizes if size * seq_len <= _CPU_MICRO_BATCH_TOKENS] or sizes[-1:]

    models = [Decoder(config.model, dataclasses.replace(execution, remat=remat)) for remat in remats]
    model, size = _first_that_fits(models, sizes, config, mesh.size, _USABLE_MEMORY * free_memory(devices))
    if progress.micro_batch_size not in (None, size):
        log.info(
            "The micro-batch changes from %s to %d rows, which changes the rounding.", progress.micro_batch_size, size
        )
    return Plan(model, mesh, size, training_flops_per_token(model, seq_len), peak_flops(devices, dtype))


def step_bytes(model: Decoder, rows: int, seq_len: int, fsdp: int, accumulates: bool) -> int:
    """An estimate, on the high side, of one device's memory during a step."""
    copies = 3 / fsdp + 1  # the weights and both moments, and whole gradients
    copies += accumulates + (fsdp > 1)  # the running sum of gradients, and the gathered weights
    copies += 0.5 * (model.execution.dtype == "bfloat16")
    return int(4 * copies * count_parameters(model).total) + activation_bytes(model, rows, seq_len)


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
    models: list[Decoder], sizes: list[int], config: Config, devices: int, budget: float
) -> tuple[Decoder, int]:
    for model in models:
        for size in sizes:
            accumulates = size * devices < config.train.batch_size
            needed = step_bytes(model, size, config.data.seq_len, config.parallel.fsdp, accumulates)
            if needed <= budget:
                return model, size
    log.warning(
        "A step may need %.1f GB on each device, and %.1f GB are free. If it runs out of memory, lower --data.seq-len "
        "or --train.micro-batch-size, set --train.remat full, or raise --parallel.fsdp.",
        needed / 1e9,
        budget / _USABLE_MEMORY / 1e9,
    )
    return models[-1], sizes[-1]
