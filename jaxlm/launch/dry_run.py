"""Says what a run comes to: its tokens, its passes over the data, its memory on each device and its hours."""

import contextlib
import dataclasses
import datetime
import logging
import math
from collections.abc import Mapping

import jax
from jaxtyping import PyTree

from jaxlm.config import Config
from jaxlm.console import duration, listing
from jaxlm.errors import UserError
from jaxlm.launch.plan.costs import count_parameters
from jaxlm.launch.plan.data import open_stage_corpus, open_stage_sources
from jaxlm.launch.plan.devices import plan_devices
from jaxlm.launch.plan.stages import assemble_model
from jaxlm.launch.plan.summary import plan_rows
from jaxlm.launch.plan.tokenizer import settle_tokenizer
from jaxlm.launch.request import make_request
from jaxlm.launch.settings.budget import end_at, spend
from jaxlm.launch.settings.resolve import ResolvedRun, resolve
from jaxlm.launch.timing import time_steps
from jaxlm.models.building import build_model
from jaxlm.objectives.base import Objective
from jaxlm.parallel.devices import compiled_bytes, free_memory
from jaxlm.parallel.hosts import connect
from jaxlm.runs.progress import Progress
from jaxlm.training.interrupts import Interrupts
from jaxlm.training.out_of_memory import compile_to_fit
from jaxlm.training.stage import DevicePlan
from jaxlm.training.step import TrainStep

log = logging.getLogger(__name__)

_MOST_BYTES_COUNTED = 200e6


def dry_run(config: Config | None, overrides: Mapping[str, object], timed_steps: int = 0) -> str:
    """Writes to no run folder. Only to time steps does it read weights, or any data but small local files."""
    request = make_request(config, overrides, fresh=config is not None, allow_changes=True)
    parallel = request.asked.parallel
    if parallel.device_count and not parallel.host_count:
        with contextlib.suppress(RuntimeError):  # JAX has started already, with the devices that it has
            jax.config.update("jax_num_cpu_devices", parallel.device_count)
    with connect(parallel):
        resolved, seconds = resolve(request), []
        if timed_steps:
            with Interrupts(parallel.timeout_seconds) as interrupts:
                seconds = time_steps(resolved, interrupts, timed_steps)
            seconds = seconds[:1] * resolved.progress.stage + seconds
        room = free_memory(jax.local_devices()[:1])  # virtual devices stand for machines like this one
        stages = resolved.config.in_each_stage()
        plans = (plan_devices(stage, Progress(), assemble_model(resolved, stage), room) for stage in stages)
        reports = dict.fromkeys(_report(*both, resolved.objective) for both in zip(stages, plans, strict=True))
        length = _describe_length(resolved, seconds)
    return "\n\n".join([*reports, f"Length\n{listing(length)}"])


def _describe_length(resolved: ResolvedRun, seconds: list[float]) -> dict[str, str]:
    config = resolved.config
    if resolved.needs_timing and not seconds:
        return {"time": f"{config.train.minutes:g} minutes. Add --time-steps 5 to learn how many tokens that is."}
    if resolved.needs_timing:
        config = end_at(config, spend(config, 60 * (config.train.minutes or 0), seconds))
    stages, rows = config.in_each_stage(), _count_rows(dataclasses.replace(resolved, config=config))
    lengths = config.lengths
    for index, stage in enumerate(stages):
        if stage.train.epochs and isinstance(rows[index], str):
            return {"passes": f"{stage.train.epochs:g}, and the tokens in each are {rows[index]}"}
        if stage.train.epochs:
            lengths[index] = math.ceil(stage.train.epochs * int(rows[index]) / stage.train.batch_size)
    tokens = sum(steps * stage.step_tokens for steps, stage in zip(lengths, stages, strict=True))
    parameters = count_parameters(build_model(config.model)).total
    passes = [
        count if isinstance(count, str) else f"{steps * stage.train.batch_size / count:,.3g}"
        for steps, stage, count in zip(lengths, stages, rows, strict=True)
    ]
    described = {
        "steps": f"{sum(lengths):,}",
        "tokens": f"{tokens:,}, which is {tokens / parameters:,.3g} for each parameter",
        "passes": ", then ".join(passes),
    }
    if seconds:
        total = sum(steps * each for steps, each in zip(lengths, seconds, strict=False))
        described["time"] = f"{total / 3600:,.3g} hours ({duration(total)}), at {duration(total / sum(lengths))} a step"
    return described


def _count_rows(resolved: ResolvedRun) -> list[int | str]:
    """Those in one pass over each stage's data, or why that is not known."""
    stages = resolved.config.in_each_stage()
    if any(spec.startswith("hf:") or "://" in spec for x in stages for spec in (*x.data.train, *x.data.validation)):
        return ["not counted in a stream"] * len(stages)
    try:
        opened = [one.sources for one in open_stage_sources(resolved, range(len(stages))).values()]
        files = {reading.file for sources in opened for source in sources.train for reading in source.readings}
        if sum(file.size or 0 for file in files) > _MOST_BYTES_COUNTED:
            return ["not counted in so much data, which `jaxlm prepare` does"] * len(stages)
        tokenizer = settle_tokenizer(resolved, opened[0], datetime.date.today())[1]
        rows: list[int | str] = []
        for stage, sources in zip(stages, opened, strict=True):
            corpus = open_stage_corpus(stage, sources, tokenizer, packed=stage.adapter.kind != "prompt")
            corpus.draw_holdout(stage.validation, stage.train.batch_size)
            with corpus:
                rows.append(corpus.epoch_rows())
    except UserError as error:  # the memory is worth knowing before the data is there
        return [f"not counted: {error}"] * len(stages)
    return rows


def _report(config: Config, plan: DevicePlan, objective: Objective | None) -> str:
    log.info("Compiling the step.")
    step, program = compile_to_fit(TrainStep(config, plan, objective), lambda step: step.lower().compile())
    plan, total = step.plan, compiled_bytes(program)

    def share(tree: PyTree) -> int:
        return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(tree))

    state, device = step.shapes, plan.mesh.local_devices[0]
    rows = {"weights": _size(share(state.weights)), "optimizer": _size(share(state.optimizer))}
    rows["working"] = f"{_size(total - share(state))}, for gradients, activations and gathered weights"
    rows["total"] = _size(total)
    if device.platform != "cpu" or plan.mesh.size == 1:
        rows["total"] += f", of {_size(free_memory(plan.mesh.local_devices))} that are free"
    heading = f"Memory per device, as compiled for a {device.device_kind}"
    return "\n".join(["Plan", listing(plan_rows(config, plan)), heading, listing(rows)])


def _size(count: int) -> str:
    return f"{count / 1e9:.2f} GB" if count >= 1e8 else f"{count / 1e6:.3g} MB"
