"""Loads an export in transformers, and compares its logits with those that jaxlm gives for the source."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers

import bridge
from jaxlm.convert.loading import instantiate
from jaxlm.convert.stored import StoredModel
from jaxlm.errors import UserError

_TEXT = "In 1905, a naïve clerk wrote four papers.\n\n1. They changed physics  for good."


class Comparison(NamedTuple):
    difference: float
    largest_logit: float
    same_ids: bool | None
    """Whether `AutoTokenizer` agrees on a text. None if the export has no such tokenizer."""


def compare(source: StoredModel, export: Path, format: str) -> Comparison:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    config = source.config
    ids = np.random.default_rng(0).integers(config.vocab_size, size=(2, min(64, config.max_position_embeddings)))
    with torch.no_grad():
        theirs = _load(export, format, config.causal).eval()(torch.tensor(ids)).logits.numpy()
    ours = np.asarray(instantiate(source, export, "fp32")(ids))
    same_ids = None
    if format == "hf" and source.tokenizer:
        same_ids = transformers.AutoTokenizer.from_pretrained(export)(_TEXT).input_ids == source.tokenizer.encode(_TEXT)
    return Comparison(float(np.abs(ours - theirs).max()), float(np.abs(ours).max()), same_ids)


def _load(export: Path, format: str, causal: bool) -> torch.nn.Module:
    options: dict[str, Any] = {"dtype": torch.float32, "output_loading_info": True}
    if int(transformers.__version__.partition(".")[0]) >= 5:
        options["experts_implementation"] = "eager"  # the default needs widths that are multiples of 16 bytes
    if format == "hf":
        auto = transformers.AutoModelForCausalLM if causal else transformers.AutoModelForMaskedLM
        model, info = auto.from_pretrained(export, **options)
    else:
        stored = bridge.read_checkpoint(export)
        config = transformers.AutoConfig.for_model(**bridge.config_to_hf(stored.config, "float32"))
        arrays = bridge.tensors_to_hf(stored.weights, stored.config)
        tensors = {key: torch.tensor(array.astype(np.float32)) for key, array in arrays.items()}
        kind = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
        model, info = kind.from_pretrained(None, config=config, state_dict=tensors, **options)
    if faults := {name: keys for name, keys in info.items() if keys}:
        raise UserError(f"transformers does not load {export} whole: {faults}")
    return model
