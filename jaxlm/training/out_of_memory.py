"""Keeps the step within the device's memory. If memory runs out anyway, the error lists the settings to change."""

import contextlib
import logging
from collections.abc import Callable, Iterator

import jax

from jaxlm.config import Config
from jaxlm.errors import UserError
from jaxlm.parallel.devices import compiled_bytes
from jaxlm.training.stage import ActiveStage, DevicePlan
from jaxlm.training.step import TrainStep

log = logging.getLogger(__name__)

_USABLE_FRACTION = 0.95  # of the free memory. The allocator loses the rest to fragmentation.


def compile_to_fit(
    step: TrainStep, compile: Callable[[TrainStep], jax.stages.Compiled]
) -> tuple[TrainStep, jax.stages.Compiled]:
    """Compiles the step. If it needs more than the free memory, tries again with a smaller micro-batch or with remat.

    Returns the first step that fits, or else the smallest one, together with its compiled program.
    """
    while True:
        try:
            program = compile(step)
        except jax.errors.JaxRuntimeError as error:  # a TPU's compiler refuses a program that is too large
            if not _is_out_of_memory(error) or step.smaller is None:
                raise
            problem = "The compiler ran out of device memory"
        else:
            fits = compiled_bytes(program) <= _USABLE_FRACTION * step.plan.free_bytes
            if fits or step.smaller is None:
                return step, program
            problem = _describe_shortage(step.plan, program)
        step = step.smaller
        remat = "on" if step.plan.model.execution.remat else "off"
        log.info("%s. Stepping down to a micro-batch of %d, remat %s.", problem, step.plan.micro_batch_size, remat)


def require_enough_memory(plan: DevicePlan, program: jax.stages.Compiled) -> None:
    """Raises `MemoryError` if the program needs more than the free memory. A CPU can swap, so there it only warns."""
    if compiled_bytes(program) <= plan.free_bytes:
        return
    if not plan.model.execution.on_cpu:
        raise MemoryError(_describe_shortage(plan, program))
    log.warning("%s, so this machine may swap or kill the process.", _describe_shortage(plan, program))


@contextlib.contextmanager
def explain_out_of_memory(current_stage: Callable[[], ActiveStage]) -> Iterator[None]:
    """Turns an out-of-memory error in the block into a `UserError` that lists the settings that save memory.

    `current_stage` is a function, because `compile_to_fit` may change the stage's plan inside the block.
    """
    try:
        yield
    except (jax.errors.JaxRuntimeError, MemoryError) as error:
        if not _is_out_of_memory(error):
            raise
        stage = current_stage()
        remedies = "\n  ".join(_list_remedies(stage.config, stage.plan))
        first_line = str(error).partition("\n")[0][:200]
        raise UserError(f"Out of memory ({first_line}). These changes save memory:\n  {remedies}") from error


def _list_remedies(config: Config, plan: DevicePlan) -> list[str]:
    execution = plan.model.execution
    remedies = []
    if plan.micro_batch_size > 1:
        remedies.append(f"--train.micro-batch-size, now {plan.micro_batch_size}: lower it")
    if not execution.remat:
        remedies.append("--train.remat full: recomputes each layer's activations instead of storing them")
    if execution.scan_layers:
        remedies.append("--train.layers unroll: does not hold a stacked copy of the weights")
    if execution.attention == "reference":
        remedies.append("--kernels.attention auto: does not store the whole attention matrix")
    remedies.append(f"--kernels.loss-chunk, now {execution.loss_chunk}: lower it")
    if config.parallel.fsdp < plan.mesh.size:
        remedies.append(f"--parallel.fsdp {plan.mesh.size}: shards the weights over all devices")
    if config.parallel.fsdp > 1 and not execution.gather_by_layer:
        remedies.append("--parallel.fsdp-gather layer: gathers one layer's weights at a time")
    remedies.append(f"--data.seq-len, now {config.data.seq_len}, or the model's size: lower it, in a new run")
    return remedies


def _is_out_of_memory(error: Exception) -> bool:
    if isinstance(error, MemoryError):
        return True
    return "RESOURCE_EXHAUSTED" in str(error) or "out of memory" in str(error).lower()


def _describe_shortage(plan: DevicePlan, program: jax.stages.Compiled) -> str:
    return (
        f"The compiled step needs {compiled_bytes(program) / 1e9:.3g} GB, and {plan.free_bytes / 1e9:.3g} GB are free"
    )
