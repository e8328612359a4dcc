"""Chooses how a config runs on this machine: the mesh, the precision, the kernels and a micro-batch that fits."""

import dataclasses
import itertools
import logging
import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from flax import nnx

from jaxlm.config import Config, ModelConfig, Stage, TrainConfig, updated
from jaxlm.data.corpus import Corpus, empty_batch
from jaxlm.data.packing import GroupPacker, Layout, Packer
from jaxlm.data.tasks.example_rows import ExampleTask
from jaxlm.errors import UserError
from jaxlm.launch.costs import count_parameters, restacking_bytes, step_bytes, training_flops_per_token
from jaxlm.models.base import LanguageModel
from jaxlm.models.building import PlainModel, build_model, freeze, with_execution
from jaxlm.models.execution import Execution, Workload, choose_execution
from jaxlm.objectives import builtin_objective
from jaxlm.objectives.base import INITIAL_MODEL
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
"""On a CPU, a narrower model is faster in fp32: its time goes into work outside the matmuls, to which bf16 adds casts.
`scripts/benchmark.py precision` measures this width."""
_USABLE_MEMORY = 0.88  # the estimate may be a tenth too low
_MIN_SAVING_FOR_LAYER_GATHER = 1 / 3  # the share of a step's memory that gathering by layer has to save
_CPU_MICRO_BATCH_TOKENS = 2048  # matmuls on a CPU gain nothing from more
_PACKED_MICRO_BATCH_TOKENS = 16384  # enough to fill an accelerator
# Each micro-batch has a fixed cost, for launching kernels and adding up gradients. These give it as a number of tokens.
_MICRO_BATCH_OVERHEAD = 2048
_CPU_MICRO_BATCH_OVERHEAD = 48
# Sampled answers are packed into rows at least this wide. A wider row repeats fewer prompts, but has more attention.
_GROUP_WIDTH = 2048
_CPU_GROUP_WIDTH = 512
_LAST_RESORT_LOSS_CHUNK = 512
_MIN_LAYERS_TO_SCAN = 8
# A scan slows a dense model's step on a CPU by about 5%. So it pays only if the run takes less than 20 times as long as
# one compile.
_MAX_COMPILES_TO_SCAN = 20
_MAX_COMPILES_TO_SCAN_ON_ACCELERATORS = 5  # on an H100, a scan costs an estimated 5 to 15%


class _MemorySettings(NamedTuple):
    """The settings that trade speed for memory."""

    micro_batch_size: int
    remat: bool
    scan_layers: bool


def check_devices(config: Config, model: LanguageModel, check_memory: bool) -> None:
    """Refuses a mesh, batch, `train.freeze` or model size that cannot work here, without making a whole plan."""
    devices = select_devices(config.parallel)
    mesh = make_mesh(devices, config.parallel.fsdp)
    if config.train.freeze:
        model = nnx.clone(model)
        freeze(model, config.train.freeze)
    if check_memory:
        _require_room_for(model, mesh.local_devices[0], config.parallel.fsdp)
    _micro_batch_sizes(config.train, len(devices))  # raises if the batch does not divide


