"""Compiles every preset, a packed chat, LoRA, DPO and GRPO for several cards. `make compile-matrix` runs it."""

import dataclasses
import logging
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import jax
import tyro
from gpu_targets.cards import Card, find_card
from gpu_targets.compiling import compile_step, plan_step, resolve_config, set_up_process
from gpu_targets.programs import count_operations
from huggingface_hub.utils import disable_progress_bars

from jaxlm.config import ModelConfig, updated
from jaxlm.config.loading import presets
from jaxlm.errors import UserError
from jaxlm.launch.resolve import ResolvedRun
from jaxlm.parallel.devices import compiled_bytes
from jaxlm.training.stage import DevicePlan

_CHAT = {"data.task": "chat"}
_AS_PYTHIA = {"model_type": "gpt_neox", "tie_word_embeddings": False, "partial_rotary_factor": 0.25}
_AS_GRANITE = {"model_type": "granitemoehybrid", "residual_multiplier": 0.263, "logits_scaling": 4}
JOBS: dict[str, tuple[str, dict[str, Any]]] = {
    **{name: (name, {}) for name in presets()},
    "qwen3_0_6b, packed chats": ("qwen3_0_6b", _CHAT),
    "qwen3_0_6b, LoRA on packed chats": ("qwen3_0_6b", _CHAT | {"adapter.kind": "lora"}),
    "gemma3_270m, packed chats": ("gemma3_270m", _CHAT),
    "qwen3_5_0_8b, LoRA on packed chats": ("qwen3_5_0_8b", _CHAT | {"adapter.kind": "lora"}),
    "gpt2_124m, as gpt_neox": ("gpt2_124m", {"model": _AS_PYTHIA}),
    "smollm2_135m, as granitemoehybrid": ("smollm2_135m", {"model": _AS_GRANITE}),
    "smollm2_135m_chat, DPO": ("smollm2_135m_chat", {"data.task": "preference", "objective.kind": "dpo"}),
    "smollm2_135m_chat, GRPO": ("smollm2_135m_chat", {"objective.kind": "grpo", "objective.reward": ["number"]}),
    "smollm2_135m, recipe fast": ("smollm2_135m", {"recipe": "fast"}),
}
"""The rows of the table, each with its preset and further settings."""

_TOO_LARGE = {("qwen3_5_0_8b", "Tesla T4")}
"""The cells that cannot fit. With its moments, gradients and fp16 copy, this model leaves no room for activations."""

_SURE_TO_FIT = 0.85
"""If the estimated peak is above this share of the free memory, all layers are compiled to measure it."""


class Outcome(NamedTuple):
    cell: str
    faults: list[str]


def main(targets: tuple[str, ...] = ("t4", "4090", "a100", "h100"), jobs: tuple[str, ...] = tuple(JOBS)) -> None:
    """Prints a table, and fails if a step does not compile, does not fit, or lacks a fast kernel that the card has.

    A cell has the micro-batch and the peak memory in GB, and then whatever differs from bf16, cuDNN and unrolled
    layers without remat. A ~ marks a peak that was compiled with few layers, to which the planner's figure for the
    others is added.

    Args:
        targets: The cards.
        jobs: The rows of the table.
    """
    cards = [find_card(target) for target in targets]
    for job in jobs:
        if job not in JOBS:
            raise UserError(f"There is no job {job!r}. There are: {'; '.join(JOBS)}.")
    print(f"| Job | {' | '.join(target.upper() for target in targets)} |\n|---|{'---|' * len(cards)}", flush=True)
    faults = []
    # JAX keeps what it has traced for one card, so each cell gets a new process.
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(min(os.cpu_count() or 1, 8), spawn, max_tasks_per_child=1) as pool:
        rows = {}
        for job in jobs:
            rows[job] = [pool.submit(check_job, job, card) for card in cards]
        for job, cells in rows.items():
            outcomes = [cell.result() for cell in cells]
            preset, comma, variant = job.partition(",")
            print(f"| `{preset}`{comma}{variant} | {' | '.join(one.cell for one in outcomes)} |", flush=True)
            for card, outcome in zip(cards, outcomes, strict=True):
                faults += [f"{job} on the {card.name}: {fault}" for fault in outcome.faults]
    if faults:
        raise UserError("\n  ".join([f"{len(faults)} check(s) failed:", *faults]))


