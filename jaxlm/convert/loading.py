"""From a stored model to one that runs."""

import json
from collections import ChainMap
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import jax
import numpy as np

from jaxlm.config import AdapterConfig, ParallelConfig, TrainConfig, updated
from jaxlm.console import abridge
from jaxlm.convert.references import open_model
from jaxlm.convert.stored import StoredModel, Tensors
from jaxlm.errors import UserError
from jaxlm.models.adapters import PROMPT, PROMPT_START
from jaxlm.models.base import LanguageModel, Provenance
from jaxlm.models.building import build_model
from jaxlm.models.execution import Execution, choose_experts
from jaxlm.models.own import ModelBuilder
from jaxlm.models.weights import Weights, weights_of, with_weights
from jaxlm.parallel.devices import compute_dtype, select_devices
from jaxlm.parallel.mesh import from_host
from jaxlm.runs.retention import Step
from jaxlm.tokenizer.base import Tokenizer


def load(
    ref: str | Path,
    *,
    step: Step = None,
    tokenizer: str | Tokenizer | None = None,
    adapter: str | Path | None = None,
    precision: str = "fp32",
    model: ModelBuilder | None = None,
    **config_overrides: object,
) -> tuple[LanguageModel, Tokenizer | None]:
    """Loads a run, a Hugging Face folder, a Hub id or a PyTorch checkpoint onto the default device.

    Args:
        ref: Where the model is.
        step: A run's checkpoint, by number or as `best`. The default is the latest.
        tokenizer: A tokenizer to use in place of the model's own.
        adapter: A soft prompt or LoRA to apply: a run, a PEFT folder or Hub id, or a `soft_prompt.pt`.
        precision: Of the compute: `fp32`, `bf16`, or `auto` for bf16 on an accelerator that has it.
        model: For a run with a model of its own, the function that `jaxlm.train` was given.
        **config_overrides: Fields of `ModelConfig` to change.

    Returns:
        The model, and its tokenizer or None if it has none.
    """
    stored = open_model(ref, step, tokenizer, config_overrides, adapter)
    return instantiate(stored, ref, precision, model), stored.tokenizer


def instantiate(
    stored: StoredModel, ref: object, precision: str = "fp32", own: ModelBuilder | None = None
) -> LanguageModel:
    if own is None:
        stored.require_built_in(ref, "Load it in Python, with jaxlm.load(..., model=...).")
    device = select_devices(ParallelConfig())[0]
    dtype = compute_dtype(updated(TrainConfig(), {"precision": precision}).precision, device)
    prompt = {} if stored.prompt is None else dict.fromkeys((PROMPT, PROMPT_START), stored.prompt)
    adapter = AdapterConfig(kind="prompt", length=len(prompt[PROMPT])) if prompt else None
    model = build_model(stored.config, adapter, own)
    experts = choose_experts("auto", device, stored.config)
    model.execution = Execution(dtype=dtype.name, experts=experts, on_cpu=device.platform == "cpu")
    model.provenance = Provenance(stored.data, json.dumps(stored.generation_config))
    tensors: Tensors = ChainMap(prompt, stored.read())  # type: ignore[arg-type]
    require_same_weights(tensors, weights_of(model), ref)
    return with_weights(model, place_weights(tensors, weights_of(model)))


def require_same_weights(stored: Collection[str], wanted: Collection[str], ref: object) -> None:
    if lacking := sorted(set(wanted) - set(stored)):
        raise UserError(f"{ref} was made by another model: it lacks {abridge(lacking)}. Pass its own as model=.")
    if extra := sorted(set(stored) - set(wanted)):
        raise UserError(f"{ref} was made by another model: it also has {abridge(extra)}. Pass its own as model=.")


def require_shape(name: str, stored: Sequence[int], wanted: Sequence[int]) -> None:
    if tuple(stored) != tuple(wanted):
        raise UserError(f"The stored {name} has the shape {list(stored)}, and the model's has {list(wanted)}.")


def place_weights(tensors: Tensors, shapes: Mapping[str, jax.ShapeDtypeStruct]) -> Weights:
    """The tensors in these dtypes and shardings, with one at a time on the host."""

    def place(name: str, like: jax.ShapeDtypeStruct) -> jax.Array:
        array = np.asarray(tensors[name], like.dtype)
        require_shape(name, array.shape, like.shape)
        return from_host(array, like.sharding)

    return {name: place(name, like) for name, like in shapes.items()}
