"""Runs forward passes on a run's own weights, as they are sharded and stacked, so that nothing has to be copied."""

import weakref
from collections.abc import Callable, Hashable

import jax
from jax.sharding import Mesh
from jaxtyping import PyTree

from jaxlm.data.batch import Batch
from jaxlm.models.base import LanguageModel
from jaxlm.models.weights import Weights, plan_gathering, with_weights
from jaxlm.parallel.fsdp import sum_over_devices
from jaxlm.parallel.mesh import by_rows, from_host
from jaxlm.training.run import Run
from jaxlm.training.stacks import Stacks
from jaxlm.training.stage import DevicePlan
from jaxlm.training.step import compiler_options

# The keys are weak, so that a process which trains many runs does not keep the compiled programs of them all.
_jitted_by_plan: weakref.WeakKeyDictionary[DevicePlan, jax.stages.Wrapped] = weakref.WeakKeyDictionary()


def sum_over_rows(run: Run, batch: Batch, function: Callable[..., PyTree], *settings: Hashable) -> PyTree:
    """Calls `function(*settings, model, rows)` on each device's rows of the batch, and adds up the results.

    Calls with the same function and equal settings share a compiled program.
    """
    plan = run.stage.plan
    rows = jax.tree.map(lambda x: from_host(x, by_rows(plan.mesh)), batch)
    if plan not in _jitted_by_plan:
        _jitted_by_plan[plan] = _jit_for(plan.model, plan.mesh)
    return _jitted_by_plan[plan](run.state.arrays, run.state.stacks, rows, function, settings)


def _jit_for(model: LanguageModel, mesh: Mesh) -> jax.stages.Wrapped:
    gathering = plan_gathering(model, model.execution)

    def sum_over_rows(
        arrays: Weights, stacks: Stacks, batch: Batch, function: Callable[..., PyTree], settings: tuple[Hashable, ...]
    ) -> PyTree:
        def on_each_device(gathered: Weights, rows: Batch) -> tuple[Weights, PyTree]:
            no_gradients: Weights = {}
            with stacks.by_name(gathered) as weights:
                return no_gradients, function(*settings, with_weights(model, weights), rows)

        _, sums = sum_over_devices(on_each_device, arrays, batch, mesh, gathering)
        return sums

    # DPO's reference scores decide the weights, so a deterministic run has to compile this as it does its step.
    options = compiler_options(mesh.devices.flat[0].platform, model.execution.deterministic)
    return jax.jit(sum_over_rows, static_argnames=("function", "settings"), compiler_options=options)
