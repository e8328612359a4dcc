"""Trains a model of 5M parameters with Muon. The learning rate stays constant, and then decays to 0."""

from jaxlm.config import Config, DataConfig, ModelConfig, OptimizerConfig, ScheduleConfig, TrainConfig


def config() -> Config:
    return Config(
        model=ModelConfig(
            vocab_size=8192,
            hidden_size=256,
            intermediate_size=704,
            num_hidden_layers=4,
            num_attention_heads=4,
            num_key_value_heads=2,
            max_position_embeddings=128,
        ),
        data=DataConfig(train=("builtin",), tokenizer="bpe", seq_len=128),
        train=TrainConfig(steps=300, batch_size=16),
        optimizer=OptimizerConfig(kind="muon", lr=4e-3, weight_decay=0.1, muon_momentum=0.8),
        schedule=ScheduleConfig(kind="wsd", warmup=0.03, decay=0.6, final_ratio=0),
    )
