"""Writes a PyTorch or Lightning checkpoint. It holds only plain data, so `torch.load` reads it in its safe mode.

- An imported model is written as its file was: with the same keys, RoPE tables, entry names, parameter groups and
  scheduler state. If the schedule has changed since the import, the scheduler's state holds only its position.
- Any other model gets its family's keys, in a dict of `model_state_dict`, `optimizer_state_dict`,
  `scheduler_state_dict` and `step`. The parameters with weight decay form the first group. With Muon, the optimizer's
  entry is a list of AdamW and Muon.
- In a Lightning checkpoint, keys that did not come from Lightning get the prefix `model.`.
- The file also holds `config` and `tokenizer`, so jaxlm reads it back without any flags.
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
from jaxlm.tokenizer.base import Tokenizer


def write_torch(model: StoredModel, file: Path, *, lightning: bool, weights_only: bool) -> None:
    state = None if weights_only else model.read_training_state()
    content = bridge.checkpoint_to_torch(
        dataclasses.asdict(model.config),
        model.read(),
        state.adamw if state else None,
        step=state.step if state else None,
        layout=state.layout if state else model.layout,
        lightning=lightning,
        tokenizer=_files_of(model.tokenizer) if model.tokenizer else None,
    )
    _save(content, file)


def write_prompt(model: StoredModel, folder: Path) -> None:
    """Writes a soft prompt as the state_dict of an `nn.Embedding`, and its initial value as a bare tensor."""
    assert model.adapter is not None
    folder.mkdir()
    for name, array in model.adapter.weights.items():
        content = {"weight": array} if name == PROMPT else array
        _save(content, folder / PROMPT_FILES[name])


def _files_of(tokenizer: Tokenizer) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save(Path(folder))
        return {file.name: file.read_bytes() for file in sorted(Path(folder).iterdir())}


def _save(content: object, file: Path) -> None:
    try:
        with file.open("wb") as stream:  # given a path, torch would name the zip's records after the scratch file
            torch.save(_arrays_to_tensors(content, {}), stream)
    except RuntimeError as error:  # torch hides a failed write behind a second error, from closing the archive
        raise error.__context__ or error from None


def _arrays_to_tensors(value: object, converted: dict[int, torch.Tensor]) -> Any:
    """Converts every array under `value`. One that appears twice becomes one tensor, so tied weights stay tied."""
    if isinstance(value, dict):
        return {key: _arrays_to_tensors(inner, converted) for key, inner in value.items()}
    if isinstance(value, list):
        return [_arrays_to_tensors(inner, converted) for inner in value]
    if not isinstance(value, np.ndarray):
        return value
    if id(value) not in converted:
        array = np.require(value, requirements=["C_CONTIGUOUS", "WRITEABLE"])
        bits = torch.from_numpy(array.view(f"i{array.itemsize}"))  # from_numpy does not know bfloat16
        converted[id(value)] = bits.view(getattr(torch, array.dtype.name))
    return converted[id(value)]
