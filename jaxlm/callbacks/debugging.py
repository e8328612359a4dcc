"""The callbacks behind the `debug` settings: a profiler trace, and the search for the operation that made a NaN."""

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
from jaxlm.training.trainer import Trainer, apply_rollout

log = logging.getLogger(__name__)

_WARM_STEPS = 2


@dataclasses.dataclass
class Profile(contextlib.AbstractContextManager):
    """Traces `steps` steps with JAX's profiler, after two that warm up."""

    folder: Path
    steps: int
    first_step: int
    tracing: bool = False
    name: str = "profile"

    def due(self, run: Run) -> bool:
        if not self.steps:
            return False
        start = self.first_step + _WARM_STEPS
        if self.tracing:
            return run.step >= start + self.steps
        return run.step >= start

    def __call__(self, run: Run) -> None:
        if self.tracing:
            self._stop()
        else:
            jax.profiler.start_trace(self.folder, create_perfetto_trace=True)
            self.tracing = True

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if self.tracing:
            self._stop()
        elif self.steps and failure is None:
            log.warning("There is no trace, because the run ended within the %d steps that warm up.", _WARM_STEPS)

    def _stop(self) -> None:
        jax.profiler.stop_trace()
        log.info("The trace is in %s. Open it with xprof, or its perfetto_trace.json.gz in Perfetto.", self.folder)
        self.tracing = False
        self.steps = 0


_LIBRARIES = (jax.__path__[0] + os.sep, flax.__path__[0] + os.sep, contextlib.__file__)
"""Frames in these files are left out of the traceback of a NaN."""


@dataclasses.dataclass
class FindNan:
    """Ends the run at the first skipped step, and names the operation that was not finite.

    A skipped step leaves the state unchanged, so its batch can be run again with every operation checked.
    """

    trainer: Trainer
    before: Progress
    name: str = "check"

    def due(self, run: Run) -> bool:
        return run.stage.config.debug.nans

    def __call__(self, run: Run) -> None:
        before = self.before
        self.before = run.progress
        if run.progress.skipped == before.skipped:
            return
        log.info("Looking for what made step %d not finite.", run.step)
        fault = self._search(run, self._repeat_batch(run, before))
        raise Diverged(f"Step {run.step} is not finite. {fault}")

    def _repeat_batch(self, run: Run, before: Progress) -> Batch:
        stage = run.stage
        position = stage.position(before)
        batch = stage.corpus.batch(position, position + stage.config.train.batch_size, stage.end_row)
        if self.trainer.rollout:
            batch = apply_rollout(self.trainer.rollout, dataclasses.replace(run, progress=before), batch).batch
        return batch.with_seeds(stage.config.train.seed, before.step)

    def _search(self, run: Run, batch: Batch) -> str:
        stage = run.stage
        step = _with_plain_kernels(self.trainer.steps[stage.index])
        run.state = run.state.stacked_as(step.stacks)
        weights = copy_to_one_device(run.state.arrays, stage.plan.mesh)
        params = {name: weights.pop(name) for name in step.trained}
        size = stage.plan.micro_batch_size * stage.config.data.sides
        for row in range(0, len(batch.tokens), size):
            micro_batch = jax.tree.map(operator.itemgetter(slice(row, row + size)), batch)
            fault = _find_fault(step, params, weights, micro_batch)
            if fault:
                return fault
        return "Each gradient is finite, but their sum or its norm overflows."


def _with_plain_kernels(step: TrainStep) -> TrainStep:
    """Replaces fused kernels, which checkify cannot look inside. Remat makes up for the memory that this costs."""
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
    found = error.get_exception()
    if found is not None:
        frames = itertools.takewhile(lambda frame: frame.file_name != __file__, found.traceback_info.frames)
        places = ""
        for frame in frames:
            if not frame.file_name.startswith(_LIBRARIES):
                places += f"\n  {frame.file_name}, line {frame.line_num}, in {frame.function_name}"
        return f"The first NaN comes from the operation `{found.prim}`, at:{places}\n{weights}"
    for name, gradient in gradients.items():
        if not jnp.isfinite(gradient).all():
            return f"There is no NaN, but the gradient of {name} overflows. {weights}"
    return None
