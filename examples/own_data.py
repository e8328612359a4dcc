"""Trains on a `datasets.Dataset`, which you can filter and map first."""

import itertools
import sys

import datasets

import jaxlm


def spell_out(row):
    return {"text": f"{row['a']} plus {row['b']} is {row['a'] + row['b']}."}


if __name__ == "__main__":
    config = sys.argv[1] if len(sys.argv) > 1 else "tiny"
    pairs = datasets.Dataset.from_list([{"a": a, "b": b} for a, b in itertools.product(range(100), repeat=2)])
    sums = pairs.map(spell_out).shuffle(seed=0)
    settings = {"run_dir": "runs/own_data", "sample.prompts": ["12 plus 30 is"]}
    jaxlm.train(config, settings, data=sums)
