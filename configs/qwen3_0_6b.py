"""Fine-tunes Qwen3-0.6B on plain text. Pass your data with --data.train, and add --data.task chat for chats."""

from jaxlm.config import Config, ModelConfig, updated


def config() -> Config:
    # This repeats the model's config.json, so that the training step can be compiled without a download.
    model = ModelConfig(
        model_type="qwen3",
        vocab_size=151936,
        hidden_size=1024,
        intermediate_size=3072,
        num_hidden_layers=28,
        num_attention_heads=16,
        num_key_value_heads=8,
        head_dim=128,
        max_position_embeddings=40960,
        rms_norm_eps=1e-6,
        rope_theta=1e6,
    )
    return updated(
        Config(init_from=("Qwen/Qwen3-0.6B",), model=model),
        {
            "data": {"train": ["builtin"], "seq_len": 2048},
            "train": {"steps": 500, "batch_size": 16},
            "optimizer.lr": 2e-5,
            "schedule.warmup": 0.05,
            "validation.every": 100,
            "sample.every": 100,
        },
    )
