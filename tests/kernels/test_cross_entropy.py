import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from jaxlm.kernels import cross_entropy
from tests.helpers import assert_close

random = np.random.default_rng(0)
HIDDEN, HEAD = (random.normal(size=(rows, 16)).astype(np.float32) for rows in (50, 97))
BIAS = random.normal(size=97).astype(np.float32)
TARGETS = random.integers(97, size=50)
WEIGHTS = random.choice([0, 0.5, 1], size=50).astype(np.float32)


def with_gradients(kernel, hidden, head, weights, bias):
    def loss(hidden, head, weights, bias):
        return 0.3 * kernel(hidden, head, TARGETS, weights, bias=bias)

    value, gradients = jax.jit(jax.value_and_grad(loss, (0, 1, 2, 3)))(hidden, head, weights, bias)
    return value, *gradients


def in_torch(*arrays):
    hidden, head, weights, bias = leaves = [torch.tensor(np.asarray(x, float), requires_grad=True) for x in arrays]
    each = torch.nn.functional.cross_entropy(hidden @ head.T + bias, torch.tensor(TARGETS), reduction="none")
    (loss := 0.3 * each @ weights).backward()
    return loss.detach(), *(leaf.grad for leaf in leaves)


@pytest.mark.parametrize("size", [0.5, 3], ids=["ordinary", "overflowing"])
@pytest.mark.parametrize("chunk", [None, 1, 7, 512])
def test_loss_and_gradients_match_torch(chunk, size):
    """At the larger size, logits lie over 100 above the target's, and their odds do not fit in fp32."""
    kernel = functools.partial(cross_entropy.chunked, chunk=chunk) if chunk else cross_entropy.reference
    arrays = (size * HIDDEN, size * HEAD, WEIGHTS, BIAS)
    expected = in_torch(*arrays)
    assert_close(0.3 * kernel(*arrays[:2], TARGETS, WEIGHTS, bias=BIAS), expected[0], 1e-5)
    for actual, wanted in zip(with_gradients(kernel, *arrays), expected, strict=True):
        assert_close(actual, wanted, 1e-5)


def by_token(hidden, head, targets, weights, bias=None, chunk=7):
    return -cross_entropy.log_probs(hidden, head, targets, chunk, bias) @ weights


@pytest.mark.parametrize("size", [0.5, 3])
def test_log_probs_and_their_gradients_match_torch(size):
    arrays = (size * HIDDEN, size * HEAD, WEIGHTS, BIAS)
    for actual, wanted in zip(with_gradients(by_token, *arrays), in_torch(*arrays), strict=True):
        assert_close(actual, wanted, 1e-5)


@pytest.mark.parametrize("case", ["ordinary", "overflowing", "far from zero", "confident"])
def test_bf16_costs_no_more_than_a_rounding_of_the_gradients(case):
    hidden, head = HIDDEN * (9 if case == "overflowing" else 1), HEAD.copy()
    if case == "far from zero":  # bf16 has steps of 8 here
        hidden[:, 0], head[:, 0] = 37, 41
    if case == "confident":  # each target has over 99.7%, which rounds to 1
        head /= np.linalg.norm(head, axis=1, keepdims=True)
        hidden = 32 * head[TARGETS]
    hidden, head = hidden.astype(jnp.bfloat16), head.astype(jnp.bfloat16).astype(np.float32)
    found = with_gradients(functools.partial(cross_entropy.chunked, chunk=16), hidden, head, WEIGHTS, BIAS)
    for actual, expected in zip(found[:3], in_torch(hidden, head, WEIGHTS, BIAS), strict=False):
        assert_close(actual, expected, 2**-7)


@pytest.mark.parametrize("size", [0.5, 3], ids=["ordinary", "overflowing"])
@pytest.mark.parametrize("weight", [1, 1e-2], ids=["plain", "small weights"])
def test_fp16_costs_no_more_than_a_rounding_of_the_gradients(size, weight):
    hidden, head = (size * HIDDEN).astype(np.float16), (size * HEAD).astype(np.float16).astype(np.float32)
    arrays = (hidden, head, weight * WEIGHTS, BIAS)
    found = with_gradients(functools.partial(cross_entropy.chunked, chunk=16), *arrays)
    for actual, expected in zip(found, in_torch(*arrays), strict=True):
        assert_close(actual, expected, 2**-9)


def test_fp16_keeps_the_gradients_of_unlikely_words():
    """Their probabilities are below fp16's smallest number, but Adam would still move their rows at the full rate."""
    hidden, head = (HIDDEN / 8).astype(np.float16), HEAD.astype(np.float16).astype(np.float32)
    unlikely = ~np.isin(np.arange(97), TARGETS)
    arrays = (hidden, head, WEIGHTS, np.where(unlikely, -14, 0).astype(np.float32))
    d_head = with_gradients(functools.partial(cross_entropy.chunked, chunk=16), *arrays)[2]
    assert_close(d_head[unlikely], in_torch(*arrays)[2][unlikely], 2**-8)


def test_all_logits_never_exist_at_once():
    def scratch_bytes(kernel):
        hidden, head = jax.ShapeDtypeStruct((4096, 8), np.float32), jax.ShapeDtypeStruct((2000, 8), np.float32)
        gradient = jax.jit(jax.grad(lambda *x: kernel(*x, np.zeros(4096, int), np.ones(4096, np.float32)), (0, 1)))
        return gradient.lower(hidden, head).compile().memory_analysis().temp_size_in_bytes

    all_logits = 4096 * 2000 * 4
    assert scratch_bytes(functools.partial(cross_entropy.chunked, chunk=128)) < all_logits / 4
    assert scratch_bytes(functools.partial(by_token, chunk=128)) < all_logits / 4
    assert scratch_bytes(cross_entropy.reference) >= all_logits
