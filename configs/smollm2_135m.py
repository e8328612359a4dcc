"""Pre-trains SmolLM2-135M on one GPU, on 2.6 billion tokens of Cosmopedia-v2, which is about 20 per parameter."""

from jaxlm.config import Config, DataConfig, ModelConfig, OptimizerConfig, ScheduleConfig, TrainConfig


def config() -> Config:
    return Config(
        model=ModelConfig(
            vocab_size=49152,
            hidden_size=576,
            intermediate_size=1536,
            num_hidden_layers=30,
            num_attention_heads=9,
            num_key_value_heads=3,
            initializer_range=1 / 24,
        ),
        data=DataConfig(
            train=("hf:HuggingFaceTB/smollm-corpus:cosmopedia-v2",),
            tokenizer="HuggingFaceTB/SmolLM2-135M",
            seq_len=2048,
        ),
        train=TrainConfig(steps=20_000, batch_size=64),
        # The weight decay suits this number of steps and this batch size; see docs/training.md.
        optimizer=OptimizerConfig(lr=1e-3, weight_decay=0.22),
        schedule=ScheduleConfig(warmup=1000),
    )
