"""Runs forward passes on a run's own weights, as they are sharded and stacked, so that nothing has to be copied."""

import functools
from collections.abc import Callable, Hashable

import jax
from jaxtyping import PyTree

from jaxlm.data.batch import Batch
from jaxlm.models.weights import Weights, plan_gathering, with_weights
from jaxlm.parallel.fsdp import sum_over_devices
from jaxlm.parallel.mesh import by_rows, from_host
from jaxlm.training.run import Run
from jaxlm.training.stacks import Stacks
from jaxlm.training.stage import DevicePlan
from jaxlm.training.step import compiler_options


def sum_over_rows(run: Run, batch: Batch, function: Callable[..., PyTree], *settings: Hashable) -> PyTree:
    """Calls `function(*settings, model, rows)` on each device's rows of the batch, and adds up the results.

    Calls with the same function and equal settings share a compiled program.
    """
    plan = run.stage.plan
    rows = jax.tree.map(lambda x: from_host(x, by_rows(plan.mesh)), batch)
    jitted = _jit_sum(plan.mesh.devices.flat[0].platform, run.stage.config.train.deterministic)
    return jitted(run.state.arrays, run.state.stacks, rows, plan, function, settings)


@functools.cache
def _jit_sum(platform: str, deterministic: bool) -> jax.stages.Wrapped:
    """DPO's reference scores decide the weights, so a deterministic run has to compile this as it does its step."""
    options = compiler_options(platform, deterministic)
    return jax.jit(_sum_over_rows, static_argnames=("plan", "function", "settings"), compiler_options=options)


def _sum_over_rows(
    arrays: Weights,
    stacks: Stacks,
    batch: Batch,
    plan: DevicePlan,
    function: Callable[..., PyTree],
    settings: tuple[Hashable, ...],
) -> PyTree:
    def on_each_device(gathered: Weights, rows: Batch) -> tuple[Weights, PyTree]:
        no_gradients: Weights = {}
        with stacks.by_name(gathered) as weights:
            return no_gradients, function(*settings, with_weights(plan.model, weights), rows)

    gathering = plan_gathering(plan.model, plan.model.execution)
    _, sums = sum_over_devices(on_each_device, arrays, batch, plan.mesh, gathering)
    return sums
