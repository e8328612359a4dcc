"""The peers' side of `jobs.py`: `python peer_jobs.py KIND MODEL PRECISION BATCH_SIZE` prints its results as JSON.

It is the script that a user of each library would write. It imports nothing of jaxlm, and only what its job needs.
The job's files are in the parent of the working directory.
"""

import json
import statistics
import sys
import time
from pathlib import Path
from typing import Any

_BATCH_RECORDS = 8
_BATCH_ANSWERS = 32  # 4 prompts, with 8 answers each
_MAX_NEW_TOKENS = 128
_DTYPES = {"fp32": "float32", "bf16": "bfloat16"}


def brevity(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """The reward of both sides in GRPO. Its last term keeps the answers of a group from being equal."""
    return [-len(ids) + sum(ids) % 7 for ids in completion_ids]


def train(kind: str, name: str, precision: str, batch_size: int) -> dict[str, float]:
    import datasets
    import peft
    import transformers
    import trl

    step_seconds: list[float] = []

    class Clock(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            step_seconds.append(-time.perf_counter())

        def on_step_end(self, *_: Any, **__: Any) -> None:
            step_seconds[-1] += time.perf_counter()

    settings: dict[str, Any] = {
        "output_dir": "run",
        "use_cpu": True,
        "bf16": precision == "bf16",
        "gradient_checkpointing": False,
        "num_train_epochs": 1,
        "learning_rate": 1e-7,
        "per_device_train_batch_size": batch_size,
        "per_device_eval_batch_size": batch_size,
        "gradient_accumulation_steps": _BATCH_RECORDS // batch_size,
        "eval_strategy": "epoch",
        "report_to": "none",
    }
    common = {
        "train_dataset": datasets.Dataset.from_list(_read("train.jsonl")),
        "eval_dataset": datasets.Dataset.from_list(_read("validation.jsonl")),
        "callbacks": [Clock()],
    }
    trainer: Any
    if kind == "grpo":
        settings |= {"gradient_accumulation_steps": _BATCH_ANSWERS // batch_size, "eval_strategy": "no"}
        config = trl.GRPOConfig(max_completion_length=_MAX_NEW_TOKENS, logging_steps=1, **settings)
        chats = [{"prompt": [{"role": "user", "content": record["prompt"]}]} for record in _read("train.jsonl")]
        trainer = trl.GRPOTrainer(name, brevity, config, datasets.Dataset.from_list(chats), callbacks=[Clock()])
        trainer.train()
        lengths = [entry["completions/mean_length"] for entry in trainer.state.log_history if "reward" in entry]
        return {"steps": sum(step_seconds[1:]), "check": statistics.mean(lengths)}

    if kind == "dpo":
        trainer = trl.DPOTrainer(name, args=trl.DPOConfig(**settings), **common)
    else:
        adapter = peft.LoraConfig(task_type="CAUSAL_LM", r=8, target_modules="all-linear")
        config = trl.SFTConfig(train_sampling_strategy="group_by_length", **settings)
        trainer = trl.SFTTrainer(name, args=config, peft_config=adapter, **common)
    trainer.train()
    (loss,) = (entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry)
    return {"steps": sum(step_seconds), "check": loss}


def answer(name: str, precision: str, batch_size: int) -> dict[str, float]:
    """The prompts are sorted by length, so that a batch has little padding."""
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=_DTYPES[precision])
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    chats = [[{"role": "user", "content": record["prompt"]}] for record in _read("prompts.jsonl")]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
    prompts.sort(key=len)
    answers = []
    for first in range(0, len(prompts), batch_size):
        inputs = tokenizer.pad({"input_ids": prompts[first : first + batch_size]}, return_tensors="pt")
        ids = model.generate(**inputs, do_sample=False, max_new_tokens=_MAX_NEW_TOKENS)
        answers += tokenizer.batch_decode(ids[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    return {"check": statistics.mean(map(len, answers))}


def piqa(name: str, precision: str, batch_size: int) -> dict[str, float]:
    import lm_eval
    import lm_eval.tasks

    output = lm_eval.simple_evaluate(
        "hf",
        {"pretrained": name, "dtype": _DTYPES[precision]},
        tasks=["../piqa.yaml"],
        task_manager=lm_eval.tasks.TaskManager(include_defaults=False),
        batch_size=batch_size,
        device="cpu",
        log_samples=False,
    )
    return {"check": output["results"]["local_piqa"]["acc,none"]}


def _read(name: str) -> list[dict[str, Any]]:
    return [json.loads(line) for line in Path("..", name).read_bytes().splitlines()]


def main(kind: str, name: str, precision: str, batch_size: str) -> None:
    if kind == "answer":
        results = answer(name, precision, int(batch_size))
    elif kind == "piqa":
        results = piqa(name, precision, int(batch_size))
    else:
        results = train(kind, name, precision, int(batch_size))
    print("\n" + json.dumps(results))


if __name__ == "__main__":
    sys.path.remove(str(Path(__file__).parent))  # its modules would hide libraries of the same name
    main(*sys.argv[1:])
