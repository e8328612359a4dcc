"""A minimal gated recurrence (minGRU, arXiv 2410.01201) in place of the attention in every other layer."""

import sys

import jax
import jax.numpy as jnp
from flax import nnx

import jaxlm
from jaxlm import nn


class MinGRU(nnx.Module):
    def __init__(self, width):
        self.in_proj = nn.Linear(width, 2 * width)
        self.out_proj = nn.Linear(width, width)

    def __call__(self, x, inputs, cache):
        def step(state, token):
            gate, candidate = token
            state += jax.nn.sigmoid(gate) * (candidate - state)
            return state, state

        gates_and_candidates = jnp.split(self.in_proj(x), 2, axis=-1)
        states, cache = nn.recur(step, jnp.zeros_like(x[:, 0]), gates_and_candidates, inputs, cache)
        return self.out_proj(states), cache


def build(config):
    model = nn.Decoder(config)
    for layer in model.layers[::2]:
        layer.self_attn = MinGRU(config.hidden_size)
    return model


if __name__ == "__main__":
    config = sys.argv[1] if len(sys.argv) > 1 else "tiny"
    run = jaxlm.train(config, {"run_dir": "runs/own_recurrence"}, model=build)
    model, tokenizer = jaxlm.load(run, model=build)
    print(jaxlm.generate(model, tokenizer, "The", max_new_tokens=20))
