"""Writes a PyTorch or a Lightning checkpoint. It holds plain data alone, so `torch.load` takes it in its safe mode.

An imported model goes back under its own keys, with its RoPE tables, entry names, groups and scheduler state. If the
schedule has changed since, that state holds its position alone. A model begun here gets its family's keys, in a dict of
`model_state_dict`, `optimizer_state_dict`, `scheduler_state_dict` and `step`, with the decayed parameters as the first
group. With Muon, the optimizers are a list of AdamW and Muon. For Lightning, keys that did not come from it get the
prefix `model.`. The file also holds `config` and `tokenizer`, so jaxlm reads it with no flags.
"""

import dataclasses
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

import bridge
from jaxlm.convert.adapters import PROMPT_FILES
from jaxlm.convert.stored import StoredModel
from jaxlm.models.adapters import PROMPT


def write_torch(model: StoredModel, file: Path, *, lightning: bool, weights_only: bool) -> None:
    training = None if weights_only else model.training()
    with tempfile.TemporaryDirectory() as folder:
        if model.tokenizer is not None:
            model.tokenizer.save(Path(folder))
        tokenizer = {entry.name: entry.read_bytes() for entry in sorted(Path(folder).iterdir())}
    content = bridge.checkpoint_to_torch(
        dataclasses.asdict(model.config),
        model.read(),
        training.adamw if training else None,
        step=training.step if training else None,
        layout=training.layout if training else model.layout,
        lightning=lightning,
        tokenizer=tokenizer,
    )
    _save(content, file)


def write_prompt(model: StoredModel, folder: Path) -> None:
    """The prompt as an embedding's state_dict, and where it started as a bare tensor."""
    assert model.adapter is not None
    folder.mkdir()
    for name, array in model.adapter.weights.items():
        _save({"weight": array} if name == PROMPT else array, folder / PROMPT_FILES[name])


def _save(content: object, file: Path) -> None:
    try:
        with file.open("wb") as stream:  # given a path, torch would name its records after the scratch file
            torch.save(_with_tensors(content, {}), stream)
    except RuntimeError as error:  # after a write has failed, torch fails again in closing the archive
        raise error.__context__ or error from None


def _with_tensors(value: object, made: dict[int, torch.Tensor]) -> Any:
    """An array that appears twice becomes one tensor, so that tied weights share their storage."""
    if isinstance(value, dict):
        return {key: _with_tensors(inner, made) for key, inner in value.items()}
    if isinstance(value, list):
        return [_with_tensors(inner, made) for inner in value]
    if not isinstance(value, np.ndarray):
        return value
    if id(value) not in made:
        own = np.require(value, requirements=["C", "W"])
        made[id(value)] = torch.from_numpy(own.view(f"i{own.itemsize}")).view(getattr(torch, own.dtype.name))
    return made[id(value)]
