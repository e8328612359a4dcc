"""Fine-tunes SmolLM2-135M on chats, with the template of SmolLM2-135M-Instruct. Pass yours with --data.train."""

from jaxlm.config import Config, updated


def config() -> Config:
    return updated(
        Config(init_from=("HuggingFaceTB/SmolLM2-135M",)),
        {
            "data": {"task": "chat", "tokenizer": "HuggingFaceTB/SmolLM2-135M-Instruct", "seq_len": 512},
            "data.train": ["hf:HuggingFaceTB/everyday-conversations-llama3.1-2k::train_sft"],
            "train": {"steps": 300, "batch_size": 4},
            "optimizer.lr": 3e-4,
            "schedule.warmup": 0.05,
            "validation": {"every": 100, "batches": 4},
            "sample": {"every": 100, "prompts": ["Hello! What can you do?"]},
        },
    )
