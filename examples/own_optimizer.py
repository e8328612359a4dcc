"""Lion from optax, with weight decay on the matrices only. The config's schedule and clipping still apply."""

import sys

import optax

import jaxlm


def matrices(params):
    return {name: param.ndim > 1 for name, param in params.items()}


def lion(lr):
    return optax.lion(lr, weight_decay=0.1, mask=matrices)


if __name__ == "__main__":
    config = sys.argv[1] if len(sys.argv) > 1 else "tiny"
    jaxlm.train(config, {"run_dir": "runs/own_optimizer", "optimizer.lr": 1e-3}, optimizer=lion)
