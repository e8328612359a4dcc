"""Opens and writes a Hugging Face folder. One that is opened may be a download from the Hub."""

import dataclasses
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import bridge
from jaxlm.config import ModelConfig
from jaxlm.convert.formats.from_torch import parse_overrides, training_of
from jaxlm.convert.stored import (
    WITHOUT_OPTIMIZER,
    StoredModel,
    Tensors,
    Training,
    guard_tensors,
    override_config,
    translate_errors,
)
from jaxlm.files import expand_home, json_bytes, read_json, read_json_if_any
from jaxlm.hub import folder_of
from jaxlm.tokenizer.loading import HUB_FILES, tokenizer_in

DESCRIPTION = (*HUB_FILES, "generation_config.json")
"""The files of a model besides its weights, which are downloaded only when they are read."""


def open_hugging_face(ref: str, folder: Path, overrides: Mapping[str, Any]) -> StoredModel:
    generation = read_json_if_any(folder / "generation_config.json")
    stored = read_json(folder / "config.json") | {key: overrides[key] for key in ["model_type"] if key in overrides}
    with translate_errors(ref):
        values = bridge.config_from_hf(stored)
    if generation.get("eos_token_id") is not None:  # these are the ids at which transformers stops
        values["eos_token_id"] = generation["eos_token_id"]
    config = override_config(ModelConfig(), values | dict(overrides))

    pinned = None if expand_home(ref).exists() else f"{ref.partition('@')[0]}@{folder.name}"

    @functools.cache
    def read() -> Tensors:
        found = folder_of(pinned or ref, ("model*.safetensors", "model.safetensors.index.json"))
        found = found if any(found.glob("model*.safetensors")) else folder_of(pinned or ref, ("pytorch_model*.bin*",))
        with translate_errors(ref):
            return guard_tensors(bridge.tensors_from_hf(bridge.read_weights(found), dataclasses.asdict(config)), ref)

    def training() -> Training | None:
        """transformers' Trainer saves the optimizer and the scheduler beside the model."""
        files = {file.stem: file for file in (folder / "optimizer.pt", folder / "scheduler.pt") if file.is_file()}
        if "optimizer" not in files:
            return None
        plain = dataclasses.asdict(config)
        with translate_errors(ref, WITHOUT_OPTIMIZER):
            content = {f"{name}_state_dict": bridge.read_torch(file) for name, file in files.items()}
            content |= {"model_state_dict": dict(bridge.tensors_to_hf(read(), plain)), "config": stored}
            file = folder / "training_args.bin"
            content |= {"args": bridge.read_torch(file)} if file.is_file() else {}
            return training_of(ref, bridge.checkpoint_from(content, **parse_overrides(overrides)))

    path = None if pinned else str(folder.resolve())
    tokenizer = tokenizer_in(folder)
    return StoredModel(config, tokenizer, read, training, generation_config=generation, pinned=pinned, path=path)


_MODEL_CARD = """\
---
library_name: transformers
pipeline_tag: {task}
tags:
- jaxlm
---

# {architecture}, {layers} layers of width {width}

{origin} The weights are {dtype}, and the context is {context:,} tokens.

```python
from transformers import pipeline

print(pipeline("{task}", model="path/to/this/folder")("{example}"))
```
"""


def write_hf(model: StoredModel, folder: Path) -> None:
    config = dataclasses.asdict(model.config)
    weights = model.read()
    tensors = bridge.tensors_to_hf(weights, config)
    folder.mkdir()
    bridge.write_safetensors(tensors, folder)
    hf_config = bridge.config_to_hf(config, weights["norm.weight"].dtype.name)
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
        task="text-generation" if model.config.causal else "fill-mask",
        example="The" if model.config.causal else "The [MASK] is blue.",
        origin=model.origin,
        dtype=hf_config["dtype"],
        context=model.config.max_position_embeddings,
    )
    (folder / "README.md").write_bytes(card.encode())
