"""Trains a model of 0.5M parameters, which learns English words on a laptop in two minutes, with no download."""

from jaxlm.config import (
    Config,
    DataConfig,
    LogConfig,
    ModelConfig,
    OptimizerConfig,
    SampleConfig,
    ScheduleConfig,
    TrainConfig,
    ValidationConfig,
)


def config() -> Config:
    return Config(
        model=ModelConfig(
            vocab_size=2048,
            hidden_size=96,
            intermediate_size=256,
            num_hidden_layers=3,
            num_attention_heads=3,
            num_key_value_heads=1,
            max_position_embeddings=128,
        ),
        data=DataConfig(train=("builtin",), tokenizer="bpe", seq_len=128),
        train=TrainConfig(steps=800, batch_size=16),
        optimizer=OptimizerConfig(lr=5e-3, weight_decay=0.1),
        schedule=ScheduleConfig(warmup=50),
        log=LogConfig(every=50),
        validation=ValidationConfig(every=200),
        sample=SampleConfig(every=200),
    )
