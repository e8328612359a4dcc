"""From a stored model to one that runs."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxlm.checkpoints.choosing import Step
from jaxlm.checkpoints.references import open_model
from jaxlm.checkpoints.stored import StoredModel
from jaxlm.config import ParallelConfig, TrainConfig, updated
from jaxlm.kernels.selection import choose_experts
from jaxlm.models.decoder import Decoder, Execution
from jaxlm.models.weights import Weights, weights_of, with_weights
from jaxlm.parallel.devices import compute_dtype, select_devices
from jaxlm.parallel.mesh import from_host
from jaxlm.tokenizer.base import Tokenizer


def load(
    ref: str | Path,
    *,
    step: Step = None,
    tokenizer: str | None = None,
    precision: str = "fp32",
    **config_overrides: Any,
) -> tuple[Decoder, Tokenizer | None]:
    """Loads a run, a Hugging Face folder, a Hub id or a PyTorch checkpoint onto the default device.

    Args:
        ref: Where the model is.
        step: A run's checkpoint, by number or as `best`. The default is the latest.
        tokenizer: A tokenizer to use in place of the model's own.
        precision: Of the compute: `fp32`, `bf16`, or `auto` for bf16 where the device has it.
        **config_overrides: Fields of `ModelConfig` to change.

    Returns:
        The model, and its tokenizer or None if it has none.
    """
    stored = open_model(ref, step, tokenizer, config_overrides)
    return instantiate(stored, precision), stored.tokenizer


def instantiate(stored: StoredModel, precision: str) -> Decoder:
    device = select_devices(ParallelConfig())[0]
    dtype = compute_dtype(updated(TrainConfig(), {"precision": precision}).precision, device)
    model = Decoder(stored.config, Execution(dtype=dtype.name, experts=choose_experts("auto", device)))
    return with_weights(model, place_weights(stored, weights_of(model)))


def place_weights(stored: StoredModel, shapes: Mapping[str, jax.ShapeDtypeStruct]) -> Weights:
    """The stored weights in these dtypes and shardings, with one tensor at a time on the host."""
    tensors = stored.read()
    return {name: from_host(np.asarray(tensors[name], like.dtype), like.sharding) for name, like in shapes.items()}
