"""Fine-tunes LFM2-350M on plain text. Pass your data with --data.train."""

from jaxlm.config import Config, ModelConfig, updated

ATTENTION_LAYERS = (2, 5, 8, 10, 12, 14)


def config() -> Config:
    # These are the model's sizes, so that the training step can be compiled without a download.
    model = ModelConfig(
        model_type="lfm2",
        vocab_size=65536,
        hidden_size=1024,
        intermediate_size=4608,
        num_hidden_layers=16,
        num_attention_heads=16,
        num_key_value_heads=8,
        layer_types=tuple("full_attention" if index in ATTENTION_LAYERS else "conv" for index in range(16)),
        max_position_embeddings=128000,
        rope_theta=1e6,
    )
    return updated(
        Config(init_from=("LiquidAI/LFM2-350M",), model=model),
        {
            "data": {"train": ["builtin"], "seq_len": 2048, "mask_documents": True},
            "train": {"steps": 500, "batch_size": 16},
            "optimizer.lr": 2e-5,
            "schedule.warmup": 0.05,
            "validation.every": 100,
            "sample.every": 100,
        },
    )
