"""The gated delta rule in chunks and token by token, against its definition in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from jaxlm.kernels import delta_rule
from tests.helpers import assert_close

TIME = 150


def random_tokens(time=TIME, seed=0):
    """One head remembers a whole row, and the other forgets so fast that exp of a difference would overflow."""
    random = np.random.default_rng(seed)
    q, k = random.normal(size=(2, 1, time, 2, 8))
    arrays = (
        q,
        k / np.linalg.norm(k, axis=-1, keepdims=True),
        random.normal(size=(1, time, 2, 6)),
        -(random.random((1, time, 2)) ** 4) * [0.02, 200],
        random.random((1, time, 2)),
    )
    return delta_rule.Tokens(*(array.astype(np.float32) for array in arrays))


def definition(tokens, starts=(), length=TIME):
    """Returns the outputs, the last state, and the gradients of the outputs' squares."""
    leaves = [torch.tensor(array, dtype=torch.float64, requires_grad=True) for array in tokens]
    q, k, v, log_decay, beta = (leaf[0] for leaf in leaves)
    outputs = []
    for t in range(length):
        if t == 0 or t in starts:
            state = torch.zeros(2, 8, 6, dtype=torch.float64)
        state = state * log_decay[t].exp()[:, None, None]
        error = v[t] - torch.einsum("hkv,hk->hv", state, k[t])
        state = state + beta[t][:, None, None] * torch.einsum("hk,hv->hkv", k[t], error)
        outputs.append(torch.einsum("hkv,hk->hv", state, q[t]))
    out = torch.stack(outputs)[None]
    out.square().sum().backward()
    return out.detach().numpy(), state.detach().numpy()[None], [leaf.grad.numpy() for leaf in leaves]


@jax.jit
def chunked_with_gradients(tokens, starts, padding):
    def loss(tokens):
        out, state = delta_rule.chunked(tokens, starts, padding)
        return jnp.square(out * ~padding[..., None, None]).sum(), (out, state)

    return jax.grad(loss, has_aux=True)(tokens)


@settings(max_examples=8, deadline=None, derandomize=True)
@given(starts=st.sets(st.integers(1, TIME - 1), max_size=6), length=st.integers(2, TIME))
@example(starts={63, 64, 65, 128}, length=TIME)
@example(starts=set(), length=64)
def test_chunks_give_the_definitions_outputs_state_and_gradients(starts, length):
    tokens = random_tokens()
    time = np.arange(TIME)[None]
    is_start = np.isin(time, list(starts)) & (time < length)
    gradients, (out, state) = chunked_with_gradients(tokens, is_start, time >= length)
    expected_out, expected_state, expected_gradients = definition(tokens, starts, length)
    assert_close(out[:, :length], expected_out, 1e-5)
    assert_close(state, expected_state, 1e-5)
    for gradient, expected in zip(gradients, expected_gradients, strict=True):
        assert_close(gradient, expected, 1e-5)


def test_the_recurrence_gives_the_definitions_outputs_and_state():
    tokens = random_tokens()
    by_time = jax.tree.map(lambda x: x.swapaxes(0, 1), tokens)
    state, out = jax.lax.scan(delta_rule.step, jnp.zeros((1, 2, 8, 6)), by_time)
    expected_out, expected_state, _ = definition(tokens)
    assert_close(out.swapaxes(0, 1), expected_out, 1e-5)
    assert_close(state, expected_state, 1e-5)


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 2e-2), ("float16", 3e-3)])
def test_16_bits_cost_only_their_rounding(dtype, tolerance):
    tokens = random_tokens()
    rounded = tokens._replace(**{name: jnp.asarray(getattr(tokens, name), dtype) for name in "qkv"})
    out, _ = jax.jit(delta_rule.chunked)(rounded, None, None)
    assert_close(np.asarray(out, np.float32), definition(tokens)[0], tolerance)


def test_what_the_backward_pass_keeps_grows_linearly_with_the_length():
    def kept_numbers(time):
        def backward(tokens):
            return jax.vjp(lambda tokens: delta_rule.chunked(tokens, None, None), tokens)[1]

        return sum(array.size for array in jax.tree.leaves(jax.eval_shape(backward, random_tokens(time))))

    assert kept_numbers(4096) <= 8 * kept_numbers(512)
    assert kept_numbers(4096) < 1.5 * sum(array.size for array in random_tokens(4096)) + 2 * delta_rule.CHUNK**2