def plan_devices(
    config: Config,
    progress: Progress,
    model: LanguageModel | None = None,
    memory: float | None = None,
    own_objective: bool = False,
) -> DevicePlan:
    """Plans the fastest step that is estimated to fit.

    Args:
        config: The settings of one stage.
        progress: A resumed run keeps its precision, micro-batch and remat if it can, so that its rounding is the same.
        model: The model as shapes. By default it is built from the config.
        memory: The bytes to plan for on each device. By default, those that are free.
        own_objective: Whether the loss is the user's function, which gets a row for each answer and labelled text.
    """
    model = nnx.clone(model) if model else build_model(config.model, config.adapter)
    freeze(model, config.train.freeze)
    devices = select_devices(config.parallel)
    mesh = make_mesh(devices, config.parallel.fsdp)
    device = mesh.local_devices[0]
    kernels = config.kernels
    if isinstance(model, PlainModel):  # it never calls jaxlm's attention, so name a kernel without a self-check
        kernels = dataclasses.replace(kernels, attention="blockwise")
    architectures = [member.config for member in (model, *model.ensemble, *model.frozen_models.values())]
    dtype = compute_dtype(choose_precision(config, progress, device, architectures), device)
    packs = _packs_batches(config, model) and not own_objective
    workload = _workload(config, model, packs, device.platform == "cpu")
    flops = _flops_per_token(config, model)
    execution = choose_execution(architectures, [workload], kernels, dtype, device)
    candidates = _list_memory_settings(config, progress, len(devices), execution.on_cpu)
    if config.train.layers == "auto" and _prefers_scan(config, progress, flops, execution, len(devices)):
        candidates.insert(0, candidates[0]._replace(scan_layers=True))  # it needs more memory, so it is given up first
    free = _least_of_hosts(memory or free_memory(mesh.local_devices))
    total = _least_of_hosts(memory or total_memory(device))

    def plan_for(choice: _MemorySettings) -> DevicePlan:
        size = choice.micro_batch_size
        chosen = dataclasses.replace(execution, remat=choice.remat, scan_layers=choice.scan_layers)
        if choice.remat and size == 1 and not kernels.loss_chunk:  # nothing but the logits is left to shrink
            chosen = dataclasses.replace(chosen, loss_chunk=min(chosen.loss_chunk, _LAST_RESORT_LOSS_CHUNK))
        planned, needed = _choose_gathering(model, chosen, workload, size, config)

        def smaller() -> DevicePlan | None:
            slower_plans = map(plan_for, candidates[candidates.index(choice) + 1 :])
            return next((plan for plan in slower_plans if plan.step_bytes < needed), None)

        packer = None
        if packs:
            overhead = _CPU_MICRO_BATCH_OVERHEAD if execution.on_cpu else _MICRO_BATCH_OVERHEAD
            layouts = (Layout(size, workload.time),)
            kind = GroupPacker if config.data.samples_answers else Packer
            packer = kind(config.rows_per_record, mesh.size, workload.time, layouts, model.sharing_limit, overhead)
        return DevicePlan(planned, mesh, size, flops, needed, free, smaller, kernels, packer)

    previous = _find_previous_settings(candidates, progress)
    if previous:
        plan = plan_for(previous)
        if plan.step_bytes <= total:  # however much of that is free today
            return plan
    for plan in map(plan_for, candidates):  # if none fits, the last is kept, since the estimate may be too high
        if plan.step_bytes + restacking_bytes(plan.model, config.parallel.fsdp) <= _USABLE_MEMORY * free:
            break
    if progress.micro_batch_size not in (None, plan.micro_batch_size):
        log.info(
            "The micro-batch changes from %d to %d rows, which changes the rounding.",
            progress.micro_batch_size,
            plan.micro_batch_size,
        )
    return plan


def fit_to_devices(config: Config, flags: Collection[str]) -> Config:
    """Lowers the stored device count, FSDP degree and micro-batch until they fit this machine. Flags are left alone."""
    parallel = config.parallel
    available = len(select_devices(dataclasses.replace(parallel, device_count=None)))
    devices = min(parallel.device_count or available, available)
    candidates = {
        "parallel.device_count": (parallel.device_count, devices),
        "parallel.fsdp": (parallel.fsdp, math.gcd(parallel.fsdp, devices)),
        "train.micro_batch_size": (config.train.micro_batch_size, _fit_micro_batch(config.train, devices)),
    }
    changes = {}
    for name, (old, new) in candidates.items():
        if old not in (None, new) and name not in flags:
            log.info("%s becomes %d, to fit %d device(s).", name, new, devices)
            changes[name] = new
    if changes:
        config = updated(config, changes)
    stages = tuple(_fit_stage(config, index, devices, flags) for index in range(len(config.stages)))
    return config if stages == config.stages else updated(config, {"stages": stages})


def _fit_stage(config: Config, index: int, devices: int, flags: Collection[str]) -> Stage:
    name = "train.micro_batch_size"
    stage = config.stages[index]
    train = config.in_stage(index).train
    size = _fit_micro_batch(train, devices)
    is_from_flag = name in flags and name not in stage.settings
    if size == train.micro_batch_size or is_from_flag:
        return stage
    log.info("%s becomes %d in stage %d, to fit %d device(s).", name, size, index + 1, devices)
    return dataclasses.replace(stage, settings=stage.settings | {name: size})


