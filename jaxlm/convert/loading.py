"""Builds a runnable model from a stored one, and puts its weights on a device."""

import json
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import jax
import numpy as np

from jaxlm.config import AdapterConfig, KernelConfig, ParallelConfig, TrainConfig, updated
from jaxlm.console import abridge
from jaxlm.convert.references import open_model
from jaxlm.convert.stored import StoredModel, Tensors, loaders_of
from jaxlm.errors import UserError
from jaxlm.models.adapters import PROMPT, PROMPT_START
from jaxlm.models.base import LanguageModel, Provenance
from jaxlm.models.building import ModelBuilder, PlainModel, build_model
from jaxlm.models.execution import Execution, choose_execution, inference_workloads
from jaxlm.models.weights import MULTIPLIED, Weights, roles_of, weights_of, with_weights
from jaxlm.parallel.devices import accelerator_precision, compute_dtype, has_bf16, select_devices
from jaxlm.parallel.mesh import from_host
from jaxlm.runs.retention import Step
from jaxlm.tokenizer.base import Tokenizer


def load(
    ref: str | Path,
    *,
    step: Step = None,
    tokenizer: str | Tokenizer | None = None,
    adapter: str | Path | None = None,
    precision: str = "auto",
    model: ModelBuilder | None = None,
    **config_overrides: object,
) -> tuple[LanguageModel, Tokenizer | None]:
    """Loads a run, a Hugging Face folder, a Hub id or a PyTorch checkpoint onto the default device.

    Args:
        ref: The model's path, URL or Hub id.
        step: A run's checkpoint, by number or as `best`. The default is the latest.
        tokenizer: A tokenizer to use in place of the model's own. Each token's rows move to its new id.
        adapter: A soft prompt or LoRA to apply: a run, a PEFT folder or Hub id, or a `soft_prompt.pt`.
        precision: The precision to compute in: `fp32`, `bf16` or `fp16`. `auto` is fp32 on a CPU, and on an
            accelerator the same as in training. The weights keep their stored values, so an export loses nothing.
        model: For a run with a model of its own, the function that was passed to `jaxlm.train`.
        **config_overrides: Fields of `ModelConfig` to change.

    Returns:
        The model, and its tokenizer or None if it has none.
    """
    stored = open_model(ref, step, tokenizer, config_overrides, adapter)
    return instantiate(stored, ref, precision, model), stored.tokenizer


def instantiate(
    stored: StoredModel, ref: object, precision: str, own: ModelBuilder | None = None, keep_values: bool = True
) -> LanguageModel:
    """Builds the model, with the user's function `own` if there is one, and reads its weights.

    Without `keep_values`, matrices are rounded to the precision as they are read. That saves memory, but the model
    should then only be run, and not exported.
    """
    if own is None:
        stored.require_built_in(ref, "Load it in Python, with jaxlm.load(..., model=...).")
    prompt = stored.prompt
    adapter = None if prompt is None else AdapterConfig(kind="prompt", length=len(prompt))
    model = build_model(stored.config, adapter, own)
    model.execution = _choose_execution(model, precision)
    model.provenance = Provenance(stored.data, json.dumps(stored.generation_config))

    loaders = loaders_of(stored.read())
    if prompt is not None:
        loaders[PROMPT] = loaders[PROMPT_START] = lambda: prompt
    shapes = weights_of(model)
    require_same_weights(loaders, shapes, ref)

    roles = roles_of(model)
    dtype = model.execution.dtype
    weights = {}
    for name, like in shapes.items():
        array = np.asarray(loaders[name]())
        if dtype != "float32" and roles[name] in MULTIPLIED:
            if not keep_values:
                like = like.update(dtype=dtype)
            elif array.dtype.itemsize == 2:  # a matrix that is stored in 16 bits gains nothing from 32
                like = like.update(dtype=array.dtype)
        weights[name] = _place(name, array, like)
    return with_weights(model, weights)


def place_weights(tensors: Tensors, shapes: Mapping[str, jax.ShapeDtypeStruct]) -> Weights:
    """Puts the tensors on devices with the dtypes and shardings of `shapes`. The host holds one tensor at a time."""
    return {name: _place(name, tensors[name], like) for name, like in shapes.items()}


def require_same_weights(stored: Collection[str], wanted: Collection[str], ref: object) -> None:
    remedy = "Pass the function that built it as model=."
    missing = sorted(set(wanted) - set(stored))
    if missing:
        raise UserError(f"{ref} was made by another model: it lacks {abridge(missing)}. {remedy}")
    unexpected = sorted(set(stored) - set(wanted))
    if unexpected:
        raise UserError(f"{ref} was made by another model: it also has {abridge(unexpected)}. {remedy}")


def require_shape(name: str, stored: Sequence[int], wanted: Sequence[int]) -> None:
    if tuple(stored) != tuple(wanted):
        raise UserError(f"The stored {name} has the shape {list(stored)}, but the model's has {list(wanted)}.")


def _choose_execution(model: LanguageModel, precision: str) -> Execution:
    config = model.config
    device = select_devices(ParallelConfig())[0]
    precision = updated(TrainConfig(), {"precision": precision}).precision  # refuses an unknown precision
    if precision == "auto" and device.platform == "cpu":
        precision = "fp32"  # so that results are the same on any CPU
    elif precision == "auto":
        precision = accelerator_precision(device, has_bf16(device), [config])
    kernels = KernelConfig(attention="blockwise" if isinstance(model, PlainModel) else "auto")
    return choose_execution([config], inference_workloads(config), kernels, compute_dtype(precision, device), device)


def _place(name: str, array: np.ndarray, like: jax.ShapeDtypeStruct) -> jax.Array:
    require_shape(name, np.shape(array), like.shape)
    return from_host(np.asarray(array, like.dtype), like.sharding)
