"""Turns running out of memory into the settings that would need less."""

import contextlib
from collections.abc import Iterator

import jax

from jaxlm.errors import UserError
from jaxlm.training.stage import ActiveStage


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
