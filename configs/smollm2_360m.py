"""Pre-trains SmolLM2-360M on one GPU, on 7.2 billion tokens of Cosmopedia-v2, which is about 20 per parameter."""

from jaxlm.config import Config, load_config, updated


def config() -> Config:
    return updated(
        load_config("smollm2_135m"),
        {
            "name": "smollm2_360m",
            "model.hidden_size": 960,
            "model.intermediate_size": 2560,
            "model.num_hidden_layers": 32,
            "model.num_attention_heads": 15,
            "model.num_key_value_heads": 5,
            "model.initializer_range": 0.03227,
            "train.steps": 55_000,
            "optimizer.lr": 8e-4,
            "optimizer.weight_decay": 0.1,
        },
    )
