"""`jaxlm train --dry-run` plans a run as training does, and reports its memory, tokens, passes and hours."""

import contextlib
import logging
import math
from collections.abc import Mapping, Sequence

import jax
from jaxtyping import PyTree

from jaxlm import hub
from jaxlm.config import Config
from jaxlm.console import duration, listing
from jaxlm.data.readers.files import DataFile
from jaxlm.inference.decoding import count_slots, slot_bytes
from jaxlm.inference.slots import next_power_of_two
from jaxlm.launch.build import check_before_first_step
from jaxlm.launch.costs import count_parameters
from jaxlm.launch.data import open_stage_sources
from jaxlm.launch.devices import plan_devices
from jaxlm.launch.plan import Plan, assemble_model, check_length, check_tokenizer, check_without_data, plan_run
from jaxlm.launch.request import make_request
from jaxlm.launch.resolve import ResolvedRun, resolve
from jaxlm.launch.session import require_usable_folder
from jaxlm.launch.summary import plan_rows
from jaxlm.launch.timing import steps_for_minutes, time_steps
from jaxlm.launch.tokenizer import open_tokenizer, token_settings, trains_tokenizer
from jaxlm.models.building import build_model
from jaxlm.objectives.base import Objective
from jaxlm.parallel.devices import compiled_bytes, free_memory, select_devices, total_memory
from jaxlm.parallel.hosts import connect
from jaxlm.runs.progress import Progress
from jaxlm.training.interrupts import Interrupts
from jaxlm.training.out_of_memory import compile_to_fit
from jaxlm.training.stage import DevicePlan
from jaxlm.training.step import TrainStep
from jaxlm.training.trainer import Trainer

log = logging.getLogger(__name__)

_MAX_DATA_BYTES = 200e6


def dry_run(
    config: Config | None,
    overrides: Mapping[str, object],
    timed_steps: int = 0,
    *,
    fresh: bool = False,
    allow_changes: bool = False,
) -> str:
    """Returns the report, or refuses the command as training would. It touches neither the run folder nor the mirror.

    Unless steps are timed, it reads no weights, and reads the data only if that is local and small.
    """
    request = make_request(config, overrides, fresh=fresh, allow_changes=allow_changes)
    parallel = request.config_with_flags.parallel
    if parallel.device_count and not parallel.host_count:
        with contextlib.suppress(RuntimeError):  # JAX has started already, and keeps the devices that it has
            jax.config.update("jax_num_cpu_devices", parallel.device_count)

    with connect(parallel), contextlib.ExitStack() as stack:
        require_usable_folder(request)
        resolved = resolve(request)
        step_seconds = []
        if timed_steps:
            with Interrupts(parallel.timeout_seconds) as interrupts:
                step_seconds = time_steps(resolved, interrupts, timed_steps)
        needs_timing = resolved.needs_timing and not step_seconds
        if resolved.needs_timing and step_seconds:
            resolved = resolved.with_total_steps(steps_for_minutes(resolved, step_seconds))

        device_memory = _memory_of_virtual_devices(resolved.config)
        why_unread = _why_data_is_not_read(resolved)
        if why_unread:
            config = resolved.config
            stages = _plan_without_data(resolved, device_memory)
            passes = f"not counted {why_unread}"
        else:
            plan = plan_run(resolved, stack, device_memory)
            check_before_first_step(resolved, Trainer(plan.stages, resolved.objective, None))
            config = plan.final_config
            stages = [(stage.config, stage.plan) for stage in plan.stages]
            passes = _describe_passes(plan)

        if needs_timing:
            length = {"time": f"{config.train.minutes:g} minutes. Add --time-steps 5 to learn how many tokens that is."}
        elif resolved.counts_epochs and why_unread:
            length = {"tokens": passes}
        else:
            check_length(resolved, config)
            length = _describe_length(config, passes, step_seconds)
        reports = [_describe_memory(settings, device_plan, resolved.objective) for settings, device_plan in stages]
    return "\n\n".join([*dict.fromkeys(reports), f"Length\n{listing(length)}"])


def _memory_of_virtual_devices(config: Config) -> float | None:
    """Several CPU devices stand for as many machines like this one, so each is given all of the free memory."""
    devices = select_devices(config.parallel)
    if devices[0].platform == "cpu" and len(devices) > 1:
        return free_memory(jax.local_devices()[:1])
    return None


