"""Trains LoRA on the attention layers of SmolLM2-135M, on plain text. Pass your data with --data.train."""

from jaxlm.config import Config, updated


def config() -> Config:
    return updated(
        Config(init_from=("HuggingFaceTB/SmolLM2-135M",)),
        {
            "adapter": {"kind": "lora", "rank": 16, "alpha": 32, "targets": ["q_proj", "k_proj", "v_proj", "o_proj"]},
            "data": {"train": ["builtin"], "seq_len": 512},
            "train": {"steps": 200, "batch_size": 4},
            "optimizer": {"lr": 5e-4, "weight_decay": 0},
            "schedule.warmup": 0.05,
            "validation": {"every": 100, "batches": 4},
            "sample.every": 100,
        },
    )
