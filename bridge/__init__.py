"""Converts models between jaxlm's form and Hugging Face's, on NumPy arrays and plain dicts.

It imports neither jaxlm, JAX nor torch.
"""

from bridge.configs import config_from_hf, config_to_hf
from bridge.errors import BridgeError
from bridge.safetensors_files import read_safetensors, write_safetensors
from bridge.tensors import LazyTensors, tensors_from_hf, tensors_to_hf
from bridge.torch_files import read_torch

__all__ = [
    "BridgeError",
    "LazyTensors",
    "config_from_hf",
    "config_to_hf",
    "read_safetensors",
    "read_torch",
    "tensors_from_hf",
    "tensors_to_hf",
    "write_safetensors",
]
