"""The summary that a run prints and logs before its first step."""

import collections
import math
import re
import textwrap

import jax
import yaml
from flax import nnx

from jaxlm.config import Config
from jaxlm.config.values import plain
from jaxlm.console import duration, format_table, listing
from jaxlm.data.corpus import Corpus
from jaxlm.data.preview import LEGEND, show_example, show_examples, take_examples
from jaxlm.data.tasks.example_rows import ExampleTask
from jaxlm.launch.costs import count_parameters
from jaxlm.models.base import LanguageModel
from jaxlm.models.building import PlainModel
from jaxlm.models.weights import weights_of
from jaxlm.objectives.base import Objective
from jaxlm.runs.folder import persistent_config
from jaxlm.training.stage import ActiveStage, DevicePlan

_SHOWN_AT_EACH_END = 1000
# The model width at which a step reaches half of a CPU's matmul rate. 16 bits speed up only the matmuls.
_HALF_SPEED_WIDTH_IN_FP32 = 170
_HALF_SPEED_WIDTH_IN_16_BITS = 640


def describe_run(config: Config, model: LanguageModel) -> str:
    """The head of train.log: every setting, as a YAML config, and the parameters by module."""
    settings = yaml.safe_dump(plain(persistent_config(config)), sort_keys=False, allow_unicode=True, width=120)
    copies: collections.Counter[tuple[str, tuple[int, ...]]] = collections.Counter()
    for name, array in weights_of(model, nnx.Param).items():
        module = re.sub(r"(?<=layers)\.\d+\.", ".*.", name).removesuffix(".weight")
        copies[module, array.shape] += 1
    total = sum(count * math.prod(shape) for (_, shape), count in copies.items())
    rows = []
    for (module, shape), count in copies.items():
        parameters = count * math.prod(shape)
        rows.append((module, " x ".join(map(str, shape)), str(count), f"{parameters:,}", f"{parameters / total:.1%}"))
    rows.append(("total", "", "", f"{total:,}", "100.0%"))
    table = format_table(("module", "shape", "copies", "parameters", "share"), rows, right_align=True)
    return f"# Settings\n{settings}\n# Parameters\n{table}"


def plan_rows(config: Config, plan: DevicePlan) -> dict[str, str]:
    """The lines of the summary that a dry run prints too, by their label."""
    return {
        "devices": _describe_devices(config, plan),
        "dtype": f"{plan.model.execution.dtype} compute, float32 weights",
        "kernels": _describe_kernels(plan.model),
        "parameters": _describe_parameters(plan.model),
        "step": _describe_step(config, plan),
    }


def describe_stage(stage: ActiveStage, objective: Objective, steps_left: int) -> str:
    config = stage.config
    plan = stage.plan
    steps = stage.stop_step - stage.start_step
    rows = plan_rows(config, plan)
    step_tokens = config.step_tokens
    rows["length"] = f"{steps:,} steps, {steps * step_tokens:,} tokens"
    if config.data.samples_answers:
        rows["length"] = f"{steps:,} steps"
    elif stage.packer and isinstance(stage.corpus.task, ExampleTask):
        step_tokens = round(
            config.train.batch_size * stage.corpus.task.estimate_packed_lengths(stage.packer.sharing_limit).mean()
        )
        rows["length"] = f"{steps:,} steps, about {steps * step_tokens:,} tokens"
    rows["optimizer"] = f"{stage.optimizer}, {config.schedule.kind} schedule, peak rate {config.optimizer.lr:g}"
    if config.recipe:
        rows["optimizer"] += f", from the recipe {config.recipe}"
    if description := objective.describe():
        rows["objective"] = description
    rows["data"] = " ".join(config.data.train)
    rows["validation"] = ", ".join(stage.validation)
    rows["compute"] = (
        f"{plan.flops_per_token / 1e9:.3g} GFLOP for each token; the hardware's peak is "
        f"{plan.peak_flops / 1e12:.3g} TFLOP/s"
    )
    if plan.mesh.local_devices[0].platform == "cpu" and not config.data.samples_answers:
        half_speed_width = _HALF_SPEED_WIDTH_IN_FP32 if plan.precision == "fp32" else _HALF_SPEED_WIDTH_IN_16_BITS
        efficiency = config.model.hidden_size / (config.model.hidden_size + half_speed_width)
        seconds = step_tokens * plan.flops_per_token / (efficiency * plan.peak_flops)
        rows["estimate"] = (
            f"{duration(seconds)} a step, {duration(seconds * steps_left)} for {steps_left:,} steps on this CPU"
        )
    example = _describe_example(stage.corpus) if config.data.has_turns or config.data.samples_answers else ""
    return listing(rows) + example


