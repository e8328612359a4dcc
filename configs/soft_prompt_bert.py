"""Trains a soft prompt of 16 vectors with which a frozen BERT classifies the sentiment of SST-2's film reviews."""

from jaxlm.config import Config, updated


def config() -> Config:
    return updated(
        Config(init_from=("google-bert/bert-base-uncased",)),
        {
            "adapter": {"kind": "prompt", "length": 16, "init_text": "Is this review of a film good or bad? It is"},
            "data": {"task": "classification", "train": ["hf:stanfordnlp/sst2"], "labels": ["0=bad", "1=good"]},
            "data.seq_len": 64,
            "train": {"steps": 300, "batch_size": 16},
            "optimizer": {"lr": 0.01, "weight_decay": 0},
            "schedule": {"kind": "linear", "warmup": 0.05},
            "validation": {"every": 100, "batches": 0},
            "sample.every": 0,
        },
    )
