"""The weights in a Hugging Face folder, in either of its two formats."""

from pathlib import Path

import numpy as np

from bridge.checkpoints import state_dict
from bridge.errors import BridgeError
from bridge.files.safetensors_files import read_safetensors, shards
from bridge.files.torch_files import read_torch
from bridge.tensors import Tensors


def read_weights(folder: Path) -> Tensors:
    """From safetensors or else `pytorch_model.bin`, whole or in shards."""
    if any(folder.glob("model*.safetensors*")) or not any(folder.glob("pytorch_model*.bin*")):
        return read_safetensors(folder)
    tensors: dict[str, np.ndarray] = {}
    for file in shards(folder, "pytorch_model.bin"):
        try:
            tensors |= state_dict(read_torch(file))
        except BridgeError as error:
            raise BridgeError(f"{file}: {error}") from error
    return tensors
