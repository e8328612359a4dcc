"""Finds the operation that made a step not finite."""

import contextlib
import dataclasses
import logging
import operator
from collections.abc import Iterator
from pathlib import Path

import jax
import jax.numpy as jnp
from jax.experimental import checkify

from jaxlm.data.batch import Batch
from jaxlm.errors import UserError
from jaxlm.launch.plan import Phase
from jaxlm.models.weights import Weights, with_weights
from jaxlm.objectives.language_model import objective
from jaxlm.parallel.mesh import on_one_device
from jaxlm.runs.progress import Progress
from jaxlm.training.monitor import Diverged
from jaxlm.training.step import TrainState

log = logging.getLogger(__name__)


@dataclasses.dataclass
class FindNan:
    """A skipped step leaves the state alone, so its batch can be run again, with every operation checked."""

    phase: Phase
    before: Progress
    name: str = "check"

    def due(self, progress: Progress) -> bool:
        return self.phase.config.debug.nans

    def __call__(self, state: TrainState, progress: Progress) -> None:
        before, self.before = self.before, progress
        if progress.skipped > before.skipped:
            log.info("Looking for what made step %d not finite.", progress.step)
            first, rows = self.phase.position(before), self.phase.plan.micro_batch_size
            batch = self.phase.corpus.batch(first, first + self.phase.config.train.batch_size, self.phase.end)
            batch = batch.seeded(self.phase.config.train.seed, before.step)
            whole = [on_one_device(part, self.phase.plan.mesh) for part in (state.params, state.buffers | state.frozen)]
            parts = (operator.itemgetter(slice(row, row + rows)) for row in range(0, len(batch.tokens), rows))
            faults = (self._fault(whole[0], whole[1], jax.tree.map(part, batch)) for part in parts)
            fault = next(filter(None, faults), "Each gradient is finite, but their sum or its norm overflows.")
            raise Diverged(f"Step {progress.step} is not finite. {fault}")

    def _fault(self, params: Weights, buffers: Weights, batch: Batch) -> str | None:
        def loss(params: Weights) -> jax.Array:
            model = with_weights(self.phase.plan.model, params | buffers)
            return objective(model, batch, self.phase.config.router).loss

        error, gradients = jax.jit(checkify.checkify(jax.grad(loss), checkify.nan_checks))(params)
        largest = max(params, key=lambda name: jnp.nan_to_num(abs(params[name]).max(), nan=jnp.inf))
        weights = f"The largest weight is {abs(params[largest]).max():.3g}, in {largest}."
        if (found := error.get_exception()) is not None:
            frames = [x for x in found.traceback_info.frames if "jaxlm" in Path(x.file_name).parts[-3:-1]]
            inner = frames[: next((i for i, x in enumerate(frames) if x.file_name == __file__), None)]
            places = "".join(f"\n  {x.file_name}, line {x.line_num}, in {x.function_name}" for x in inner)
            return f"The first NaN comes from the operation `{found.prim}`, at:{places}\n{weights}"
        overflown = [name for name, gradient in gradients.items() if not jnp.isfinite(gradient).all()]
        return f"There is no NaN, but the gradient of {overflown[0]} overflows. {weights}" if overflown else None


_WARM_STEPS = 2


@dataclasses.dataclass
class Profile(contextlib.AbstractContextManager):
    folder: Path
    steps: int
    first_step: int
    tracing: bool = False
    name: str = "profile"

    def due(self, progress: Progress) -> bool:
        begins = self.first_step + _WARM_STEPS
        return self.steps > 0 and progress.step >= (begins + self.steps if self.tracing else begins)

    def __call__(self, state: TrainState, progress: Progress) -> None:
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
def explain_out_of_memory(phase: Phase) -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, MemoryError) as error:
        text = str(error)
        if not (isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in text or "out of memory" in text.lower()):
            raise
        config, plan = phase.config, phase.plan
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
