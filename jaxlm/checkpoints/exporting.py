"""Writes any model as a Hugging Face folder."""

import dataclasses
import functools
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

import bridge
from jaxlm.checkpoints.choosing import Step
from jaxlm.checkpoints.references import StoredModel, bridging, open_model
from jaxlm.errors import UserError
from jaxlm.files import atomic, json_bytes, require_vacant

_DTYPES = {"float32": np.float32, "bfloat16": ml_dtypes.bfloat16, "float16": np.float16}

_MODEL_CARD = """\
---
library_name: transformers
pipeline_tag: text-generation
tags:
- jaxlm
---

# {architecture}, {layers} layers of width {width}

{origin} The weights are {dtype}, and the context is {context:,} tokens.

```python
from transformers import pipeline

print(pipeline("text-generation", model="path/to/this/folder")("The")[0]["generated_text"])
```
"""


def export(
    ref: str | Path,
    out: str | Path,
    *,
    format: str = "hf",
    dtype: str | None = None,
    step: Step = None,
    tokenizer: str | None = None,
    **config_overrides: Any,
) -> Path:
    """Writes a folder that transformers loads as it is. The folder appears whole or not at all.

    Args:
        ref: A run folder or its mirror, a Hugging Face folder or a Hub id.
        out: A folder that is empty or does not exist.
        format: `hf`.
        dtype: `float32`, `bfloat16` or `float16`. The default keeps each tensor as it is stored.
        step: A run's checkpoint, by number or as `best`. The default is the latest.
        tokenizer: A tokenizer to write in place of the model's own.
        **config_overrides: Fields of `ModelConfig` to change.
    """
    out = Path(out).expanduser()
    if format != "hf":
        raise UserError(f"The format {format} is not known. Use hf.")
    if dtype is not None and dtype not in _DTYPES:
        raise UserError(f"The dtype {dtype} is not known. Use one of {', '.join(_DTYPES)}.")
    require_vacant(out)
    model = open_model(ref, step, tokenizer, config_overrides)
    try:
        with atomic(out.resolve()) as folder, bridging(ref):
            folder.mkdir()
            _write(model, folder, dtype)
    except OSError as error:
        raise UserError(f"Cannot write {out}: {error.strerror or error}. Choose another place.") from error
    return out


def _write(model: StoredModel, folder: Path, dtype: str | None) -> None:
    config = dataclasses.asdict(model.config)
    tensors = bridge.tensors_to_hf(model.read(), config)

    def convert(key: str) -> np.ndarray:
        array = tensors[key]
        if dtype is None:
            return array
        if key.endswith("e_score_correction_bias"):  # its steps of 0.001 would vanish in 16 bits
            return array.astype(np.float32)
        with np.errstate(over="ignore"):
            narrow = array.astype(_DTYPES[dtype], copy=False)
        if dtype == "float16" and np.isinf(narrow).any():
            raise UserError(f"{key} has values beyond the range of float16. Use --dtype bfloat16 or float32.")
        return narrow

    bridge.write_safetensors(bridge.LazyTensors({key: functools.partial(convert, key) for key in tensors}), folder)
    hf_config = bridge.config_to_hf(config, dtype or tensors["model.norm.weight"].dtype.name)
    (folder / "config.json").write_bytes(json_bytes(hf_config))

    generation = {key: value for key, value in hf_config.items() if key.endswith("_token_id") and value is not None}
    kept = {key: value for key, value in model.generation_config.items() if key != "_from_model_config"}
    (folder / "generation_config.json").write_bytes(json_bytes(kept | generation))
    if model.tokenizer is not None:
        model.tokenizer.save(folder)
    card = _MODEL_CARD.format(
        architecture=hf_config["architectures"][0],
        layers=model.config.num_hidden_layers,
        width=model.config.hidden_size,
        origin=model.origin,
        dtype=hf_config["dtype"],
        context=model.config.max_position_embeddings,
    )
    (folder / "README.md").write_bytes(card.encode())
