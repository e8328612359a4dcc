"""Frozen dataclasses that describe a run, and the ways to load and change them."""

from jaxlm.config.loading import load_config
from jaxlm.config.model import ModelConfig
from jaxlm.config.run import Config, Stage
from jaxlm.config.sections import (
    AdapterConfig,
    CheckpointConfig,
    DataConfig,
    DebugConfig,
    KernelConfig,
    LogConfig,
    ObjectiveConfig,
    OptimizerConfig,
    ParallelConfig,
    RouterConfig,
    SampleConfig,
    ScheduleConfig,
    TrainConfig,
    ValidationConfig,
    WandbConfig,
)
from jaxlm.config.values import updated

__all__ = [
    "AdapterConfig",
    "CheckpointConfig",
    "Config",
    "DataConfig",
    "DebugConfig",
    "KernelConfig",
    "LogConfig",
    "ModelConfig",
    "ObjectiveConfig",
    "OptimizerConfig",
    "ParallelConfig",
    "RouterConfig",
    "SampleConfig",
    "ScheduleConfig",
    "Stage",
    "TrainConfig",
    "ValidationConfig",
    "WandbConfig",
    "load_config",
    "updated",
]
