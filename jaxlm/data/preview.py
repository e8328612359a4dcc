"""Shows training examples as text, exactly as the model gets them."""

import itertools

import numpy as np

from jaxlm.data.corpus import Corpus
from jaxlm.data.tasks.example_rows import ExampleTask
from jaxlm.data.tasks.examples import Example
from jaxlm.tokenizer.base import Tokenizer

LEGEND = "The text between ⟦ and ⟧ is supervised."


def show_examples(corpus: Corpus, count: int) -> list[str]:
    if corpus.config.samples_answers:
        return [_show_prompt(example, corpus.tokenizer) for example in take_examples(corpus, count)]
    shown = [show_example(example, corpus.tokenizer) for example in take_examples(corpus, count)]
    if corpus.config.task != "preference":
        return shown
    return [f"chosen, {chosen}\nrejected, {rejected}" for chosen, rejected in zip(shown[::2], shown[1::2], strict=True)]


def take_examples(corpus: Corpus, count: int) -> list[Example]:
    """Returns the first examples of an open corpus. For running text, those are the first rows of the run."""
    if isinstance(corpus.task, ExampleTask):
        return corpus.task.take_first_examples(count)
    rows = [corpus.row(position) for position in range(count)]
    return [Example(row[:-1], row[1:], np.ones(len(row) - 1, bool)) for row in rows]


def _show_prompt(example: Example, tokenizer: Tokenizer) -> str:
    return f"{len(example.tokens):,} tokens\n{tokenizer.decode_after([], example.tokens.tolist())}⟦a sampled answer⟧"


def show_example(example: Example, tokenizer: Tokenizer) -> str:
    """Returns a line with the example's size, and then its text with the supervised parts in brackets."""
    ids = [int(example.tokens[0]), *example.targets.tolist()]
    mask = [False, *example.weights.tolist()]
    text = ""
    start = 0
    for is_supervised, run in itertools.groupby(mask):
        stop = start + len(list(run))
        part = tokenizer.decode_after(ids[:start], ids[start:stop])
        text += f"⟦{part}⟧" if is_supervised else part
        start = stop
    return f"{len(example.tokens):,} tokens, {sum(mask):,} supervised\n{text}"
