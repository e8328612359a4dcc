import numpy as np
import pytest
import torch
import transformers

from jaxlm.inference.sampling import entropy, sample


def seeds(rows):
    return np.random.default_rng(0).integers(2**32, size=(rows, 2), dtype=np.uint32)


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"), [(0.7, 0, 1), (1.5, 4, 1), (1, 0, 0.8), (2, 6, 0.6), (1, 99, 1e-6)]
)
def test_draws_follow_the_distribution_that_transformers_defines(temperature, top_k, top_p):
    logits = np.random.default_rng(0).normal(size=(1, 12)).astype(np.float32)
    scores = transformers.TemperatureLogitsWarper(float(temperature))(None, torch.tensor(logits))
    scores = transformers.TopKLogitsWarper(top_k or 12)(None, scores)
    scores = transformers.TopPLogitsWarper(top_p)(None, scores)
    expected = scores.softmax(-1)[0].numpy()

    rows = 20_000
    draws = sample(logits.repeat(rows, 0), seeds(rows), 0, temperature=temperature, top_k=top_k, top_p=top_p)
    found = np.bincount(draws, minlength=12) / rows
    np.testing.assert_array_equal(found > 0, expected > 0)
    np.testing.assert_allclose(found, expected, atol=0.015)


def test_draws_from_a_whole_vocabulary_follow_its_softmax_across_blocks():
    likely = [0, 255, 256, 300, 599]
    logits = np.full((1, 600), -np.inf, np.float32)
    logits[0, likely] = [0, 1, -1, 0.5, 1.5]
    expected = torch.distributions.Categorical(logits=torch.tensor(logits[0]) / 0.7)
    draws = sample(logits.repeat(20_000, 0), seeds(20_000), 0, temperature=0.7, top_k=0, top_p=1)
    assert set(draws.tolist()) == set(likely)
    np.testing.assert_allclose(np.bincount(draws) / len(draws), expected.probs, atol=0.015)
    assert entropy(logits, 0.7)[0] == pytest.approx(expected.entropy().item(), rel=1e-5)


@pytest.mark.parametrize("top_p", [1.0, 0.6])
def test_min_p_keeps_the_tokens_that_transformers_keeps(top_p):
    logits = np.array([[0.0, -3, -0.4, -1, -9, -1.3, -2]], np.float32)
    scores = transformers.TopPLogitsWarper(top_p)(None, torch.tensor(logits) / 2)
    scores = transformers.MinPLogitsWarper(0.55)(None, scores)
    draws = sample(logits.repeat(300, 0), seeds(300), 0, temperature=2, top_k=0, top_p=top_p, min_p=0.55)
    assert set(draws.tolist()) == set(np.flatnonzero(scores[0].isfinite()))


@pytest.mark.parametrize(("spread", "is_flat"), [(0.5, True), (6, False)])
def test_top_p_alone_draws_the_same_tokens_as_from_the_whole_sorted_vocabulary(spread, is_flat):
    """Top-p tries a shortlist first. That is enough for a peaked distribution, but not for a flat one."""
    vocab = 3000
    logits = np.random.default_rng(0).normal(0, spread, size=(100, vocab)).astype(np.float32)
    found = np.asarray(sample(logits, seeds(100), 7, temperature=0.9, top_k=0, top_p=0.9))
    expected = sample(logits, seeds(100), 7, temperature=0.9, top_k=vocab, top_p=0.9)
    np.testing.assert_array_equal(found, expected)
    ranks = (logits > np.take_along_axis(logits, found[:, None], 1)).sum(1)
    assert (ranks.max() > vocab / 2) == is_flat
