"""How a config runs on this machine: the mesh, the precision, the kernels and a micro-batch that fits."""

import dataclasses
import logging
import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from flax import nnx

from jaxlm.config import Config, ModelConfig, Stage, TrainConfig, updated
from jaxlm.data.corpus import empty_batch
from jaxlm.errors import UserError
from jaxlm.launch.plan.costs import count_parameters, step_bytes, training_flops_per_token
from jaxlm.models.base import LanguageModel
from jaxlm.models.building import PlainModel, build_model, freeze, with_execution
from jaxlm.models.execution import Execution, Workload, choose_execution
from jaxlm.parallel.devices import (
    Device,
    accelerator_precision,
    compute_dtype,
    free_memory,
    has_bf16,
    select_devices,
    total_memory,
)
from jaxlm.parallel.hosts import gather
from jaxlm.parallel.mesh import make_mesh
from jaxlm.runs.progress import Progress
from jaxlm.training.stage import DevicePlan

log = logging.getLogger(__name__)


CPU_BF16_WIDTH = 256
"""A narrow model spends its time outside the matmuls, where bf16 adds casts. `benchmark.py precision` shows where."""
_USABLE_MEMORY = 0.88  # the estimate may be a tenth too low
_SAVING_WORTH_GATHERING = 1 / 3
_CPU_MICRO_BATCH_TOKENS = 2048  # matmuls on a CPU gain nothing from more


class _Footprint(NamedTuple):
    """The settings that trade speed for memory."""

    micro_batch_size: int
    remat: bool


def plan_devices(
    config: Config, progress: Progress, model: LanguageModel | None = None, room: float | None = None
) -> DevicePlan:
    """`model` is the config's own by default. `room` is the bytes to plan for on each device, if not those free."""
    model = nnx.clone(model) if model else build_model(config.model, config.adapter)
    freeze(model, config.train.freeze)
    devices = select_devices(config.parallel)
    mesh = make_mesh(devices, config.parallel.fsdp)
    device = mesh.local_devices[0]
    if room is None:
        _require_room_for(model, device, config.parallel.fsdp)
    kernels = config.kernels
    if isinstance(model, PlainModel):  # it has attention of its own
        kernels = dataclasses.replace(kernels, attention="blockwise")
    members = [member.config for member in (model, *model.ensemble, *model.frozen_models.values())]
    dtype = compute_dtype(choose_precision(config, progress, device, members), device)
    execution = choose_execution(members, [_workload(config, model)], kernels, dtype, device)
    footprints = _list_footprints(config, progress, len(devices), execution.on_cpu)
    free = _least_of_hosts(room or free_memory(mesh.local_devices))
    total = _least_of_hosts(room or total_memory(device))
    flops = training_flops_per_token(model, config.data.seq_len)
    if config.objective.kind == "dpo" and not model.frozen_models:  # the base runs once more, as the reference
        flops += training_flops_per_token(build_model(config.model), config.data.seq_len) // 3

    def plan_for(footprint: _Footprint) -> DevicePlan:
        size = footprint.micro_batch_size
        planned, needed = _choose_gathering(model, dataclasses.replace(execution, remat=footprint.remat), size, config)

        def smaller() -> DevicePlan | None:
            later = map(plan_for, footprints[footprints.index(footprint) + 1 :])
            return next((plan for plan in later if plan.step_bytes < needed), None)

        return DevicePlan(planned, mesh, size, flops, needed, free, smaller, kernels)

    # A resume tries what it had, however much is free today, so that its rounding stays the same.
    had = _Footprint(progress.micro_batch_size or 0, bool(progress.remat))
    same_size = [footprint for footprint in footprints if footprint.micro_batch_size == had.micro_batch_size]
    if same_size and (plan := plan_for(had if had in footprints else same_size[0])).step_bytes <= total:
        return plan
    for plan in map(plan_for, footprints):
        if plan.step_bytes <= _USABLE_MEMORY * free:
            break
    if progress.micro_batch_size not in (None, plan.micro_batch_size):
        log.info(
            "The micro-batch changes from %d to %d rows, which changes the rounding.",
            progress.micro_batch_size,
            plan.micro_batch_size,
        )
    return plan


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


