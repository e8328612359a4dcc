"""How a config runs on this machine: the mesh, the precision, the kernels and a micro-batch that fits."""

import dataclasses
import logging
import math
from collections.abc import Collection, Iterable
from typing import NamedTuple

from flax import nnx

from jaxlm.config import Config, Stage, TrainConfig, updated
from jaxlm.errors import UserError
from jaxlm.launch.plan.costs import count_parameters, step_bytes, training_flops_per_token
from jaxlm.launch.plan.kernels import choose_attention
from jaxlm.models.base import LanguageModel
from jaxlm.models.building import build_model, freeze, with_execution
from jaxlm.models.decoder import Decoder
from jaxlm.models.execution import Execution, choose_experts
from jaxlm.models.own import PlainModel
from jaxlm.parallel.devices import Device, compute_dtype, has_bf16, select_devices
from jaxlm.parallel.hosts import gather
from jaxlm.parallel.memory import free_memory, total_memory
from jaxlm.parallel.mesh import make_mesh
from jaxlm.runs.progress import Progress
from jaxlm.training.stage import DevicePlan

log = logging.getLogger(__name__)


CPU_BF16_WIDTH = 256
"""A narrow model spends its time outside the matmuls, where bf16 adds casts. `benchmark.py precision` shows where."""
_USABLE_MEMORY = 0.88  # the estimate may be a tenth too low
_SAVING_WORTH_GATHERING = 1 / 3
_CPU_MICRO_BATCH_TOKENS = 2048  # matmuls on a CPU gain nothing from more


class _Candidate(NamedTuple):
    model: LanguageModel
    micro_batch_size: int
    bytes: int


def plan_devices(
    config: Config, progress: Progress, model: LanguageModel | None = None, room: int | None = None
) -> DevicePlan:
    """`model` is the config's own by default. `room` is the bytes to plan for on each device, if not those free."""
    model = nnx.clone(model) if model else build_model(config.model, config.adapter)
    freeze(model, config.train.freeze)
    devices = select_devices(config.parallel)
    mesh = make_mesh(devices, config.parallel.fsdp)
    if room is None:
        _require_room_for(model, mesh.local_devices[0], config.parallel.fsdp)
    execution, seq_len = _choose_execution(config, progress, model, mesh.local_devices[0]), config.data.seq_len
    sizes = _micro_batch_sizes(config.train, len(devices))
    remats = {"auto": [False, True], "none": [False], "full": [True]}[config.train.remat]
    if progress.micro_batch_size in sizes:  # however much memory is free today, so that the rounding stays the same
        sizes = [size for size in sizes if size == progress.micro_batch_size]
        remats = [remat for remat in remats if remat == progress.remat] or remats
    elif execution.on_cpu:
        sizes = [size for size in sizes if size * config.data.sides * seq_len <= _CPU_MICRO_BATCH_TOKENS] or sizes[-1:]

    megabytes = int((room or free_memory(mesh.local_devices)) / 1e6)
    free = 1e6 * min(gather(megabytes))  # all hosts must come to the same plan
    executions = [dataclasses.replace(execution, remat=remat) for remat in remats]
    candidates = (_choose_gathering(model, one, size, config) for one in executions for size in sizes)
    model, size, needed = _first_that_fits(candidates, free)
    if progress.micro_batch_size not in (None, size):
        log.info(
            "The micro-batch changes from %s to %d rows, which changes the rounding.", progress.micro_batch_size, size
        )
    flops = training_flops_per_token(model, seq_len)
    if config.objective.kind == "dpo" and not model.frozen_models:  # the base runs once more, as the reference
        flops += training_flops_per_token(build_model(config.model), seq_len) // 3
    return DevicePlan(model, mesh, size, flops, needed)


def fit_to_devices(config: Config, typed: Collection[str]) -> Config:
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
    config = updated(config, changes)
    stages = [_fit_stage(config, index, count, typed) for index in range(len(config.stages))]
    return updated(config, {"stages": stages})


