"""Frozen dataclasses that describe a run, and the ways to load and change them."""

from jaxlm.config.loading import load_config
from jaxlm.config.model import ModelConfig
from jaxlm.config.sections import (
    CheckpointConfig,
    Config,
    DataConfig,
    KernelConfig,
    LogConfig,
    OptimizerConfig,
    ParallelConfig,
    RouterConfig,
    SampleConfig,
    TrainConfig,
    ValidationConfig,
)
from jaxlm.config.values import updated

__all__ = [
    "CheckpointConfig",
    "Config",
    "DataConfig",
    "KernelConfig",
    "LogConfig",
    "ModelConfig",
    "OptimizerConfig",
    "ParallelConfig",
    "RouterConfig",
    "SampleConfig",
    "TrainConfig",
    "ValidationConfig",
    "load_config",
    "updated",
]
