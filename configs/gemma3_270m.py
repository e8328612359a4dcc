"""Fine-tunes Gemma 3 270M on plain text. Pass your data with --data.train.

Accept the model's licence on the Hub first, and run `hf auth login`.
"""

from jaxlm.config import Config, ModelConfig, updated


def config() -> Config:
    # This repeats the model's config.json, so that the training step can be compiled without a download.
    model = ModelConfig(
        model_type="gemma3_text",
        vocab_size=262144,
        hidden_size=640,
        intermediate_size=2048,
        num_hidden_layers=18,
        num_attention_heads=4,
        num_key_value_heads=1,
        head_dim=256,
        max_position_embeddings=32768,
        rms_norm_eps=1e-6,
        rope_theta=1e6,
        sliding_window=512,
    )
    return updated(
        Config(init_from=("google/gemma-3-270m",), model=model),
        {
            "data": {"train": ["builtin"], "seq_len": 2048},
            "train": {"steps": 500, "batch_size": 16},
            "optimizer.lr": 5e-5,
            "schedule.warmup": 0.05,
            "validation.every": 100,
            "sample.every": 100,
        },
    )
