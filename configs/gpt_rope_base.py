"""Pre-trains a GPT with RoPE and 171M parameters (arXiv 2403.13638).

It expects the folders data/train and data/validation, and a SentencePiece tokenizer.model of up to 56,000 pieces.
"""

from jaxlm.config import Config, DataConfig, ModelConfig, OptimizerConfig, ScheduleConfig, TrainConfig


def config() -> Config:
    return Config(
        model=ModelConfig(
            model_type="gpt_rope",
            vocab_size=56000,
            hidden_size=768,
            intermediate_size=3072,
            num_hidden_layers=12,
            num_attention_heads=12,
            max_position_embeddings=4096,
            tie_word_embeddings=False,
            dropout=0.1,
        ),
        data=DataConfig(
            train=("data/train",), validation=("data/validation",), tokenizer="tokenizer.model", seq_len=4096
        ),
        train=TrainConfig(steps=20_000, batch_size=48),
        optimizer=OptimizerConfig(lr=6e-4, eps=1e-5, weight_decay=0.1, decay_norms_and_biases=True),
        schedule=ScheduleConfig(kind="constant", warmup=0),
    )
