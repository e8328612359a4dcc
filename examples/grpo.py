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
    problems = []
    for a in range(2, 30):
        for b in range(1, min(a, 10)):
            problems.append({"system": "Be brief.", "prompt": f"What is {a} - {b}?", "completion": str(a - b)})
    return problems


def reward(answer: str, solution: str) -> float:
    """Gives 2 if the solution is the only number in the answer, 1 if it is the last of several, and otherwise 0."""
    numbers = re.findall(r"\d+", answer)
    if not numbers or numbers[-1] != solution:
        return 0.0
    return 2.0 if len(numbers) == 1 else 1.0


class GRPO:
    """Samples `group` answers to each prompt. `beta` weights the KL penalty against the `reference` model, if any."""

    def __init__(self, reference: str | None, group: int = 8, beta: float = 0.02, max_new_tokens: int = 16) -> None:
        self.frozen_models = {"reference": reference} if reference else {}
        self.group = group
        self.beta = beta
        self.max_new_tokens = max_new_tokens

    def rollout(self, run, batch: jaxlm.Batch) -> jaxlm.Batch:
        """Turns a batch of problems into a batch of sampled answers. It runs on the host, before each step.

        Each row of `batch` is one chat. Its targets with a weight above 0 are the solution and an end token.
        """
        prompts = []
        solutions = []
        for tokens, targets, weights in zip(batch.tokens, batch.targets, batch.weights, strict=True):
            prompt = tokens[: weights.argmax() + 1].tolist()
            solution = run.tokenizer.decode(targets[weights > 0][:-1])
            prompts += [prompt] * self.group
            solutions += [solution] * self.group
        samples = jaxlm.generate_ids(
            run.model, prompts, temperature=1, max_new_tokens=self.max_new_tokens, seed=run.step
        )
        rewards = []
        for sample, solution in zip(samples, solutions, strict=True):
            answer = run.tokenizer.decode(token for token in sample if token not in run.model.config.eos_token_id)
            rewards.append(reward(answer, solution))
        return self.make_batch(prompts, samples, np.array(rewards, np.float32), batch.tokens.shape[1])

    def make_batch(
        self, prompts: list[list[int]], samples: list[list[int]], rewards: np.ndarray, length: int
    ) -> jaxlm.Batch:
        """Makes one row of each prompt and its sample. Its advantage is its reward, standardized within its group."""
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
        """Computes the loss inside the compiled step. It averages over each answer's tokens, then over the answers."""
        logp = jaxlm.token_logprobs(model, batch)
        # Each sample is trained on once, so the ratio to the sampling policy is 1 and needs no clipping.
        ratio = jnp.exp(logp - jax.lax.stop_gradient(logp))
        kl = jnp.zeros_like(logp)
        if reference is not None:
            log_ratio = (jaxlm.token_logprobs(reference, batch) - logp) * batch.weights
            kl = jnp.exp(log_ratio) - log_ratio - 1
        token_weights = batch.weights / jnp.maximum(batch.weights.sum(1, keepdims=True), 1)
        loss = (token_weights * (self.beta * kl - ratio * batch.extras["advantage"])).sum()
        metrics = {"reward": batch.extras["reward"].sum(), "kl": (token_weights * kl).sum()}
        return jaxlm.LossSums(loss, len(logp), metrics)


if __name__ == "__main__":
    start = sys.argv[1] if len(sys.argv) > 1 else MODEL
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
