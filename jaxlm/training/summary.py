"""What a run says about itself before its first step."""

from jaxlm.config import Config
from jaxlm.console import duration
from jaxlm.data.corpus import Corpus
from jaxlm.models.costs import count_parameters
from jaxlm.training.plan import Plan

_HALF_SPEED_WIDTH = 170  # a step reaches about 0.35 of a CPU's matmul rate at width 96, and 0.8 at width 576


def summary(config: Config, plan: Plan, corpus: Corpus, steps_left: int) -> str:
    execution, device = plan.model.execution, plan.mesh.devices.flat[0]
    parameters = count_parameters(plan.model)
    tokens = config.train.batch_size * config.data.seq_len
    passes = config.train.batch_size // (plan.micro_batch_size * plan.mesh.size)
    experts = f"{execution.experts} experts, " if config.model.expert_layers else ""
    rows = {
        "devices": f"{plan.mesh.size} x {device.device_kind}, fsdp {config.parallel.fsdp}",
        "dtype": f"{execution.dtype} compute, float32 weights",
        "kernels": f"{execution.attention} attention, {experts}loss in chunks of {execution.loss_chunk} tokens, "
        f"remat {'on' if execution.remat else 'off'}",
        "parameters": f"{parameters.total:,} ({parameters.total - parameters.embeddings:,} without embeddings)"
        + (f", {parameters.total - parameters.idle:,} active for a token" if parameters.idle else ""),
        "step": f"{tokens:,} tokens: {config.train.batch_size} rows of {config.data.seq_len:,}, "
        f"as {passes} micro-batch{'es' * (passes > 1)} of {plan.micro_batch_size} on each device",
        "length": f"{config.train.steps:,} steps, {config.train.steps * tokens:,} tokens",
        "data": ", ".join(shuffled.rows.stream.source.name for shuffled in corpus.train),
        "validation": ", ".join(corpus.validation),
        "MFU basis": f"{plan.flops_per_token / 1e9:.3g} GFLOP a token (6N + 12LdT) "
        f"against {plan.peak_flops / 1e12:.3g} TFLOP/s",
    }
    if device.platform == "cpu":
        efficiency = config.model.hidden_size / (config.model.hidden_size + _HALF_SPEED_WIDTH)
        seconds = tokens * plan.flops_per_token / (efficiency * plan.peak_flops)
        rows["estimate"] = (
            f"{duration(seconds)} a step, {duration(seconds * steps_left)} for {steps_left:,} steps on this CPU"
        )
    return "\n".join(f"  {label:<12} {value}" for label, value in rows.items())
