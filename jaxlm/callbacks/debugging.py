"""Traces a few steps with JAX's profiler.

Finds the operation that made a step not finite.
"""

import contextlib
import dataclasses
import itertools
import logging
import operator
import os
from pathlib import Path

import flax
import jax
import jax.numpy as jnp
from jax.experimental import checkify

from jaxlm.data.batch import Batch
from jaxlm.kernels import attention, grouped_matmul
from jaxlm.models.building import with_execution
from jaxlm.models.weights import Weights
from jaxlm.parallel.mesh import copy_to_one_device
from jaxlm.runs.progress import Progress
from jaxlm.training.loss_scale import SMALLEST_SCALE
from jaxlm.training.monitor import Diverged
from jaxlm.training.run import Run
from jaxlm.training.step import TrainStep
from jaxlm.training.trainer import Trainer

log = logging.getLogger(__name__)

_WARM_STEPS = 2


@dataclasses.dataclass
class Profile(contextlib.AbstractContextManager):
    folder: Path
    steps: int
    first_step: int
    tracing: bool = False
    name: str = "profile"

    def due(self, run: Run) -> bool:
        begins = self.first_step + _WARM_STEPS
        return self.steps > 0 and run.step >= (begins + self.steps if self.tracing else begins)

    def __call__(self, run: Run) -> None:
        if self.tracing:
            self.__exit__()
        else:
            jax.profiler.start_trace(self.folder, create_perfetto_trace=True)
            self.tracing = True

    def __exit__(self, *exception: object) -> None:
        if self.tracing:
            jax.profiler.stop_trace()
            log.info("The trace is in %s. Open it with xprof, or its perfetto_trace.json.gz in Perfetto.", self.folder)
        elif self.steps and exception[:1] == (None,):
            log.warning("There is no trace, as the run ended within the %d steps that warm up.", _WARM_STEPS)
        self.tracing, self.steps = False, 0


_LIBRARIES = (*(f"{library.__path__[0]}{os.sep}" for library in (jax, flax)), contextlib.__file__)


@dataclasses.dataclass
class FindNan:
    """A skipped step leaves the state alone, so its batch can be run again, with every operation checked."""

    trainer: Trainer
    before: Progress
    name: str = "check"

    def due(self, run: Run) -> bool:
        return run.stage.config.debug.nans

    def __call__(self, run: Run) -> None:
        stage, before, self.before = run.stage, self.before, run.progress
        if run.progress.skipped == before.skipped:
            return
        step, rollout = _with_plain_kernels(self.trainer.steps[stage.index]), self.trainer.rollout
        log.info("Looking for what made step %d not finite.", run.step)
        first, size = stage.position(before), stage.plan.micro_batch_size * stage.config.data.sides
        batch = stage.corpus.batch(first, first + stage.config.train.batch_size, stage.end)
        batch = rollout(dataclasses.replace(run, progress=before), batch) if rollout else batch
        batch = batch.with_seeds(stage.config.train.seed, before.step)
        weights = copy_to_one_device(run.state.weights, stage.plan.mesh)
        params = {name: weights.pop(name) for name in step.trained}
        parts = (operator.itemgetter(slice(row, row + size)) for row in range(0, len(batch.tokens), size))
        faults = (_find_fault(step, params, weights, jax.tree.map(part, batch)) for part in parts)
        fault = next(filter(None, faults), "Each gradient is finite, but their sum or its norm overflows.")
        raise Diverged(f"Step {run.step} is not finite. {fault}")


def _with_plain_kernels(step: TrainStep) -> TrainStep:
    """No check can look inside a fused kernel. The plain ones need more memory, which remat makes up for."""
    execution = step.plan.model.execution
    if attention.KERNELS[execution.attention].fused:
        execution = dataclasses.replace(execution, attention="blockwise", remat=True)
    if grouped_matmul.KERNELS[execution.experts].fused:
        execution = dataclasses.replace(execution, experts="batched", remat=True)
    return step.with_plan(dataclasses.replace(step.plan, model=with_execution(step.plan.model, execution)))


def _find_fault(step: TrainStep, params: Weights, others: Weights, batch: Batch) -> str | None:
    def loss(params: Weights) -> jax.Array:
        return step.loss(params, others, batch, SMALLEST_SCALE if step.shapes.loss_scale else 1)[0]

    error, gradients = jax.jit(checkify.checkify(jax.grad(loss), checkify.nan_checks))(params)
    largest = max(params, key=lambda name: jnp.nan_to_num(abs(params[name]).max(), nan=jnp.inf))
    weights = f"The largest weight is {abs(params[largest]).max():.3g}, in {largest}."
    if (found := error.get_exception()) is not None:
        frames = itertools.takewhile(lambda x: x.file_name != __file__, found.traceback_info.frames)
        inner = [x for x in frames if not x.file_name.startswith(_LIBRARIES)]
        places = "".join(f"\n  {x.file_name}, line {x.line_num}, in {x.function_name}" for x in inner)
        return f"The first NaN comes from the operation `{found.prim}`, at:{places}\n{weights}"
    overflown = [name for name, gradient in gradients.items() if not jnp.isfinite(gradient).all()]
    return f"There is no NaN, but the gradient of {overflown[0]} overflows. {weights}" if overflown else None
