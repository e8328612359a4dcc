"""Attention with a sigmoid gate on its output (arXiv 2505.06708), in place of each layer's usual attention."""

import sys

import jax

import jaxlm
from jaxlm import nn


class GatedAttention(nn.GroupedQueryAttention):
    def __init__(self, config):
        super().__init__(config)
        self.gate_proj = nn.Linear(config.hidden_size, config.num_attention_heads * config.head_size)

    def __call__(self, x, inputs, cache):
        q, k, v = self.project(x)
        out, cache = nn.attend(inputs.rotate(q), inputs.rotate(k), v, inputs, cache)
        return self.o_proj(out * jax.nn.sigmoid(self.gate_proj(x))), cache


def build(config):
    model = nn.Decoder(config)
    for layer in model.layers:
        layer.self_attn = GatedAttention(config)
    return model


if __name__ == "__main__":
    config = sys.argv[1] if len(sys.argv) > 1 else "tiny"
    run = jaxlm.train(config, {"run_dir": "runs/own_attention"}, model=build)
    model, tokenizer = jaxlm.load(run, model=build)
    print(jaxlm.generate(model, tokenizer, "The", max_new_tokens=20))
