import functools
import re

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


def sum_of_wanted(hidden, head, targets, weights, bias):
    return cross_entropy.chunked(hidden, head, targets, weights, 7, bias, wanted=weights != 0)


def from_wanted_log_probs(hidden, head, targets, weights, bias, cap=None):
    return -cross_entropy.log_probs(hidden, head, targets, 7, bias, cap, wanted=weights != 0) @ weights


@pytest.mark.parametrize("size", [0.5, 3], ids=["ordinary", "overflowing"])
@pytest.mark.parametrize("kernel", [sum_of_wanted, from_wanted_log_probs])
@pytest.mark.parametrize("weights", [WEIGHTS, 0 * WEIGHTS, 1 + WEIGHTS], ids=["some", "none", "all"])
def test_skipping_the_tokens_without_a_weight_changes_no_gradient(kernel, size, weights):
    arrays = (size * HIDDEN, size * HEAD, weights, BIAS)
    found = with_gradients(kernel, *arrays)
    expected = in_torch(*arrays)
    for index in (0, 1, 2, 4):  # all but the gradient of the weights, which is 0 for a skipped token
        assert_close(found[index], expected[index], 1e-5)


def test_the_gradient_of_wanted_tokens_goes_through_a_cap():
    def by_autodiff(hidden, head, targets, weights, bias):
        return -cross_entropy.log_probs(hidden, head, targets, 7, bias, cap=3.0) @ weights

    arrays = (HIDDEN, HEAD, 1 + WEIGHTS, BIAS)
    found = with_gradients(functools.partial(from_wanted_log_probs, cap=3.0), *arrays)
    for actual, expected in zip(found, with_gradients(by_autodiff, *arrays), strict=True):
        assert_close(actual, expected, 1e-5)


def test_the_loop_ends_after_the_chunks_of_the_wanted_tokens():
    def count_turns(turns, numbers):
        return turns + 1, numbers

    numbers = np.arange(1, 51)
    wanted = numbers % 5 == 0
    turns, results = cross_entropy.scan_chunks(count_turns, 0, jnp.array(numbers), 5, jnp.array(wanted))
    assert turns == 2
    np.testing.assert_array_equal(results, numbers * wanted)


@pytest.mark.parametrize("kernel", [chunked(7), sum_of_wanted, from_wanted_log_probs])
def test_a_frozen_head_costs_no_matmul_for_its_gradient(kernel):
    def count_matmuls_that_give_the_heads_shape(trained):
        gradient = jax.grad(lambda hidden, head, weights: kernel(hidden, head, TARGETS, weights, bias=None), trained)
        program = jax.jit(gradient).lower(HIDDEN, HEAD, WEIGHTS).compile().as_text()
        return len(re.findall(r"f32\[(?:97,16|16,97)\]\S* dot\(", program))

    assert count_matmuls_that_give_the_heads_shape(trained=(0,)) == 0
    assert count_matmuls_that_give_the_heads_shape(trained=(0, 1)) > 0
