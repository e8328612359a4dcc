"""Focal loss (arXiv 1708.02002), which gives less weight to the tokens that the model knows already."""

import sys

import jax.numpy as jnp

import jaxlm


def focal(model, batch):
    logp = jaxlm.token_logprobs(model, batch)  # [rows, time]
    loss = -(batch.weights * (1 - jnp.exp(logp)) ** 2 * logp).sum()
    cross_entropy = -(batch.weights * logp).sum()
    return jaxlm.LossSums(loss, batch.weights.sum(), metrics={"cross_entropy": cross_entropy})


if __name__ == "__main__":
    config = sys.argv[1] if len(sys.argv) > 1 else "tiny"
    jaxlm.train(config, {"run_dir": "runs/own_loss"}, objective=focal)