def _workload(config: Config, model: LanguageModel) -> Workload:
    row = empty_batch(config.data, config.model.causal, packed=model.separates_documents)
    time = config.data.seq_len + model.prompt_length
    return Workload(time, masked=row.segment_ids is not None, deterministic=config.train.deterministic)


def _least_of_hosts(count: float) -> float:
    """All hosts must come to the same plan. They exchange 32-bit numbers, so this counts in units of 1,024."""
    return 1024 * min(gather(min(int(count / 1024), 2**31 - 1)))


def _list_footprints(config: Config, progress: Progress, devices: int, on_cpu: bool) -> list[_Footprint]:
    """Those that the settings allow, fastest first."""
    sizes = _micro_batch_sizes(config.train, devices)
    if on_cpu:
        useful = _CPU_MICRO_BATCH_TOKENS // (config.data.sides * config.data.seq_len)
        sizes = [size for size in sizes if size <= useful or size == progress.micro_batch_size] or sizes[-1:]
    remats = {"auto": [False, True], "none": [False], "full": [True]}[config.train.remat]
    return [_Footprint(size, remat) for remat in remats for size in sizes]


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


def _choose_gathering(
    model: LanguageModel, execution: Execution, size: int, config: Config
) -> tuple[LanguageModel, int]:
    """The model with its execution, and an estimate of the step's bytes.

    Gathering by layer moves the weights in every micro-batch, so it has to save a good part of the memory.
    The choice does not depend on what is free, so a resume makes it again and gets the same bits.
    """
    parallel, workload = config.parallel, _workload(config, model)

    def candidate(by_layer: bool) -> tuple[LanguageModel, int]:
        planned = with_execution(model, dataclasses.replace(execution, gather_by_layer=by_layer))
        summed = size < config.train.batch_size
        return planned, step_bytes(planned, size * config.data.sides, workload, parallel.fsdp, summed)

    if isinstance(model, PlainModel):
        if parallel.fsdp_gather == "layer":
            raise UserError("parallel.fsdp_gather layer needs a model made from jaxlm.nn.Decoder. Use auto or step.")
        return candidate(False)
    if parallel.fsdp == 1 or parallel.fsdp_gather != "auto":
        return candidate(parallel.fsdp > 1 and parallel.fsdp_gather == "layer")
    at_once, by_layer = candidate(False), candidate(True)
    return by_layer if by_layer[1] <= (1 - _SAVING_WORTH_GATHERING) * at_once[1] else at_once


def choose_precision(config: Config, progress: Progress, device: Device, models: Sequence[ModelConfig]) -> str:
    """The one that is set, or else the one that the run has had so far, or else the fastest for all these models."""
    native = all(gather(int(has_bf16(device))))  # every host takes part, whatever its settings
    if config.train.precision != "auto":
        return config.train.precision
    on_cpu = device.platform == "cpu"
    if on_cpu:
        fastest = "bf16" if native and config.model.hidden_size >= CPU_BF16_WIDTH else "fp32"
    else:
        fastest = accelerator_precision(native, models)
    so_far = progress.precision
    if so_far is None and on_cpu and not progress.untouched:  # jaxlm 0.1 kept no record, and took fp32 on every CPU
        so_far = "fp32"
    if so_far in (None, fastest):
        return fastest
    if so_far == "bf16" and not native and not on_cpu:
        log.info("The run has been in bf16, which the %s lacks, so it goes on in %s.", device.device_kind, fastest)
        return fastest
    log.info("The run goes on in %s, as it began. A new one here would take --train.precision %s.", so_far, fastest)
    return so_far
