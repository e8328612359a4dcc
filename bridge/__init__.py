"""Converts models and their optimizers between jaxlm and PyTorch, working on NumPy arrays and plain dicts.

The bridge does not import jaxlm, JAX or torch, so it can be used on its own.
"""

from bridge.adapters import adapter_from_peft, adapter_to_peft
from bridge.checkpoints import Checkpoint, Layout, checkpoint_from, read_checkpoint, read_weights
from bridge.configs import config_from_hf, config_to_hf
from bridge.errors import BridgeError
from bridge.files.pickles import StandIn
from bridge.files.safetensors_files import read_safetensors, write_safetensors
from bridge.files.torch_files import read_torch
from bridge.optimizers import AdamW, Muon
from bridge.saving import checkpoint_to_torch
from bridge.tensors import LazyTensors, tensors_from_hf, tensors_to_hf

__all__ = [
    "AdamW",
    "BridgeError",
    "Checkpoint",
    "Layout",
    "LazyTensors",
    "Muon",
    "StandIn",
    "adapter_from_peft",
    "adapter_to_peft",
    "checkpoint_from",
    "checkpoint_to_torch",
    "config_from_hf",
    "config_to_hf",
    "read_checkpoint",
    "read_safetensors",
    "read_torch",
    "read_weights",
    "tensors_from_hf",
    "tensors_to_hf",
    "write_safetensors",
]
