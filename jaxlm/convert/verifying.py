"""Loads an export in transformers, and compares its logits with those that jaxlm computes for the source model."""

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
    """The largest absolute difference between two logits."""
    largest_logit: float
    same_ids: bool | None
    """Whether `AutoTokenizer` gives the same ids for a text. None if the export has no tokenizer for it to load."""


def compare(source: StoredModel, export: Path, format: str) -> Comparison:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    config = source.config
    length = min(64, config.max_position_embeddings)
    ids = np.random.default_rng(0).integers(config.vocab_size, size=(2, length))
    with torch.no_grad():
        theirs = _load_in_transformers(export, format, config.causal)(torch.tensor(ids)).logits.numpy()
    ours = np.asarray(instantiate(source, export, "fp32")(ids))

    same_ids = None
    if format == "hf" and source.tokenizer:
        their_tokenizer = transformers.AutoTokenizer.from_pretrained(export)
        same_ids = their_tokenizer(_TEXT).input_ids == source.tokenizer.encode(_TEXT)
    return Comparison(float(np.abs(ours - theirs).max()), float(np.abs(ours).max()), same_ids)


def _load_in_transformers(export: Path, format: str, causal: bool) -> torch.nn.Module:
    options: dict[str, Any] = {"dtype": torch.float32, "output_loading_info": True}
    major_version = int(transformers.__version__.partition(".")[0])
    if major_version >= 5:
        options["experts_implementation"] = "eager"  # the default needs widths that are multiples of 16 bytes
    if format == "hf":
        auto_class = transformers.AutoModelForCausalLM if causal else transformers.AutoModelForMaskedLM
        model, info = auto_class.from_pretrained(export, **options)
    else:
        checkpoint = bridge.read_checkpoint(export)
        config = transformers.AutoConfig.for_model(**bridge.config_to_hf(checkpoint.config, "float32"))
        arrays = bridge.tensors_to_hf(checkpoint.weights, checkpoint.config)
        state_dict = {key: torch.tensor(array.astype(np.float32)) for key, array in arrays.items()}
        model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
        model, info = model_class.from_pretrained(None, config=config, state_dict=state_dict, **options)
    problems = {kind: keys for kind, keys in info.items() if keys}
    if problems:
        raise UserError(f"transformers cannot match all the tensors of {export}: {problems}. Do not use this export.")
    return model.eval()
