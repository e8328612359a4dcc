"""Opens anything that holds a model: a run, here or remote, a Hugging Face folder or a Hub id."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import bridge
from jaxlm.checkpoints.checksums import WEIGHTS
from jaxlm.checkpoints.choosing import Step
from jaxlm.checkpoints.locating import is_remote, locate
from jaxlm.checkpoints.run_folder import RunFolder
from jaxlm.config import ModelConfig, updated
from jaxlm.errors import UserError
from jaxlm.files import read_json
from jaxlm.hub import folder_of
from jaxlm.tokenizer.base import Tokenizer
from jaxlm.tokenizer.loading import HUB_FILES, load_tokenizer, require_fit, tokenizer_in

Tensors = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class StoredModel:
    config: ModelConfig
    tokenizer: Tokenizer | None
    generation_config: dict[str, Any]
    origin: str
    """A sentence for the model card."""
    read: Callable[[], Tensors]
    """Gives the weights by jaxlm's names, in their stored dtypes. Nothing is downloaded or read before."""


def open_model(
    ref: str | Path, step: Step = None, tokenizer: str | None = None, overrides: Mapping[str, Any] | None = None
) -> StoredModel:
    overrides = {name.removeprefix("model.").replace("-", "_"): value for name, value in (overrides or {}).items()}
    folder = None if is_remote(ref) else folder_of(str(ref), (*HUB_FILES, "generation_config.json"))
    if folder is None or RunFolder(folder).is_run():
        model = _open_run(*locate(str(folder or ref), step, WEIGHTS), overrides)
    elif not (folder / "config.json").is_file():
        raise UserError(f"{ref} has no config.json. A model is a run folder, a Hugging Face folder or a Hub id.")
    elif step is not None:
        raise UserError(f"--step {step} chooses a checkpoint of a run folder, and {ref} is not one. Leave it out.")
    else:
        model = _open_hugging_face(str(ref), folder, overrides)
    if tokenizer is not None:
        model = dataclasses.replace(model, tokenizer=load_tokenizer(tokenizer))
    if model.tokenizer is not None:
        require_fit(model.tokenizer, model.config.vocab_size)
    return model


@contextlib.contextmanager
def bridging(ref: object) -> Iterator[None]:
    try:
        yield
    except bridge.BridgeError as error:
        raise UserError(f"{ref}: {error}") from error


def _open_run(run: RunFolder, chosen: int, overrides: Mapping[str, Any]) -> StoredModel:
    from jaxlm.checkpoints import store  # late, as Orbax takes a second to import

    config = _checked(run.config().model, overrides)

    def read() -> Tensors:
        tensors = store.read_item(run, chosen, "params") | store.read_item(run, chosen, "buffers")
        with bridging(run.path):  # a round trip checks the tensors against a config that may have been overridden
            plain = dataclasses.asdict(config)
            return _guarded(bridge.tensors_from_hf(bridge.tensors_to_hf(tensors, plain), plain), run.path)

    tokens = run.progress(chosen).tokens
    origin = f"Trained with jaxlm for {chosen:,} steps, on {tokens:,} tokens." if chosen else "Converted with jaxlm."
    return StoredModel(config, run.tokenizer(), run.generation_config(), origin, read)


def _open_hugging_face(ref: str, folder: Path, overrides: Mapping[str, Any]) -> StoredModel:
    generation = read_json(file) if (file := folder / "generation_config.json").is_file() else {}
    stored = read_json(folder / "config.json") | {key: overrides[key] for key in ["model_type"] if key in overrides}
    with bridging(ref):
        values = bridge.config_from_hf(stored)
    if generation.get("eos_token_id") is not None:  # these are the ids at which transformers stops
        values["eos_token_id"] = generation["eos_token_id"]
    config = _checked(ModelConfig(), values | dict(overrides))

    def read() -> Tensors:
        with bridging(ref):
            tensors = bridge.read_safetensors(folder_of(ref, ("model*.safetensors", "model.safetensors.index.json")))
            return _guarded(bridge.tensors_from_hf(tensors, dataclasses.asdict(config)), ref)

    return StoredModel(config, tokenizer_in(folder), generation, "Converted with jaxlm.", read)


def _checked(config: ModelConfig, changes: Mapping[str, Any]) -> ModelConfig:
    config = updated(config, changes, "model.")
    config.check()
    return config


def _guarded(tensors: Tensors, ref: object) -> Tensors:
    """The same tensors, with a fault that shows only on reading one reported as the user's to fix."""
    return bridge.LazyTensors({name: bridging(ref)(lambda name=name: tensors[name]) for name in tensors})
