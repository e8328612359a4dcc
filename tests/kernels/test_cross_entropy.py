import functools

import jax
import numpy as np
import pytest
import torch

from jaxlm.kernels import cross_entropy
from tests.helpers import assert_close

random = np.random.default_rng(0)
HIDDEN, HEAD = (3 * random.normal(size=(rows, 16)).astype(np.float32) for rows in (50, 97))
TARGETS = random.integers(97, size=50)
WEIGHTS = random.choice([0, 0.5, 1], size=50).astype(np.float32)
KERNELS = [cross_entropy.reference, *(functools.partial(cross_entropy.chunked, chunk=n) for n in (1, 7, 50, 512))]


@pytest.mark.parametrize("kernel", KERNELS)
def test_loss_and_gradients_match_torch(kernel):
    hidden, head = (torch.tensor(x, requires_grad=True) for x in (HIDDEN, HEAD))
    each = torch.nn.functional.cross_entropy(hidden @ head.T, torch.tensor(TARGETS), reduction="none")
    expected = 0.3 * each @ torch.tensor(WEIGHTS)
    expected.backward()
    loss, gradients = jax.jit(jax.value_and_grad(lambda *x: 0.3 * kernel(*x, TARGETS, WEIGHTS), (0, 1)))(HIDDEN, HEAD)
    assert_close(loss, expected.detach(), 1e-5)
    assert_close(gradients[0], hidden.grad, 1e-5)
    assert_close(gradients[1], head.grad, 1e-5)


def test_all_logits_never_exist_at_once():
    def scratch_bytes(kernel):
        hidden, head = jax.ShapeDtypeStruct((4096, 8), np.float32), jax.ShapeDtypeStruct((2000, 8), np.float32)
        gradient = jax.jit(jax.grad(lambda *x: kernel(*x, np.zeros(4096, int), np.ones(4096, np.float32)), (0, 1)))
        return gradient.lower(hidden, head).compile().memory_analysis().temp_size_in_bytes

    all_logits = 4096 * 2000 * 4
    assert scratch_bytes(functools.partial(cross_entropy.chunked, chunk=128)) < all_logits / 4
    assert scratch_bytes(cross_entropy.reference) >= all_logits
