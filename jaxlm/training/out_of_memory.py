"""Keeps the step within the device's memory, and says which settings need less if it runs out all the same."""

import contextlib
import logging
from collections.abc import Callable, Iterator

import jax

from jaxlm.errors import UserError
from jaxlm.parallel.devices import compiled_bytes
from jaxlm.training.stage import ActiveStage, DevicePlan
from jaxlm.training.step import TrainStep

log = logging.getLogger(__name__)

_USABLE_MEMORY = 0.95  # the allocator loses some to gaps between arrays


def compile_to_fit(
    step: TrainStep, compile: Callable[[TrainStep], jax.stages.Compiled]
) -> tuple[TrainStep, jax.stages.Compiled]:
    """Steps down to smaller plans until the compiled step fits the free memory, or there is none smaller."""
    while True:
        try:
            program = compile(step)
        except jax.errors.JaxRuntimeError as error:  # a TPU's compiler refuses a program that is too large
            if not _is_out_of_memory(error) or step.smaller is None:
                raise
            finding = "The compiler ran out of device memory"
        else:
            if compiled_bytes(program) <= _USABLE_MEMORY * step.plan.free_bytes or step.smaller is None:
                return step, program
            finding = _describe_need(step.plan, program)
        step = step.smaller
        remat = "on" if step.plan.model.execution.remat else "off"
        log.info("%s. Stepping down to a micro-batch of %d, remat %s.", finding, step.plan.micro_batch_size, remat)


def require_fit(plan: DevicePlan, program: jax.stages.Compiled) -> None:
    if compiled_bytes(program) <= plan.free_bytes:
        return
    if not plan.model.execution.on_cpu:
        raise MemoryError(_describe_need(plan, program))
    log.warning("%s, so this machine may swap or end the process.", _describe_need(plan, program))


@contextlib.contextmanager
def explain_out_of_memory(current_stage: Callable[[], ActiveStage]) -> Iterator[None]:
    """The stage is asked for late, since its plan may have stepped down by then."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, MemoryError) as error:
        if not _is_out_of_memory(error):
            raise
        config, plan = current_stage().config, current_stage().plan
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
        cause = str(error).partition("\n")[0][:200]
        raise UserError(f"Out of memory ({cause}). These settings need less:{lines}") from error


def _is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error) or "out of memory" in str(error).lower()


def _describe_need(plan: DevicePlan, program: jax.stages.Compiled) -> str:
    needed, free = compiled_bytes(program) / 1e9, plan.free_bytes / 1e9
    return f"The compiled step needs {needed:.3g} GB, and {free:.3g} GB are free"
