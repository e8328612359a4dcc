"""LoRA and soft prompts, to and from PEFT's config and tensors."""

import math
from typing import Any

import numpy as np

from bridge.configs import family_of
from bridge.errors import BridgeError, some
from bridge.families.table import Config
from bridge.tensors import Tensors, bare

PROMPT = "prompt.weight"
_PREFIX = "base_model.model."
_UNSUPPORTED = (
    "use_dora",
    "rank_pattern",
    "alpha_pattern",
    "fan_in_fan_out",
    "layer_replication",
    "alora_invocation_tokens",
)


def adapter_to_peft(weights: Tensors, scale: float, config: Config, base: str | None) -> tuple[dict[str, Any], Tensors]:
    """`weights` is `prompt.weight`, or each projection's `lora_A` and `lora_B`, whose product `scale` multiplies."""
    if family_of(config).architecture is None:
        raise BridgeError(f"PEFT adapts transformers' models, and none computes {config['model_type']}.")
    causal = family_of(config).causal
    peft: dict[str, Any] = {"base_model_name_or_path": base, "inference_mode": True}
    if PROMPT in weights:
        length, width = weights[PROMPT].shape
        peft |= {"peft_type": "PROMPT_TUNING", "task_type": "CAUSAL_LM" if causal else "FEATURE_EXTRACTION"}
        peft |= {"num_virtual_tokens": length, "token_dim": width, "num_transformer_submodules": 1}
        return peft, {"prompt_embeddings": weights[PROMPT]}
    modules, parts = _modules(config), [name.rpartition(".") for name in weights]
    rank = len(weights[f"{parts[0][0]}.lora_A"])
    peft |= {"peft_type": "LORA", "task_type": "CAUSAL_LM" if causal else None, "r": rank, "lora_alpha": scale * rank}
    peft["target_modules"] = sorted({modules[module] for module, _, _ in parts})
    return peft, {f"{_PREFIX}{modules[module]}.{part}.weight": weights[f"{module}.{part}"] for module, _, part in parts}


def adapter_from_peft(peft: Config, tensors: Tensors, config: Config) -> tuple[dict[str, np.ndarray], float]:
    """The weights by jaxlm's names, and LoRA's scale."""
    if peft.get("peft_type") == "PROMPT_TUNING" and list(tensors) == ["prompt_embeddings"]:
        return {PROMPT: tensors["prompt_embeddings"]}, 1.0
    if peft.get("peft_type") != "LORA":
        raise BridgeError(
            f"The adapter is {peft.get('peft_type')} of {some(tensors)}. Plain LORA and PROMPT_TUNING are read."
        )
    if used := [option for option in _UNSUPPORTED if peft.get(option)]:
        raise BridgeError(f"The adapter uses {used[0]}, which is not supported. Merge it with PEFT first.")
    shapes = {entry.name: entry.shape for entry in family_of(config).table(config)}
    rank = peft.get("r", 8)
    weights: dict[str, np.ndarray] = {}
    keys = {bare(key.removeprefix(_PREFIX)): key for key in tensors}
    for module, theirs in _modules(config).items():
        outputs, inputs = shapes[f"{module}.weight"]
        pair = [keys.pop(f"{bare(theirs)}.lora_{part}.weight", None) for part in "AB"]
        if any(pair):
            found = [tensors[key] for key in pair if key]
            if [array.shape for array in found] != [(rank, inputs), (outputs, rank)]:
                raise BridgeError(
                    f"The adapter's {theirs} does not fit this model's {outputs} x {inputs}, at rank {rank}."
                )
            weights |= {f"{module}.lora_A": found[0], f"{module}.lora_B": found[1]}
    if keys or not weights:
        raise BridgeError(f"The adapter has tensors for no projection in this model's layers: {some(keys.values())}.")
    return weights, peft.get("lora_alpha", 8) / (math.sqrt(rank) if peft.get("use_rslora") else rank)


def _modules(config: Config) -> dict[str, str]:
    """transformers' name for each of jaxlm's projections."""
    entries = (entry for entry in family_of(config).table(config) if entry.name.startswith("layers."))
    matrices = (entry for entry in entries if len(entry.shape) == 2 and len(entry.keys) == 1)
    return {entry.name.removesuffix(".weight"): entry.keys[0].removesuffix(".weight") for entry in matrices}
