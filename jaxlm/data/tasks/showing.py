"""Training examples as text, just as the model gets them."""

import itertools

import numpy as np

from jaxlm.data.tasks import AnyCorpus
from jaxlm.data.tasks.example_corpus import ExampleCorpus
from jaxlm.data.tasks.examples import Example
from jaxlm.tokenizer.base import Tokenizer

LEGEND = "What stands between ⟦ and ⟧ is supervised."


def take_examples(corpus: AnyCorpus, count: int) -> list[Example]:
    """The first of each source in turn or, of running text, the first rows of the run. A pair is two."""
    if isinstance(corpus, ExampleCorpus) and corpus.config.task == "preference":
        pairs = (rows[turn] for turn in range(count) for rows in corpus.train if turn < len(rows))
        return [side for pair in itertools.islice(pairs, count) for side in pair]
    if isinstance(corpus, ExampleCorpus):
        sources = [rows.examples for rows in corpus.train]
        turns = range(min(count, max(map(len, sources))))
        return list(itertools.islice((one[turn] for turn in turns for one in sources if turn < len(one)), count))
    spans = [corpus.span(position) for position in range(count)]
    return [Example(span[:-1], span[1:], np.ones(len(span) - 1, bool)) for span in spans]


def show_examples(corpus: AnyCorpus, count: int) -> list[str]:
    shown = [show_example(example, corpus.tokenizer) for example in take_examples(corpus, count)]
    if corpus.config.task != "preference":
        return shown
    return [f"chosen, {chosen}\nrejected, {rejected}" for chosen, rejected in zip(shown[::2], shown[1::2], strict=True)]


def show_example(example: Example, tokenizer: Tokenizer) -> str:
    ids = [int(example.tokens[0]), *example.targets.tolist()]
    runs = [(is_learnt, len(list(run))) for is_learnt, run in itertools.groupby([False, *example.weights.tolist()])]
    texts, start = [], 0
    for is_learnt, length in runs:
        text = tokenizer.decode_after(ids[:start], ids[start : start + length])
        texts.append(f"⟦{text}⟧" if is_learnt else text)
        start += length
    return f"{len(example.tokens):,} tokens, {int(example.weights.sum()):,} supervised\n{''.join(texts)}"
