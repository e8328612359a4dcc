"""A rollout of one's own: the model trains on the best of its own samples."""

import sys

import numpy as np

import jaxlm

PROMPT_TOKENS = 8


class BestOfFour:
    """Continues the start of each row four times, and trains on the continuation that repeats itself least."""

    def rollout(self, run, batch):
        prompts = batch.tokens[:, :PROMPT_TOKENS].repeat(4, axis=0).tolist()
        length = batch.tokens.shape[1] + 1
        samples = jaxlm.generate_ids(run.model, prompts, max_new_tokens=length - PROMPT_TOKENS, seed=run.step)

        ids = np.zeros((len(batch.tokens), length), np.int32)
        is_sampled = np.zeros(ids.shape, np.float32)
        for row in range(len(ids)):
            best = max(samples[4 * row : 4 * row + 4], key=lambda sample: len(set(sample)))
            ids[row, : PROMPT_TOKENS + len(best)] = prompts[4 * row] + best
            is_sampled[row, PROMPT_TOKENS : PROMPT_TOKENS + len(best)] = 1
        return jaxlm.Batch(ids[:, :-1], ids[:, 1:], is_sampled[:, 1:])

    def __call__(self, model, batch):
        loss = -(batch.weights * jaxlm.token_logprobs(model, batch)).sum()
        return jaxlm.LossSums(loss, batch.weights.sum())


if __name__ == "__main__":
    config = sys.argv[1] if len(sys.argv) > 1 else "tiny"
    jaxlm.train(config, {"run_dir": "runs/own_rollout", "train.steps": 12}, objective=BestOfFour())
