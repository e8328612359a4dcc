"""A recurrent language model from Flax's own layers, in place of the transformer."""

import sys

from flax import nnx

import jaxlm


class RecurrentModel(nnx.Module):
    def __init__(self, config, rngs):
        width = config.hidden_size
        self.embed = nnx.Embed(config.vocab_size, width, rngs=rngs)
        self.rnn = nnx.RNN(nnx.GRUCell(width, width, rngs=rngs))
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.head = nnx.Linear(width, config.vocab_size, rngs=rngs)

    def __call__(self, ids):
        return self.head(self.dropout(self.rnn(self.embed(ids))))


if __name__ == "__main__":
    config = sys.argv[1] if len(sys.argv) > 1 else "tiny"
    run = jaxlm.train(config, {"run_dir": "runs/own_module"}, model=RecurrentModel)
    model, tokenizer = jaxlm.load(run, model=RecurrentModel)
    print(jaxlm.generate(model, tokenizer, "The", max_new_tokens=20))