def _fit_micro_batch(train: TrainConfig, devices: int) -> int | None:
    if train.micro_batch_size is None:
        return None
    return math.gcd(train.micro_batch_size, train.batch_size // devices)


def _flops_per_token(config: Config, model: LanguageModel) -> int:
    flops = training_flops_per_token(model, config.row_length)
    if INITIAL_MODEL in builtin_objective(config.objective).frozen_models and not model.frozen_models:
        # The base under the adapter stands in for the initial model, and makes one more forward pass.
        flops += training_flops_per_token(build_model(config.model), config.row_length) // 3
    return flops


def _find_previous_settings(candidates: Sequence[_MemorySettings], progress: Progress) -> _MemorySettings | None:
    """The candidate that a resumed run has used so far, or else one with the same micro-batch."""
    same_size = [choice for choice in candidates if choice.micro_batch_size == progress.micro_batch_size]
    for choice in same_size:
        if choice.remat == bool(progress.remat):
            return choice
    return same_size[0] if same_size else None


def _require_room_for(model: LanguageModel, device: Device, fsdp: int) -> None:
    """Refuses a model whose weights and gradients alone exceed the device's memory."""
    counts = count_parameters(model)
    # A lower bound: 2 bytes for a frozen weight, and 8 for a trained one with its gradient, both in fp32.
    least = (2 * counts.total + 6 * counts.trained) / fsdp
    memory = total_memory(device)
    if least > memory:
        raise UserError(
            f"The model has {counts.total:,} parameters. Training them takes over {least / 1e9:,.0f} GB on each "
            f"device, and the {device.device_kind} has {memory / 1e9:.0f} GB. "
            "Check its sizes, or raise --parallel.fsdp."
        )


def _packs_batches(config: Config, model: LanguageModel) -> bool:
    has_loss_by_row = bool(config.model.expert_layers and config.router.balance_loss)  # packing would change it
    return config.data.packs_batches and model.takes_branches and not has_loss_by_row


def _workload(config: Config, model: LanguageModel, packs: bool, on_cpu: bool) -> Workload:
    data = config.data
    time = config.rows_per_record * config.row_length if packs else config.row_length + model.prompt_length
    if packs and data.samples_answers:
        time = min(time, max(config.row_length, 2 * data.seq_len, _CPU_GROUP_WIDTH if on_cpu else _GROUP_WIDTH))
    row = empty_batch(data, config.model.causal, packed=model.separates_documents)
    return Workload(
        time=time,
        masked=packs or row.segment_ids is not None,
        deterministic=config.train.deterministic,
        branched=packs and config.rows_per_record > 1,
        sparse_targets=data.task != "text",
    )


def _prefers_scan(config: Config, progress: Progress, flops_per_token: int, execution: Execution, devices: int) -> bool:
    """A new run scans its layers if it is so short that compiling would be much of its time."""
    if progress.scans_layers is not None or not progress.before_first_step:
        return bool(progress.scans_layers)
    if config.train.minutes or config.model.num_hidden_layers < _MIN_LAYERS_TO_SCAN:
        return False
    flops_per_device = config.train.steps * config.step_tokens * flops_per_token / devices
    max_compiles = _MAX_COMPILES_TO_SCAN if execution.on_cpu else _MAX_COMPILES_TO_SCAN_ON_ACCELERATORS
    return flops_per_device < max_compiles * _compile_flops(execution.on_cpu)


def tune_packer(plan: DevicePlan, config: Config, corpus: Corpus) -> Packer | None:
    """Returns the plan's packer with layouts for the lengths of this data."""
    if plan.packer is None or config.data.samples_answers:  # the lengths of sampled answers are not known yet
        return plan.packer
    assert isinstance(corpus.task, ExampleTask)
    # The layouts do not depend on the free memory, so a resume gets the same. The step splits one that is too large.
    max_tokens = _CPU_MICRO_BATCH_TOKENS if plan.model.execution.on_cpu else _PACKED_MICRO_BATCH_TOKENS
    compile_cost = _compile_flops(plan.model.execution.on_cpu) / plan.flops_per_token
    return plan.packer.tuned(
        corpus.task.estimate_packed_lengths(plan.packer.sharing_limit),
        config.train.batch_size,
        max_tokens,
        compile_cost,
    )


def _compile_flops(on_cpu: bool) -> float:
    """Roughly the work that a device could do while a step compiles: ten seconds of a CPU, or a minute of a GPU."""
    return 1.5e12 if on_cpu else 2e15


def _least_of_hosts(count: float) -> float:
    """The smallest of the hosts' byte counts, so that all make the same plan. They exchange 32-bit counts of KiB."""
    return 1024 * min(gather(min(int(count / 1024), 2**31 - 1)))


def _list_memory_settings(config: Config, progress: Progress, devices: int, on_cpu: bool) -> list[_MemorySettings]:
    """The combinations that the config allows, with the fastest first."""
    sizes = _micro_batch_sizes(config.train, devices)
    if on_cpu:
        largest = _CPU_MICRO_BATCH_TOKENS // (config.data.sides * config.row_length)
        if config.data.samples_answers and config.data.pack:
            largest = 1  # an empty row is skipped only if it is a whole micro-batch
        useful = [size for size in sizes if size <= largest or size == progress.micro_batch_size]
        sizes = useful or sizes[-1:]
    remats = {"auto": [False, True], "none": [False], "full": [True]}[config.train.remat]
    return [
        _MemorySettings(size, remat, config.train.layers == "scan") for remat, size in itertools.product(remats, sizes)
    ]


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
    model: LanguageModel, execution: Execution, workload: Workload, size: int, config: Config
) -> tuple[LanguageModel, int]:
    """Chooses when FSDP gathers the weights. Returns the model with its execution, and the step's estimated bytes.

    Gathering by layer moves the weights in every micro-batch, so it has to save a good part of the memory.
    The choice does not depend on what is free, so a resume makes it again and gets the same bits.
    """
    parallel = config.parallel
    rows = size if workload.branched else size * config.data.sides

    def candidate(by_layer: bool) -> tuple[LanguageModel, int]:
        planned = with_execution(model, dataclasses.replace(execution, gather_by_layer=by_layer))
        sums_gradients = size < config.train.batch_size  # over several micro-batches, or over several devices
        return planned, step_bytes(planned, rows, workload, parallel.fsdp, sums_gradients)

    if isinstance(model, PlainModel):
        if parallel.fsdp_gather == "layer":
            raise UserError("parallel.fsdp_gather layer needs a model made from jaxlm.nn.Decoder. Use auto or step.")
        return candidate(by_layer=False)
    if parallel.fsdp == 1 or parallel.fsdp_gather == "step":
        return candidate(by_layer=False)
    if parallel.fsdp_gather == "layer":
        return candidate(by_layer=True)
    by_step, by_step_bytes = candidate(by_layer=False)
    by_layer, by_layer_bytes = candidate(by_layer=True)
    if by_layer_bytes <= (1 - _MIN_SAVING_FOR_LAYER_GATHER) * by_step_bytes:
        return by_layer, by_layer_bytes
    return by_step, by_step_bytes


def choose_precision(config: Config, progress: Progress, device: Device, models: Sequence[ModelConfig]) -> str:
    """Under `auto`, a resumed run keeps its precision, and a new run takes the fastest that suits all these models."""
    native = all(gather(int(has_bf16(device))))  # every host takes part, whatever its settings
    if config.train.precision != "auto":
        return config.train.precision
    on_cpu = device.platform == "cpu"
    if on_cpu:
        suits_bf16 = not any(model.family.suffers_in_bf16 for model in models)
        fastest = "bf16" if native and suits_bf16 and config.model.hidden_size >= CPU_BF16_WIDTH else "fp32"
    else:
        fastest = accelerator_precision(device, native, models)
    so_far = progress.precision
    if so_far is None and on_cpu and not progress.before_first_step:  # format version 1 does not record it
        so_far = "fp32"
    if so_far in (None, fastest):
        return fastest
    if so_far == "bf16" and not native and not on_cpu:
        log.info("The run has been in bf16, which the %s lacks, so it continues in %s.", device.device_kind, fastest)
        return fastest
    log.info("The run continues in %s, as it began. A new run here would use --train.precision %s.", so_far, fastest)
    return so_far
