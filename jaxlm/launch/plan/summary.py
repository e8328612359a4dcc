"""What a run says about itself before its first step."""

import collections
import math
import re
import textwrap

import jax
import yaml
from flax import nnx

from jaxlm.config import Config, ObjectiveConfig
from jaxlm.config.values import plain
from jaxlm.console import duration, listing
from jaxlm.data.corpus import LEGEND, AnyCorpus, show_examples
from jaxlm.launch.plan.costs import count_parameters, flops_per_weight
from jaxlm.models.base import LanguageModel
from jaxlm.models.building import PlainModel
from jaxlm.models.weights import weights_of
from jaxlm.runs.folder import persistent_config
from jaxlm.training.stage import ActiveStage, DevicePlan

_SHOWN_AT_EACH_END = 1000
_HALF_SPEED_WIDTH = 170  # a step reaches about 0.35 of a CPU's matmul rate at width 96, and 0.8 at width 576


def describe_run(config: Config, model: LanguageModel) -> str:
    """The head of train.log: every setting, as a YAML config, and the parameters by module."""
    settings = yaml.safe_dump(plain(persistent_config(config)), sort_keys=False, allow_unicode=True, width=120)
    sizes = collections.defaultdict(list)
    for name, array in weights_of(model, nnx.Param).items():
        sizes[re.sub(r"(?<=layers)\.\d+\.", ".*.", name).removesuffix(".weight"), array.shape].append(
            math.prod(array.shape)
        )
    total = sum(map(sum, sizes.values()))
    rows = [("module", "shape", "copies", "parameters", "share")]
    for (name, shape), each in sizes.items():
        rows.append((name, " x ".join(map(str, shape)), str(len(each)), f"{sum(each):,}", f"{sum(each) / total:.1%}"))
    rows.append(("total", "", "", f"{total:,}", "100.0%"))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows)
    return f"# Settings\n{settings}\n# Parameters\n" + "\n".join(lines)


def plan_rows(config: Config, plan: DevicePlan) -> dict[str, str]:
    execution, device, hosts = plan.model.execution, plan.mesh.local_devices[0], jax.process_count()
    where = f" on {hosts} hosts" if hosts > 1 else ""
    parameters = count_parameters(plan.model)
    tokens, unit = config.step_tokens, " pairs" if config.data.task == "preference" else ""
    passes = config.train.batch_size // (plan.micro_batch_size * plan.mesh.size)
    experts = f"{execution.experts} experts, " if config.model.expert_layers else ""
    kernels = f"{execution.attention} attention, {experts}loss in chunks of {execution.loss_chunk} tokens"
    kernels = "the module's own" if isinstance(plan.model, PlainModel) else kernels
    gathered = ", gathered by layer" if execution.gather_by_layer else ""
    return {
        "devices": f"{plan.mesh.size} x {device.device_kind}{where}, fsdp {config.parallel.fsdp}{gathered}",
        "dtype": f"{execution.dtype} compute, float32 weights",
        "kernels": f"{kernels}, remat {'on' if execution.remat else 'off'}",
        "parameters": f"{parameters.total:,} ({parameters.total - parameters.embeddings:,} without embeddings)"
        + (f", {parameters.total - parameters.idle:,} active for a token" if parameters.idle else "")
        + (f", {parameters.trained:,} trained" if parameters.trained < parameters.total else ""),
        "step": f"{tokens:,} tokens: {config.train.batch_size}{unit} x {config.data.seq_len:,}, "
        f"as {passes} micro-batch{'es' if passes > 1 else ''} of {plan.micro_batch_size} on each device",
    }


def describe_stage(stage: ActiveStage, steps_left: int) -> str:
    config, plan, steps = stage.config, stage.plan, stage.stop - stage.start
    tokens = config.step_tokens
    per_weight = flops_per_weight(plan.model)
    rows = plan_rows(config, plan) | {
        "length": f"{steps:,} steps, {steps * tokens:,} tokens",
        "optimizer": f"{stage.optimizer}, {config.schedule.kind} schedule, peak rate {config.optimizer.lr:g}"
        + (f", from the recipe {config.recipe}" if config.recipe else ""),
        **_describe_objective(config.objective),
        "data": " ".join(config.data.train),
        "validation": ", ".join(stage.validation),
        "MFU basis": f"{plan.flops_per_token / 1e9:.3g} GFLOP a token ({per_weight:.2g}N + 12LdT) "
        f"against {plan.peak_flops / 1e12:.3g} TFLOP/s",
    }
    if plan.mesh.local_devices[0].platform == "cpu":
        efficiency = config.model.hidden_size / (config.model.hidden_size + _HALF_SPEED_WIDTH)
        seconds = tokens * plan.flops_per_token / (efficiency * plan.peak_flops)
        rows["estimate"] = (
            f"{duration(seconds)} a step, {duration(seconds * steps_left)} for {steps_left:,} steps on this CPU"
        )
    return listing(rows) + (_describe_example(stage.corpus) if config.data.has_turns else "")


def _describe_objective(objective: ObjectiveConfig) -> dict[str, str]:
    if objective.kind == "dpo":
        reference = objective.reference or "the model at its start"
        return {"objective": f"dpo, {objective.loss} loss, beta {objective.beta:g}, against {reference}"}
    divergence = {0.0: "forward KL", 1.0: "reverse KL"}.get(objective.mix, f"Jensen-Shannon at {objective.mix:g}")
    return {"objective": f"distill from {objective.teacher}, {divergence}"} if objective.kind == "distill" else {}


def _describe_example(corpus: AnyCorpus) -> str:
    size, _, text = show_examples(corpus, 1)[0].partition("\n")
    if len(text) > 2 * _SHOWN_AT_EACH_END:
        text = (
            f"{text[:_SHOWN_AT_EACH_END]}\n[... `jaxlm prepare --show 1` has it all ...]\n{text[-_SHOWN_AT_EACH_END:]}"
        )
    return f"\nThe first example: {size}. {LEGEND}\n" + textwrap.indent(text, "  | ", lambda line: True)