def check_job(job: str, card: Card) -> Outcome:
    set_up_process()
    disable_progress_bars()  # they would break the table up
    logging.getLogger("jaxlm").setLevel(logging.WARNING)
    preset, settings = JOBS[job]
    try:
        resolved = resolve_config(preset, settings | {"parallel.device_count": 1})
        plan, program, peak = _compile_enough(resolved, card)
    except (jax.errors.JaxRuntimeError, UserError) as error:
        return Outcome("**failed**", [f"it does not compile: {error}"])

    kernels, _ = count_operations(program.as_text() or "")
    data = resolved.config.data
    faults = find_slow_paths(plan, card, kernels, packed=data.task != "text" or data.mask_documents)
    fits = peak <= plan.free_bytes
    if not fits and (job, card.name) not in _TOO_LARGE:
        faults.append(f"it needs {peak / 1e9:.1f} GB of {plan.free_bytes / 1e9:.1f}")
    execution = plan.model.execution
    estimate_mark = "" if peak == compiled_bytes(program) else "~"
    notes = [f"{plan.micro_batch_size}: {estimate_mark}{peak / 1e9:.1f}"]
    if plan.precision != "bf16":
        notes.append(plan.precision)
    if plan.model.config.causal and execution.attention != "cudnn":
        notes.append(execution.attention)
    if execution.remat:
        notes.append("remat")
    if execution.scan_layers:
        notes.append("scan")
    if not fits:
        notes.append("**does not fit**")
    cell = ", ".join(notes)
    if faults:
        cell += " **failed**"
    return Outcome(cell, faults)


def find_slow_paths(plan: DevicePlan, card: Card, kernels: dict[str, int], packed: bool) -> list[str]:
    """Lists where the compiled step lacks something fast that the card has.

    The rules are written out here, and not taken from the planner, so that they can catch the planner's mistakes.
    """
    model = plan.model.config
    faults = []
    from_ampere_on = card.capability >= 8
    if plan.precision == "fp32" and (from_ampere_on or model.model_type != "gemma3_text"):
        faults.append("it computes in fp32")
    suits_cudnn = not packed and (model.head_size <= 128 or card.capability == 9)
    attention = "cuDNN attention" if suits_cudnn else "Triton attention"
    if model.causal and from_ampere_on and not kernels.get(attention):
        faults.append(f"it has no {attention}")
    is_sparse = bool(model.expert_layers) and model.n_routed_experts > 2 * model.num_experts_per_tok
    if is_sparse and from_ampere_on and not kernels.get("grouped matmul"):
        faults.append("its experts have no grouped matmul")
    return faults


def _compile_enough(resolved: ResolvedRun, card: Card) -> tuple[DevicePlan, jax.stages.Compiled, int]:
    """Returns the whole model's plan, a compiled step, and the whole model's peak memory.

    To save time, the compiled step has only a few layers, unless the whole model may not fit. A model with remat is
    always compiled whole, because the estimate of its memory can be a tenth too low.
    """
    _, whole = plan_step(resolved, card)
    _, shallow = plan_step(_with_few_layers(resolved, whole.plan), card)
    shallow, program = compile_step(shallow)
    peak = compiled_bytes(program) + whole.plan.step_bytes - shallow.plan.step_bytes
    if whole.plan.model.execution.remat or peak > _SURE_TO_FIT * whole.plan.free_bytes:
        whole, program = compile_step(whole)
        peak = compiled_bytes(program)
    return whole.plan, program, peak


def _with_few_layers(resolved: ResolvedRun, plan: DevicePlan) -> ResolvedRun:
    """Keeps at least two layers, and one of each kind. The micro-batch, remat and scan stay the whole model's."""

    def shorten(model: ModelConfig) -> ModelConfig:
        last_new_kind = max(model.layers.index(layer) for layer in model.layers)
        return dataclasses.replace(model, num_hidden_layers=max(last_new_kind + 1, 2))

    settings = {
        "train.micro_batch_size": plan.micro_batch_size,
        "train.remat": "full" if plan.model.execution.remat else "none",
        "train.layers": "scan" if plan.model.execution.scan_layers else "unroll",
    }
    config = updated(resolved.config, settings)
    config = dataclasses.replace(config, model=shorten(config.model))
    frozen = {}
    for key, model in resolved.frozen_models.items():
        frozen[key] = dataclasses.replace(model, config=shorten(model.config))
    return dataclasses.replace(resolved, config=config, frozen_models=frozen)


if __name__ == "__main__":
    try:
        tyro.cli(main)
    except UserError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
