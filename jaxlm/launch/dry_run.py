"""Compiles the step on shapes alone, and reports what it needs on each device."""

import contextlib
import logging
import math
from collections.abc import Mapping
from typing import Any

import jax

from jaxlm.config import Config, updated
from jaxlm.console import listing
from jaxlm.launch.device_plan import Plan, make_plan
from jaxlm.launch.request import place
from jaxlm.launch.resolve import resolve
from jaxlm.parallel.hosts import connect
from jaxlm.parallel.memory import compiled_bytes, free_memory
from jaxlm.runs.progress import Progress
from jaxlm.training.summary import plan_rows
from jaxlm.training.trainer import arguments_of, step_of

log = logging.getLogger(__name__)


def dry_run(config: Config | None, overrides: Mapping[str, Any]) -> str:
    """Reads no data and no weights, and writes nothing."""
    parallel = updated(config or Config(), overrides).parallel
    if parallel.device_count and not parallel.host_count:
        with contextlib.suppress(RuntimeError):  # JAX has started already, with the devices that it has
            jax.config.update("jax_num_cpu_devices", parallel.device_count)
    with connect(parallel):
        run, overrides = place(config, overrides)
        start = resolve(run, config, overrides, fresh=config is not None, changes=True)
        stages = map(start.config.in_stage, range(len(start.config.all_stages)))
        room = free_memory(jax.local_devices()[:1])  # virtual devices stand for machines like this one
        reports = dict.fromkeys(_report(stage, make_plan(stage, Progress(), start.peers, room)) for stage in stages)
    return "\n\n".join(reports)


def _report(config: Config, plan: Plan) -> str:
    log.info("Compiling the step.")
    arguments = arguments_of(config, plan)
    total = compiled_bytes(step_of(config, plan).lower(*arguments).compile())

    def share(tree: Any) -> int:
        return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(tree))

    state, device = arguments[0], plan.mesh.local_devices[0]
    rows = {"weights": _size(share(state.weights)), "optimizer": _size(share(state.optimizer))}
    rows["working"] = f"{_size(total - share(state))}, for gradients, activations and gathered weights"
    rows["total"] = _size(total)
    if device.platform != "cpu" or plan.mesh.size == 1:
        rows["total"] += f", of {_size(free_memory(plan.mesh.local_devices))} that are free"
    heading = f"Memory per device, as compiled for a {device.device_kind}"
    return "\n".join(["Plan", listing(plan_rows(config, plan)), heading, listing(rows)])


def _size(count: int) -> str:
    return f"{count / 1e9:.2f} GB" if count >= 1e8 else f"{count / 1e6:.3g} MB"
