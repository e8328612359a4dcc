"""Pre-trains GPT-2 (124M) on 10 billion tokens of FineWeb, with the batch size and the schedule of llm.c.

As in llm.c and nanoGPT, the vocabulary is padded to 50,304, there is no dropout, and only matrices get weight decay.
"""

from jaxlm.config import Config, DataConfig, ModelConfig, OptimizerConfig, ScheduleConfig, TrainConfig


def config() -> Config:
    return Config(
        model=ModelConfig(
            model_type="gpt2",
            vocab_size=50304,
            hidden_size=768,
            intermediate_size=3072,
            num_hidden_layers=12,
            num_attention_heads=12,
            max_position_embeddings=1024,
        ),
        data=DataConfig(
            train=("hf:HuggingFaceFW/fineweb:sample-10BT",), tokenizer="openai-community/gpt2", seq_len=1024
        ),
        train=TrainConfig(steps=18_865, batch_size=512),
        optimizer=OptimizerConfig(lr=6e-4, weight_decay=0.1),
        schedule=ScheduleConfig(warmup=700, final_ratio=0),
    )
