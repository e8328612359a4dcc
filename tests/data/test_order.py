import collections

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxlm.data.order import Mixture, permute, permute_many, shuffle_key
from tests.helpers import expected_tokens, open_corpus, sentences, write_jsonl


@given(st.integers(1, 700), st.integers(0, 2**64 - 1))
def test_a_permutation_holds_every_index_once(count, key):
    assert sorted(permute(index, count, key) for index in range(count)) == list(range(count))


@given(st.integers(1, 700), st.integers(0, 2**64 - 1))
def test_many_are_permuted_as_each_is(count, key):
    assert permute_many(np.arange(count), count, key).tolist() == [permute(index, count, key) for index in range(count)]


def test_a_permutation_is_well_mixed():
    order = np.array([permute(index, 5000, shuffle_key(0)) for index in range(5000)])
    assert abs(np.corrcoef(order, np.arange(5000))[0, 1]) < 0.05
    assert abs(np.corrcoef(order[1:], order[:-1])[0, 1]) < 0.05
    firsts = collections.Counter(permute(0, 5, shuffle_key(seed)) for seed in range(2000))
    assert all(330 < count < 470 for count in firsts.values())


@given(st.lists(st.floats(0.01, 10), min_size=1, max_size=4), st.integers(1, 25_000))
def test_a_mixture_gives_each_source_its_share_and_its_rows_in_turn(weights, positions):
    mixture, taken = Mixture(weights), [0] * len(weights)
    for position in range(positions):
        source, index = mixture.locate(position)
        assert index == taken[source]
        taken[source] += 1
    assert mixture.counts(positions) == taken
    assert taken == pytest.approx([positions * weight / sum(weights) for weight in weights], abs=5)


def targets(batch):
    return [tuple(row[weights > 0].tolist()) for row, weights in zip(batch.targets, batch.weights, strict=True)]


@given(
    lengths=st.lists(st.integers(1, 40), min_size=3, max_size=12),
    seq_len=st.integers(2, 70),
    window=st.sampled_from([0, 1, 100, 1000]),
    seed=st.integers(0, 3),
)
def test_each_epoch_holds_every_token_once_and_none_that_is_held_out(
    tokenizer, tmp_path_factory, lengths, seq_len, window, seed
):
    texts = [" ".join(sentences(length, seed=100 + index)) for index, length in enumerate(lengths)]
    file = write_jsonl(tmp_path_factory.mktemp("data") / "texts.jsonl", texts)
    ids = expected_tokens(texts, tokenizer)
    with open_corpus(tokenizer, seed, train=[file], seq_len=seq_len, shuffle_window=window) as corpus:
        rest = corpus.train[0].stream.read(0, 10**9).tolist()
        rows = [tuple(rest[start : start + seq_len]) for start in range(0, len(rest), seq_len)]
        for epoch in range(3):
            assert sorted(targets(corpus.batch(epoch * len(rows), (epoch + 1) * len(rows)))) == sorted(rows)
        passages = [list(passage.ids) for passage in corpus.holdout.passages]
    expected = np.ones(len(ids), bool)
    for passage in passages:
        for start in (n for n in range(len(ids)) if ids[n : n + len(passage)] == passage):
            expected[start : start + len(passage)] = False
    assert rest == np.array(ids)[expected].tolist()


def test_each_seed_and_each_epoch_has_an_order_of_its_own(tokenizer, corpus_file):
    orders = []
    for seed in (0, 1):
        with open_corpus(tokenizer, seed, train=[corpus_file]) as corpus:
            count = corpus.train[0].count()
            orders += [tuple(targets(corpus.batch(epoch * count, epoch * count + 8))) for epoch in range(3)]
    assert len(set(orders)) == 6


def test_weighted_sources_give_their_share_of_the_rows_and_are_scored_apart(tokenizer, tmp_path):
    foxes, dogs = (write_jsonl(tmp_path / f"{word}.jsonl", [f"{word} " * 30] * 20) for word in ("fox", "dog"))
    with open_corpus(tokenizer, train=[f"{foxes}@3", dogs]) as corpus:
        rows = [tokenizer.decode(row) for row in corpus.batch(0, 400).targets]
        assert [name.partition("-")[2] for name in corpus.validation] == ["fox", "dog"]
    assert (sum("f" in row and "g" not in row for row in rows), sum("g" in row for row in rows)) == (300, 100)


def test_the_shuffle_is_frozen():
    """Saved runs store only a position, so a change here would move the data under every one of them."""
    assert [permute(index, 1000, shuffle_key(0, 0, 0, 0)) for index in range(6)] == [853, 653, 863, 179, 642, 979]
