"""From a stored model to one that runs."""

from collections import ChainMap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxlm.config import AdapterConfig, ParallelConfig, TrainConfig, updated
from jaxlm.convert.references import open_model
from jaxlm.convert.stored import StoredModel, Tensors
from jaxlm.kernels.selection import choose_experts
from jaxlm.models.adapters import PROMPT, PROMPT_START, build_model
from jaxlm.models.base import Execution, LanguageModel
from jaxlm.models.weights import Weights, weights_of, with_weights
from jaxlm.parallel.devices import compute_dtype, select_devices
from jaxlm.parallel.mesh import from_host
from jaxlm.runs.retention import Step
from jaxlm.tokenizer.base import Tokenizer


def load(
    ref: str | Path,
    *,
    step: Step = None,
    tokenizer: str | None = None,
    adapter: str | Path | None = None,
    precision: str = "fp32",
    **config_overrides: Any,
) -> tuple[LanguageModel, Tokenizer | None]:
    """Loads a run, a Hugging Face folder, a Hub id or a PyTorch checkpoint onto the default device.

    Args:
        ref: Where the model is.
        step: A run's checkpoint, by number or as `best`. The default is the latest.
        tokenizer: A tokenizer to use in place of the model's own.
        adapter: A soft prompt or LoRA to apply: a run, a PEFT folder or Hub id, or a `soft_prompt.pt`.
        precision: Of the compute: `fp32`, `bf16`, or `auto` for bf16 on an accelerator that has it.
        **config_overrides: Fields of `ModelConfig` to change.

    Returns:
        The model, and its tokenizer or None if it has none.
    """
    stored = open_model(ref, step, tokenizer, config_overrides, adapter)
    return instantiate(stored, precision), stored.tokenizer


def instantiate(stored: StoredModel, precision: str) -> LanguageModel:
    device = select_devices(ParallelConfig())[0]
    dtype = compute_dtype(updated(TrainConfig(), {"precision": precision}).precision, device)
    execution = Execution(dtype=dtype.name, experts=choose_experts("auto", device, stored.config))
    prompt = {} if stored.prompt is None else dict.fromkeys((PROMPT, PROMPT_START), stored.prompt)
    model = build_model(
        stored.config, execution, AdapterConfig(kind="prompt", length=len(prompt[PROMPT])) if prompt else None
    )
    return with_weights(model, place_weights(ChainMap(prompt, stored.read()), weights_of(model)))  # type: ignore[arg-type]


def place_weights(tensors: Tensors, shapes: Mapping[str, jax.ShapeDtypeStruct]) -> Weights:
    """The tensors in these dtypes and shardings, with one at a time on the host."""
    return {name: from_host(np.asarray(tensors[name], like.dtype), like.sharding) for name, like in shapes.items()}
