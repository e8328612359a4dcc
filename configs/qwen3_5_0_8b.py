"""Fine-tunes the text model of Qwen3.5-0.8B on plain text. Pass your data with --data.train."""

from jaxlm.config import Config, ModelConfig, updated


def config() -> Config:
    # These are the model's sizes, so that the training step can be compiled without a download.
    model = ModelConfig(
        model_type="qwen3_5_text",
        vocab_size=248320,
        hidden_size=1024,
        intermediate_size=3584,
        num_hidden_layers=24,
        num_attention_heads=8,
        num_key_value_heads=2,
        head_dim=256,
        layer_types=("linear_attention", "linear_attention", "linear_attention", "full_attention"),
        max_position_embeddings=262144,
        rms_norm_eps=1e-6,
        rope_theta=1e7,
        partial_rotary_factor=0.25,
    )
    return updated(
        Config(init_from=("Qwen/Qwen3.5-0.8B",), model=model),
        {
            "data": {"train": ["builtin"], "seq_len": 2048, "mask_documents": True},
            "train": {"steps": 500, "batch_size": 16},
            "optimizer.lr": 2e-5,
            "schedule.warmup": 0.05,
            "validation.every": 100,
            "sample.every": 100,
        },
    )
