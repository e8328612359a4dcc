"""Opens anything that holds a model: a run, here or remote, a Hugging Face folder, a Hub id or a PyTorch file."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxlm.checkpoints.adapters import PEFT_CONFIG, adapted, read_adapter
from jaxlm.checkpoints.bases import name_for_peft
from jaxlm.checkpoints.choosing import Step
from jaxlm.checkpoints.from_hf import DESCRIPTION, open_hugging_face
from jaxlm.checkpoints.from_run import open_run
from jaxlm.checkpoints.from_torch import open_file
from jaxlm.checkpoints.locating import is_remote
from jaxlm.checkpoints.run_folder import RunFolder
from jaxlm.checkpoints.stored import Adapter, StoredModel
from jaxlm.config import ModelConfig
from jaxlm.errors import UserError
from jaxlm.files import read_json
from jaxlm.hub import folder_of
from jaxlm.tokenizer.loading import load_tokenizer, require_fit, tokenizer_in


def open_model(
    ref: str | Path,
    step: Step = None,
    tokenizer: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    adapter: str | Path | None = None,
) -> StoredModel:
    overrides = {name.removeprefix("model.").replace("-", "_"): value for name, value in (overrides or {}).items()}
    path = None if is_remote(ref) else folder_of(str(ref), (*DESCRIPTION, PEFT_CONFIG))
    if path is None or RunFolder(path).is_run():
        model = open_run(str(path or ref), step, overrides)
    elif step is not None:
        raise UserError(f"--step {step} chooses a checkpoint of a run folder, and {ref} is not one. Leave it out.")
    elif path.is_file():
        model = open_file(path, overrides, wants_tokenizer=tokenizer is None)
    elif (path / PEFT_CONFIG).is_file() and not (path / "config.json").is_file():
        if not (base := (peft := read_json(path / PEFT_CONFIG)).get("base_model_name_or_path")):
            raise UserError(f"{ref} is an adapter that names no base. Give the base as MODEL, and this as --adapter.")
        base += f"@{peft['revision']}" if peft.get("revision") and not Path(base).exists() else ""
        model = open_model(base, None, str(path) if tokenizer_in(path) else None, overrides, adapter=ref)
    elif (path / "config.json").is_file():
        model = open_hugging_face(str(ref), path, overrides)
    else:
        raise UserError(f"{ref} has no config.json. Give a run folder, a Hugging Face model, or a PyTorch file itself.")
    if tokenizer is not None:
        model = dataclasses.replace(model, tokenizer=load_tokenizer(tokenizer))
    if model.tokenizer is not None:
        require_fit(model.tokenizer, model.config.vocab_size)
    if adapter is None:
        return model
    if trained := _adapter_run(str(adapter)):  # its data settings say how the adapter is used
        model = dataclasses.replace(model, data=trained.data)
    found = trained.adapter if trained and trained.adapter else open_adapter(str(adapter), model.config)
    return adapted(model, found._replace(base=name_for_peft(model, str(ref))), adapter)


def open_adapter(ref: str, config: ModelConfig) -> Adapter:
    """From a run that trained one, a PEFT folder or Hub id, or a soft prompt's file."""
    if (trained := _adapter_run(ref)) is None:
        return read_adapter(folder_of(ref, ("adapter_*", "*soft_prompt.pt")), config)
    if trained.adapter is None:
        raise UserError(f"{ref} trained a whole model, and no adapter. Give it as the MODEL.")
    return trained.adapter


def _adapter_run(ref: str) -> StoredModel | None:
    return open_run(ref, None, {}) if is_remote(ref) or RunFolder(Path(ref).expanduser()).is_run() else None
