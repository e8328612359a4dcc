"""GRPO: the model answers each question several times, and moves towards the answers that a function rewards more.

    python examples/grpo.py [MODEL]

The task here is subtraction, to be answered with the number alone. For yours, change `make_problems` and `reward`.
"""

import re
import sys

import jax
import jax.numpy as jnp
import numpy as np

import jaxlm

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def make_problems() -> list[dict[str, str]]:
    pairs = [(a, b) for a in range(2, 30) for b in range(1, min(a, 10))]
    return [{"system": "Be brief.", "prompt": f"What is {a} - {b}?", "completion": str(a - b)} for a, b in pairs]


def reward(answer: str, solution: str) -> float:
    """1 for the right number, and as much again if the answer holds no other."""
    numbers = re.findall(r"\d+", answer)
    return float(numbers[-1:] == [solution]) + float(numbers == [solution])


class GRPO:
    def __init__(self, reference: str | None, group: int = 8, beta: float = 0.02, max_new_tokens: int = 16) -> None:
        self.frozen_models = {"reference": reference} if reference else {}
        self.group, self.beta, self.max_new_tokens = group, beta, max_new_tokens

    def rollout(self, run, batch: jaxlm.Batch) -> jaxlm.Batch:
        """On the host, before each step. Each row is one chat, and what it supervises is the solution."""
        prompts, solutions = [], []
        for tokens, targets, weights in zip(batch.tokens, batch.targets, batch.weights, strict=True):
            prompts += [tokens[: weights.argmax() + 1].tolist()] * self.group
            solutions += [run.tokenizer.decode(targets[weights > 0][:-1])] * self.group
        samples = jaxlm.generate_ids(
            run.model, prompts, temperature=1, max_new_tokens=self.max_new_tokens, seed=run.step
        )
        answers = [run.tokenizer.decode(x for x in ids if x not in run.model.config.eos_token_id) for ids in samples]
        rewards = np.array([*map(reward, answers, solutions)], np.float32)
        return self.make_batch(prompts, samples, rewards, batch.tokens.shape[1])

    def make_batch(
        self, prompts: list[list[int]], samples: list[list[int]], rewards: np.ndarray, length: int
    ) -> jaxlm.Batch:
        ids = np.zeros((len(prompts), length + 1), np.int32)
        is_sampled = np.zeros(ids.shape, np.float32)
        for row, (prompt, sample) in enumerate(zip(prompts, samples, strict=True)):
            whole = (prompt + sample)[: length + 1]
            ids[row, : len(whole)] = whole
            is_sampled[row, len(prompt) : len(whole)] = 1
        groups = rewards.reshape(-1, self.group)
        advantages = (groups - groups.mean(1, keepdims=True)) / (groups.std(1, ddof=1, keepdims=True) + 1e-4)
        extras = {"advantage": advantages.reshape(-1, 1), "reward": rewards}
        return jaxlm.Batch(ids[:, :-1], ids[:, 1:], is_sampled[:, 1:], extras=extras)

    def __call__(self, model, batch: jaxlm.Batch, reference=None) -> jaxlm.LossSums:
        """In the step. It is the mean over answers of each one's mean over its tokens."""
        logp = jaxlm.token_logprobs(model, batch)
        ratio = jnp.exp(logp - jax.lax.stop_gradient(logp))  # samples are used once, so it is 1, and needs no clipping
        gap = (jaxlm.token_logprobs(reference, batch) - logp) * batch.weights if reference else jnp.zeros_like(logp)
        kl = jnp.exp(gap) - gap - 1
        shares = batch.weights / jnp.maximum(batch.weights.sum(1, keepdims=True), 1)
        loss = (shares * (self.beta * kl - ratio * batch.extras["advantage"])).sum()
        metrics = {"reward": batch.extras["reward"].sum(), "kl": (shares * kl).sum()}
        return jaxlm.LossSums(loss, len(logp), metrics)


if __name__ == "__main__":
    start = sys.argv[1] if sys.argv[1:] else MODEL
    settings = {
        "run_dir": "runs/grpo",
        "init_from": start,
        "data": {"task": "chat", "pack": False, "seq_len": 48},
        "train": {"steps": 20, "batch_size": 4},
        "optimizer.lr": 1e-5,
        "schedule": {"kind": "constant", "warmup": 0},
        "checkpoint.keep_best": 0,
        "log.every": 1,
        "sample.prompts": ["What is 12 - 5?"],
    }
    jaxlm.train(None, settings, objective=GRPO(reference=start), data=make_problems())