def _fit_stage(config: Config, index: int, devices: int, typed: Collection[str]) -> Stage:
    stage, train, name = config.stages[index], config.in_stage(index).train, "train.micro_batch_size"
    fitting = train.micro_batch_size and math.gcd(train.micro_batch_size, train.batch_size // devices)
    if fitting == train.micro_batch_size or (name in typed and name not in stage.settings):
        return stage
    log.info("%s becomes %d in stage %d, to fit %d device(s).", name, fitting, index + 1, devices)
    return dataclasses.replace(stage, settings=stage.settings | {name: fitting})


def _require_room_for(model: LanguageModel, device: Device, fsdp: int) -> None:
    """Counts only what no setting can save: the weights, and the gradients of those that are trained."""
    counts = count_parameters(model)
    least, memory = (2 * counts.total + 6 * counts.trained) / fsdp, total_memory(device)
    if least > memory:
        raise UserError(
            f"The model has {counts.total:,} parameters. Training them takes over {least / 1e9:,.0f} GB on each "
            f"device, and the {device.device_kind} has {memory / 1e9:.0f} GB. "
            "Check its sizes, or raise --parallel.fsdp."
        )


def _choose_execution(config: Config, progress: Progress, model: LanguageModel, device: Device) -> Execution:
    dtype, kernels = compute_dtype(choose_precision(config, progress, device), device), config.kernels
    # A fused kernel is checked on one model's heads, and BERT and a plain module have attention of their own.
    heads = {
        (
            x.config.num_attention_heads,
            x.config.kv_heads,
            x.config.head_size,
            x.config.value_size,
            x.config.sliding_window,
        )
        for x in (model, *model.ensemble, *model.frozen_models.values())
    }
    fusable = isinstance(model, Decoder) and len(heads) == 1
    wanted = "blockwise" if kernels.attention == "auto" and not fusable else kernels.attention
    time = config.data.seq_len + config.adapter.prompt_length
    masked = config.data.mask_documents or (config.data.task == "chat" and config.data.pack)
    on_cpu = device.platform == "cpu"
    return Execution(
        dtype=dtype.name,
        attention=choose_attention(wanted, device, dtype, config.model, time, masked, config.train.deterministic),
        experts=choose_experts(kernels.experts, device, config.model),
        loss_chunk=kernels.loss_chunk or (512 if on_cpu else 8192 if config.model.vocab_size <= 2**17 else 4096),
        on_cpu=on_cpu,
    )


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


def _choose_gathering(model: LanguageModel, execution: Execution, size: int, config: Config) -> _Candidate:
    """Gathering by layer moves the weights in every micro-batch, so it has to save a good part of the memory.

    The choice does not depend on what is free, so a resume makes it again and gets the same bits.
    """
    parallel = config.parallel

    def candidate(by_layer: bool) -> _Candidate:
        planned = with_execution(model, dataclasses.replace(execution, gather_by_layer=by_layer))
        summed = size < config.train.batch_size
        rows = size * config.data.sides
        return _Candidate(planned, size, step_bytes(planned, rows, config.data.seq_len, parallel.fsdp, summed))

    if isinstance(model, PlainModel):
        if parallel.fsdp_gather == "layer":
            raise UserError("parallel.fsdp_gather layer needs a model made from jaxlm.nn.Decoder. Use auto or step.")
        return candidate(False)
    if parallel.fsdp == 1 or parallel.fsdp_gather != "auto":
        return candidate(parallel.fsdp > 1 and parallel.fsdp_gather == "layer")
    at_once, by_layer = candidate(False), candidate(True)
    return by_layer if by_layer.bytes <= (1 - _SAVING_WORTH_GATHERING) * at_once.bytes else at_once


def _first_that_fits(candidates: Iterable[_Candidate], free: float) -> _Candidate:
    for candidate in candidates:
        if candidate.bytes <= _USABLE_MEMORY * free:
            return candidate
    log.warning(
        "A step may need %.1f GB on each device, and %.1f GB are free. If it runs out of memory, lower --data.seq-len "
        "or --train.micro-batch-size, set --train.remat full, or raise --parallel.fsdp.",
        candidate.bytes / 1e9,
        free / 1e9,
    )
    return candidate


def choose_precision(config: Config, progress: Progress, device: Device) -> str:
    """fp32 or bf16: the one that is set, or else the one that the run has had so far, or else the faster."""
    native = all(gather(int(has_bf16(device))))  # every host takes part, whatever its settings
    if config.train.precision != "auto":
        return config.train.precision
    on_cpu = device.platform == "cpu"
    faster = "bf16" if native and (not on_cpu or config.model.hidden_size >= CPU_BF16_WIDTH) else "fp32"
    so_far = progress.precision
    if so_far is None and on_cpu and not progress.untouched:  # jaxlm 0.1 kept no record, and took fp32 on every CPU
        so_far = "fp32"
    if so_far in (None, faster):
        return faster
    if so_far == "bf16" and not native and not on_cpu:
        log.warning("The run has been in bf16, which the %s lacks, so it goes on in fp32.", device.device_kind)
        return "fp32"
    log.info("The run goes on in %s, as it began. A new one here would take --train.precision %s.", so_far, faster)
    return so_far