def _describe_devices(config: Config, plan: DevicePlan) -> str:
    text = f"{plan.mesh.size} x {plan.mesh.local_devices[0].device_kind}"
    if jax.process_count() > 1:
        text += f" on {jax.process_count()} hosts"
    if config.parallel.fsdp != 1:
        text += f", with the weights sharded over {config.parallel.fsdp} (FSDP)"
    if plan.model.execution.gather_by_layer:
        text += ", gathered by layer"
    return text


def _describe_kernels(model: LanguageModel) -> str:
    execution = model.execution
    remat = ["gradient checkpointing (remat)"] if execution.remat else []
    if isinstance(model, PlainModel):
        return ", ".join(["the module's own", *remat])
    parts = [f"{execution.attention} attention"]
    if model.config.expert_layers:
        parts.append(f"{execution.experts} experts")
    if execution.scan_layers:
        parts.append("layers scanned")
    return ", ".join([*parts, f"loss in chunks of {execution.loss_chunk} tokens", *remat])


def _describe_parameters(model: LanguageModel) -> str:
    counts = count_parameters(model)
    text = f"{counts.total:,} ({counts.total - counts.embeddings:,} without embeddings)"
    if counts.idle:
        text += f", {counts.total - counts.idle:,} active for a token"
    if counts.trained < counts.total:
        text += f", {counts.trained:,} trained"
    return text


def _describe_step(config: Config, plan: DevicePlan) -> str:
    if config.data.samples_answers:
        objective = config.objective
        return (
            f"{config.train.batch_size} prompts, each with {objective.group_size} answers of up to "
            f"{objective.sample_tokens:,} tokens"
        )
    unit = " pairs" if config.data.task == "preference" else ""
    if plan.packer:
        return f"{config.train.batch_size}{unit or ' texts'}, packed into as few rows as they need"
    count = config.train.batch_size // (plan.micro_batch_size * plan.mesh.size)
    micro_batches = "1 micro-batch" if count == 1 else f"{count} micro-batches"
    return (
        f"{config.step_tokens:,} tokens: {config.train.batch_size}{unit} x {config.data.seq_len:,}, "
        f"as {micro_batches} of {plan.micro_batch_size} on each device"
    )


def _describe_example(corpus: Corpus) -> str:
    if corpus.config.task == "preference":
        chosen, rejected = (show_example(example, corpus.tokenizer) for example in take_examples(corpus, 1))
        return _quote("The first pair's chosen answer", chosen, LEGEND) + _quote("Its rejected answer", rejected)
    return _quote("The first example", show_examples(corpus, 1)[0], LEGEND)


def _quote(title: str, example: str, legend: str = "") -> str:
    size, _, text = example.partition("\n")
    if len(text) > 2 * _SHOWN_AT_EACH_END:
        text = (
            f"{text[:_SHOWN_AT_EACH_END]}\n[... `jaxlm prepare --show 1` has it all ...]\n{text[-_SHOWN_AT_EACH_END:]}"
        )
    heading = f"{title}: {size}. {legend}".rstrip()
    return f"\n{heading}\n" + textwrap.indent(text, "  | ", lambda line: True)