def _why_data_is_not_read(resolved: ResolvedRun) -> str | None:
    """Lists local data, which refuses files that are missing or changed. Returns None if it is small enough to read."""
    first_stage = resolved.progress.stage
    stages = resolved.config.in_each_stage()
    for stage in stages[first_stage:]:
        if any(source.startswith("hf:") or "://" in source for source in (*stage.data.train, *stage.data.validation)):
            return "in a stream"
    files: set[DataFile] = set()
    for opened in open_stage_sources(resolved, range(first_stage, len(stages))).values():
        for source in opened.sources.train:
            files.update(reading.file for reading in source.readings)
    if sum(file.size or 0 for file in files) > _MAX_DATA_BYTES:
        return "in this much data. `jaxlm prepare` counts the tokens."
    return None


def _plan_without_data(resolved: ResolvedRun, device_memory: float | None) -> list[tuple[Config, DevicePlan]]:
    check_without_data(resolved, device_memory)
    if not trains_tokenizer(resolved):
        try:
            tokenizer = open_tokenizer(resolved, None)
        except hub.Unreachable as error:  # a run for a cluster can be sized on a laptop that is offline
            log.warning("The tokenizer is not checked. %s", error)
        else:
            token_settings(resolved, tokenizer)
            check_tokenizer(resolved, tokenizer)
    return [
        (stage, plan_devices(stage, Progress(), assemble_model(resolved, stage), device_memory))
        for stage in resolved.config.in_each_stage()[resolved.progress.stage :]
    ]


def _describe_passes(plan: Plan) -> str:
    passes = []
    for stage in plan.stages:
        rows = (stage.stop_step - stage.start_step) * stage.config.train.batch_size
        passes.append(f"{rows / stage.corpus.epoch_rows():,.3g}")
    return ", then ".join(passes)


def _describe_length(config: Config, passes: str, step_seconds: Sequence[float]) -> dict[str, str]:
    lengths = config.lengths
    tokens = sum(steps * stage.step_tokens for steps, stage in zip(lengths, config.in_each_stage(), strict=True))
    parameters = count_parameters(build_model(config.model)).total
    rows = {
        "steps": f"{sum(lengths):,}",
        "tokens": f"{tokens:,}, which is {tokens / parameters:,.3g} for each parameter",
        "passes": passes,
    }
    if config.data.samples_answers:  # how long the answers will be is not known
        del rows["tokens"]
    if step_seconds:
        total = sum(steps * seconds for steps, seconds in zip(lengths, step_seconds, strict=False))
        rows["time"] = f"{total / 3600:,.3g} hours ({duration(total)}), at {duration(total / sum(lengths))} a step"
    return rows


def _describe_memory(config: Config, plan: DevicePlan, objective: Objective) -> str:
    log.info("Compiling the step.")
    step, program = compile_to_fit(TrainStep(config, plan, objective), lambda step: step.lower().compile())
    plan = step.plan
    state = step.shapes
    total = compiled_bytes(program)
    working = total - _bytes_per_device(state)
    rows = {
        "weights": _format_bytes(_bytes_per_device(state.weights)),
        "optimizer": _format_bytes(_bytes_per_device(state.optimizer)),
        "working": f"{_format_bytes(working)}, for gradients, activations and gathered weights",
        "total": _format_bytes(total),
    }
    device = plan.mesh.local_devices[0]
    if device.platform != "cpu" or plan.mesh.size == 1:
        rows["total"] += f", of {_format_bytes(free_memory(plan.mesh.local_devices))} that are free"
    if config.data.samples_answers:
        sampling = _format_bytes(_estimate_sampling_bytes(config, plan))
        rows["sampling"] = f"about {sampling} on the first device, in place of the working memory"
    heading = f"Memory per device, as compiled for a {device.device_kind}"
    return "\n".join(["Plan", listing(plan_rows(config, plan)), heading, listing(rows)])


def _estimate_sampling_bytes(config: Config, plan: DevicePlan) -> int:
    """Sampling holds a whole copy of the weights in fp32, another in the compute dtype, and its KV cache."""
    model = plan.model
    capacity = min(next_power_of_two(config.row_length), model.context)
    answers = config.train.batch_size * config.objective.group_size
    slots = count_slots(model, capacity, answers, total_memory(plan.mesh.local_devices[0]))
    bytes_per_weight = 4 if plan.precision == "fp32" else 6
    return bytes_per_weight * count_parameters(model).total + slots * slot_bytes(model, capacity)


def _bytes_per_device(tree: PyTree) -> int:
    arrays = jax.tree.leaves(tree)
    return sum(math.prod(array.sharding.shard_shape(array.shape)) * array.dtype.itemsize for array in arrays)


def _format_bytes(count: int) -> str:
    return f"{count / 1e9:.2f} GB" if count >= 1e8 else f"{count / 1e6:.3g} MB"
