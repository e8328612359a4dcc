"""Looking inside a run: what made a NaN, where the time goes, and what to do when memory runs out."""

import contextlib
import dataclasses
import itertools
import logging
import operator
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import flax
import jax
import jax.numpy as jnp
from jax.experimental import checkify

from jaxlm.data.batch import Batch
from jaxlm.errors import UserError
from jaxlm.models.weights import Weights
from jaxlm.parallel.mesh import copy_to_one_device
from jaxlm.runs.progress import Progress
from jaxlm.training.callbacks import Run
from jaxlm.training.monitor import Diverged
from jaxlm.training.stage import ActiveStage
from jaxlm.training.step import TrainStep

log = logging.getLogger(__name__)

_WARM_STEPS = 2
_LIBRARIES = (*(f"{library.__path__[0]}{os.sep}" for library in (jax, flax)), contextlib.__file__)


@dataclasses.dataclass
class FindNan:
    """A skipped step leaves the state alone, so its batch can be run again, with every operation checked."""

    step: TrainStep
    before: Progress
    rollout: Callable[[Run, Batch], Batch] | None
    name: str = "check"

    def due(self, run: Run) -> bool:
        return run.stage.config.debug.nans

    def __call__(self, run: Run) -> None:
        stage, before, self.before = run.stage, self.before, run.progress
        if run.progress.skipped == before.skipped:
            return
        log.info("Looking for what made step %d not finite.", run.step)
        first, size = stage.position(before), stage.plan.micro_batch_size * stage.config.data.sides
        batch = stage.corpus.batch(first, first + stage.config.train.batch_size, stage.end)
        batch = self.rollout(dataclasses.replace(run, progress=before), batch) if self.rollout else batch
        batch = batch.with_seeds(stage.config.train.seed, before.step)
        weights = copy_to_one_device(run.state.weights, stage.plan.mesh)
        params = {name: weights.pop(name) for name in self.step.trained}
        parts = (operator.itemgetter(slice(row, row + size)) for row in range(0, len(batch.tokens), size))
        faults = (self._find_fault(params, weights, jax.tree.map(part, batch)) for part in parts)
        fault = next(filter(None, faults), "Each gradient is finite, but their sum or its norm overflows.")
        raise Diverged(f"Step {run.step} is not finite. {fault}")

    def _find_fault(self, params: Weights, others: Weights, batch: Batch) -> str | None:
        def loss(params: Weights) -> jax.Array:
            return self.step.loss(params, others, batch)[0]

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


@contextlib.contextmanager
def explain_out_of_memory(stage: ActiveStage) -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, MemoryError) as error:
        text = str(error)
        if not (isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in text or "out of memory" in text.lower()):
            raise
        config, plan = stage.config, stage.plan
        gathers_at_once = config.parallel.fsdp > 1 and not plan.model.execution.gather_by_layer
        remedies = [
            (plan.micro_batch_size > 1, f"--train.micro-batch-size, now {plan.micro_batch_size}: lower it"),
            (not plan.model.execution.remat, "--train.remat full: recomputes each layer in place of keeping it"),
            (plan.model.execution.attention == "reference", "--kernels.attention auto: never holds all the scores"),
            (True, f"--kernels.loss-chunk, now {plan.model.execution.loss_chunk}: lower it"),
            (plan.mesh.size > config.parallel.fsdp, f"--parallel.fsdp {plan.mesh.size}: shares out the weights"),
            (gathers_at_once, "--parallel.fsdp-gather layer: never holds all the weights"),
            (True, f"--data.seq-len, now {config.data.seq_len}, or the model's size: lower it, in a new run"),
        ]
        lines = "".join(f"\n  {remedy}" for applies, remedy in remedies if applies)
        cause = text.partition("\n")[0][:200]
        raise UserError(f"Out of memory ({cause}). These settings need less:{lines}") from error
