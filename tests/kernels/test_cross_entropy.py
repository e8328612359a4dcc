import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from jaxlm.kernels import cross_entropy
from tests.helpers import assert_close

random = np.random.default_rng(0)
HIDDEN = random.normal(size=(50, 16)).astype(np.float32)
HEAD = random.normal(size=(97, 16)).astype(np.float32)
BIAS = random.normal(size=97).astype(np.float32)
TARGETS = random.integers(97, size=50)
WEIGHTS = random.choice([0, 0.5, 1], size=50).astype(np.float32)


@functools.cache  # the same object each time, so that tests share its compiled program
def chunked(chunk):
    return functools.partial(cross_entropy.chunked, chunk=chunk)


def from_log_probs(hidden, head, targets, weights, bias=None, chunk=7):
    return -cross_entropy.log_probs(hidden, head, targets, chunk, bias) @ weights


@functools.partial(jax.jit, static_argnums=0)
def with_gradients(kernel, hidden, head, weights, bias):
    """Returns the loss, and then its gradient with respect to each array."""

    def loss(hidden, head, weights, bias):
        return 0.3 * kernel(hidden, head, TARGETS, weights, bias=bias)

    value, gradients = jax.value_and_grad(loss, (0, 1, 2, 3))(hidden, head, weights, bias)
    return value, *gradients


def in_torch(*arrays):
    """Returns the same as `with_gradients`, computed by PyTorch in fp64."""
    leaves = [torch.tensor(np.asarray(x, float), requires_grad=True) for x in arrays]
    hidden, head, weights, bias = leaves
    losses = torch.nn.functional.cross_entropy(hidden @ head.T + bias, torch.tensor(TARGETS), reduction="none")
    loss = 0.3 * losses @ weights
    loss.backward()
    return loss.detach(), *(leaf.grad for leaf in leaves)


@pytest.mark.parametrize("size", [0.5, 3], ids=["ordinary", "overflowing"])
@pytest.mark.parametrize(
    "kernel",
    [cross_entropy.reference, chunked(1), chunked(7), chunked(512), from_log_probs],
    ids=["reference", "chunks of 1", "chunks of 7", "one chunk", "log_probs"],
)
def test_loss_and_gradients_match_torch(kernel, size):
    """At the larger size, logits lie over 100 above the target's, and their odds do not fit in fp32."""
    arrays = (size * HIDDEN, size * HEAD, WEIGHTS, BIAS)
    expected = in_torch(*arrays)
    without_gradients = jax.jit(kernel)(size * HIDDEN, size * HEAD, TARGETS, WEIGHTS, bias=BIAS)
    assert_close(0.3 * float(without_gradients), expected[0], 1e-5)
    for actual, wanted in zip(with_gradients(kernel, *arrays), expected, strict=True):
        assert_close(actual, wanted, 1e-5)


@pytest.mark.parametrize("case", ["ordinary", "overflowing", "far from zero", "confident"])
def test_bf16_costs_no_more_than_a_rounding_of_the_gradients(case):
    hidden = HIDDEN.copy()
    head = HEAD.copy()
    if case == "overflowing":
        hidden *= 9
    if case == "far from zero":  # bf16 has steps of 8 here
        hidden[:, 0] = 37
        head[:, 0] = 41
    if case == "confident":  # each target has over 99.7%, which rounds to 1
        head /= np.linalg.norm(head, axis=1, keepdims=True)
        hidden = 32 * head[TARGETS]
    arrays = (hidden.astype(jnp.bfloat16), head.astype(jnp.bfloat16).astype(np.float32), WEIGHTS, BIAS)
    for actual, expected in zip(with_gradients(chunked(16), *arrays)[:3], in_torch(*arrays)[:3], strict=True):
        assert_close(actual, expected, 2**-7)


@pytest.mark.parametrize("size", [0.5, 3], ids=["ordinary", "overflowing"])
@pytest.mark.parametrize("weight", [1, 1e-2], ids=["plain", "small weights"])
def test_fp16_costs_no_more_than_a_rounding_of_the_gradients(size, weight):
    hidden = (size * HIDDEN).astype(np.float16)
    head = (size * HEAD).astype(np.float16).astype(np.float32)
    arrays = (hidden, head, weight * WEIGHTS, BIAS)
    for actual, expected in zip(with_gradients(chunked(16), *arrays), in_torch(*arrays), strict=True):
        assert_close(actual, expected, 2**-9)


def test_fp16_keeps_the_gradients_of_unlikely_words():
    """Their probabilities are below fp16's smallest number, but Adam would still move their rows at the full rate."""
    hidden = (HIDDEN / 8).astype(np.float16)
    head = HEAD.astype(np.float16).astype(np.float32)
    unlikely = ~np.isin(np.arange(97), TARGETS)
    arrays = (hidden, head, WEIGHTS, np.where(unlikely, -14, 0).astype(np.float32))
    d_head = np.asarray(with_gradients(chunked(16), *arrays)[2])
    assert_close(d_head[unlikely], in_torch(*arrays)[2][unlikely], 2**-8)


def test_all_logits_never_exist_at_once():
    def scratch_bytes(kernel):
        hidden = jax.ShapeDtypeStruct((4096, 8), np.float32)
        head = jax.ShapeDtypeStruct((2000, 8), np.float32)
        gradient = jax.jit(jax.grad(lambda *x: kernel(*x, np.zeros(4096, int), np.ones(4096, np.float32)), (0, 1)))
        return gradient.lower(hidden, head).compile().memory_analysis().temp_size_in_bytes

    all_logits = 4096 * 2000 * 4
    assert scratch_bytes(chunked(128)) < all_logits / 4
    assert scratch_bytes(functools.partial(from_log_probs, chunk=128)) < all_logits / 4
    assert scratch_bytes(cross_entropy.reference) >= all_logits
