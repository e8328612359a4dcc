"""Opens a Hugging Face folder, which may be a download from the Hub."""

import dataclasses
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import bridge
from jaxlm.checkpoints.from_torch import training_of, typed
from jaxlm.checkpoints.stored import (
    WITHOUT_OPTIMIZER,
    StoredModel,
    Tensors,
    Training,
    bridging,
    guarded,
    overridden,
)
from jaxlm.config import ModelConfig
from jaxlm.files import expanded, read_json
from jaxlm.hub import folder_of
from jaxlm.tokenizer.loading import HUB_FILES, tokenizer_in

DESCRIPTION = (*HUB_FILES, "generation_config.json")
"""The files of a model besides its weights, which are downloaded only when they are read."""


def open_hugging_face(ref: str, folder: Path, overrides: Mapping[str, Any]) -> StoredModel:
    generation = read_json(file) if (file := folder / "generation_config.json").is_file() else {}
    stored = read_json(folder / "config.json") | {key: overrides[key] for key in ["model_type"] if key in overrides}
    with bridging(ref):
        values = bridge.config_from_hf(stored)
    if generation.get("eos_token_id") is not None:  # these are the ids at which transformers stops
        values["eos_token_id"] = generation["eos_token_id"]
    config = overridden(ModelConfig(), values | dict(overrides))

    pinned = None if expanded(ref).exists() else f"{ref.partition('@')[0]}@{folder.name}"

    @functools.cache
    def read() -> Tensors:
        found = folder_of(pinned or ref, ("model*.safetensors", "model.safetensors.index.json"))
        found = found if any(found.glob("model*.safetensors")) else folder_of(pinned or ref, ("pytorch_model*.bin*",))
        with bridging(ref):
            return guarded(bridge.tensors_from_hf(bridge.read_weights(found), dataclasses.asdict(config)), ref)

    def training() -> Training | None:
        """transformers' Trainer saves the optimizer and the scheduler beside the model."""
        files = {name: file for name in ("optimizer", "scheduler") if (file := folder / f"{name}.pt").is_file()}
        if "optimizer" not in files:
            return None
        plain = dataclasses.asdict(config)
        with bridging(ref, WITHOUT_OPTIMIZER):
            content = {f"{name}_state_dict": bridge.read_torch(file) for name, file in files.items()}
            content |= {"model_state_dict": dict(bridge.tensors_to_hf(read(), plain)), "config": stored}
            content |= {"args": bridge.read_torch(file)} if (file := folder / "training_args.bin").is_file() else {}
            return training_of(ref, bridge.checkpoint_from(content, **typed(overrides)))

    path = None if pinned else str(folder.resolve())
    tokenizer = tokenizer_in(folder)
    return StoredModel(config, tokenizer, read, training, generation_config=generation, pinned=pinned, path=path)
