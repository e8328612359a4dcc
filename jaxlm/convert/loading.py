"""From a stored model to one that runs."""

import json
from collections import ChainMap
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import jax
import numpy as np

from jaxlm.config import AdapterConfig, KernelConfig, ParallelConfig, TrainConfig, updated
from jaxlm.console import abridge
from jaxlm.convert.references import open_model
from jaxlm.convert.stored import StoredModel, Tensors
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
        ref: Where the model is.
        step: A run's checkpoint, by number or as `best`. The default is the latest.
        tokenizer: A tokenizer to use in place of the model's own. The model's rows follow their tokens.
        adapter: A soft prompt or LoRA to apply: a run, a PEFT folder or Hub id, or a `soft_prompt.pt`.
        precision: Of the compute: `fp32`, `bf16` or `fp16`. `auto` is fp32 on a CPU, and on an accelerator what
            training takes. The weights keep their stored values, so the model exports without loss.
        model: For a run with a model of its own, the function that `jaxlm.train` was given.
        **config_overrides: Fields of `ModelConfig` to change.

    Returns:
        The model, and its tokenizer or None if it has none.
    """
    stored = open_model(ref, step, tokenizer, config_overrides, adapter)
    return instantiate(stored, ref, precision, model), stored.tokenizer


def instantiate(
    stored: StoredModel, ref: object, precision: str, own: ModelBuilder | None = None, keep_values: bool = True
) -> LanguageModel:
    """Without `keep_values`, matrices are rounded to the precision as they are read. Such a model is only to be run."""
    if own is None:
        stored.require_built_in(ref, "Load it in Python, with jaxlm.load(..., model=...).")
    prompt = {} if stored.prompt is None else dict.fromkeys((PROMPT, PROMPT_START), stored.prompt)
    adapter = AdapterConfig(kind="prompt", length=len(prompt[PROMPT])) if prompt else None
    model = build_model(stored.config, adapter, own)
    model.execution = _choose_execution(model, precision)
    model.provenance = Provenance(stored.data, json.dumps(stored.generation_config))
    tensors: Tensors = ChainMap(prompt, stored.read())  # type: ignore[arg-type]
    shapes, roles, dtype = weights_of(model), roles_of(model), model.execution.dtype
    require_same_weights(tensors, shapes, ref)

    def place(name: str, like: jax.ShapeDtypeStruct) -> jax.Array:
        array = np.asarray(tensors[name])
        if dtype != "float32" and roles[name] in MULTIPLIED:
            if not keep_values:
                like = like.update(dtype=dtype)
            elif array.dtype.itemsize == 2:
                like = like.update(dtype=array.dtype)
        return _place(name, array, like)

    return with_weights(model, {name: place(name, like) for name, like in shapes.items()})


def _choose_execution(model: LanguageModel, precision: str) -> Execution:
    device, config = select_devices(ParallelConfig())[0], model.config
    precision = updated(TrainConfig(), {"precision": precision}).precision
    if precision == "auto":  # a CPU decodes ten times slower in 16 bits
        precision = "fp32" if device.platform == "cpu" else accelerator_precision(has_bf16(device), [config])
    kernels = KernelConfig(attention="blockwise" if isinstance(model, PlainModel) else "auto")
    return choose_execution([config], inference_workloads(config), kernels, compute_dtype(precision, device), device)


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
    return {name: _place(name, tensors[name], like) for name, like in shapes.items()}


def _place(name: str, array: np.ndarray, like: jax.ShapeDtypeStruct) -> jax.Array:
    require_shape(name, np.shape(array), like.shape)
    return from_host(np.asarray(array, like.dtype), like.sharding)
