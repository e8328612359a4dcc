"""A `datasets.Dataset` as the training data, after any filtering and mapping of yours."""

import sys

import datasets

import jaxlm


def spell_out(row):
    return {"text": f"{row['a']} plus {row['b']} is {row['a'] + row['b']}."}


if __name__ == "__main__":
    config = sys.argv[1] if sys.argv[1:] else "tiny"
    pairs = datasets.Dataset.from_list([{"a": a, "b": b} for a in range(100) for b in range(100)])
    sums = pairs.map(spell_out).shuffle(seed=0)
    settings = {"run_dir": "runs/own_data", "sample.prompts": ["12 plus 30 is"]}
    jaxlm.train(config, settings, data=sums)
