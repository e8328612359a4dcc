"""Compiles the step on shapes alone, and reports what it needs on each device."""

import contextlib
import logging
import math
from collections.abc import Mapping

import jax
from jaxtyping import PyTree

from jaxlm.config import Config
from jaxlm.console import listing
from jaxlm.launch.device_plan import plan_devices
from jaxlm.launch.plan import assemble_model
from jaxlm.launch.request import make_request
from jaxlm.launch.resolve import resolve
from jaxlm.launch.summary import plan_rows
from jaxlm.objectives.base import Objective
from jaxlm.parallel.hosts import connect
from jaxlm.parallel.memory import compiled_bytes, free_memory
from jaxlm.runs.progress import Progress
from jaxlm.training.stage import DevicePlan
from jaxlm.training.step import TrainStep

log = logging.getLogger(__name__)


def dry_run(config: Config | None, overrides: Mapping[str, object]) -> str:
    """Reads no data and no weights, and writes nothing."""
    request = make_request(config, overrides, fresh=config is not None, allow_changes=True)
    parallel = request.asked.parallel
    if parallel.device_count and not parallel.host_count:
        with contextlib.suppress(RuntimeError):  # JAX has started already, with the devices that it has
            jax.config.update("jax_num_cpu_devices", parallel.device_count)
    with connect(parallel):
        resolved = resolve(request)
        room = free_memory(jax.local_devices()[:1])  # virtual devices stand for machines like this one
        stages = resolved.config.in_each_stage()
        plans = (plan_devices(stage, Progress(), assemble_model(resolved, stage), room) for stage in stages)
        reports = dict.fromkeys(_report(*both, resolved.objective) for both in zip(stages, plans, strict=True))
    return "\n\n".join(reports)


def _report(config: Config, plan: DevicePlan, objective: Objective | None) -> str:
    log.info("Compiling the step.")
    step = TrainStep(config, plan, objective)
    total = compiled_bytes(step.lower().compile())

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
