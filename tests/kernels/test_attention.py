import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from jaxlm.kernels import attention
from tests.helpers import assert_close, unfused_attention


def random_inputs(time, heads=6, kv_heads=2, qk=8, v=8):
    """Returns the queries, the keys, the values, and a gradient of the output."""
    random = np.random.default_rng(0)
    shapes = [(heads, qk), (kv_heads, qk), (kv_heads, v), (heads, v)]
    return [2 * random.normal(size=(2, time, *shape)).astype(np.float32) for shape in shapes]


def packed_segments(time):
    return np.stack([np.arange(time) // 70, np.arange(time) // 128])


@functools.partial(jax.jit, static_argnums=(0, 6))
def output_and_gradients(kernel, q, k, v, segments, d_out, window=None):
    out, backward = jax.vjp(lambda *qkv: kernel(*qkv, segments, 0.3, window), q, k, v)
    return out, *backward(d_out)


def assert_matches_reference(kernel, *arguments):
    found = output_and_gradients(kernel, *arguments)
    for actual, expected in zip(found, output_and_gradients(attention.reference, *arguments), strict=True):
        assert_close(actual, expected, 1e-5)


@pytest.mark.parametrize("kernel", ["reference", "blockwise"])
@pytest.mark.parametrize(
    ("time", "masked", "window", "sizes"),
    [
        (1, False, None, {}),
        (300, False, None, {}),
        (300, True, None, {"kv_heads": 6, "qk": 12, "v": 4}),
        (300, False, 129, {}),
        (300, True, 40, {}),
    ],
)
def test_values_and_gradients_match_torch(kernel, time, masked, window, sizes):
    *qkv, d_out = random_inputs(time, **sizes)
    segments = packed_segments(time) if masked else None
    visible = (np.tri(time, dtype=bool) & ~np.tri(time, k=-(window or time), dtype=bool))[None, None]
    if masked:
        visible = visible & (segments[:, None, :, None] == segments[:, None, None, :])
    leaves = [torch.tensor(x, requires_grad=True) for x in qkv]
    expected = torch.nn.functional.scaled_dot_product_attention(
        *(x.transpose(1, 2) for x in leaves), torch.tensor(visible), scale=0.3, enable_gqa=True
    ).transpose(1, 2)
    expected.backward(torch.tensor(d_out))

    out, *gradients = output_and_gradients(attention.KERNELS[kernel].call, *qkv, segments, d_out, window)
    assert_close(out, expected.detach(), 1e-5)
    for actual, leaf in zip(gradients, leaves, strict=True):
        np.testing.assert_allclose(actual, leaf.grad, atol=1e-4, rtol=1e-4)


@given(lengths=st.lists(st.integers(1, 40), min_size=1, max_size=33), padding=st.integers(0, 5))
@pytest.mark.parametrize("window", [None, 4])
@pytest.mark.parametrize("kernel", [attention.cudnn, attention.cudnn_mask])
def test_both_cudnn_kernels_keep_documents_apart(kernel, window, lengths, padding):
    """XLA's plain causal attention stands in for cuDNN's. A chat's row ends in padding, whose id is 0."""
    ids = np.repeat(np.arange(1, len(lengths) + 1), lengths)[: 33 - padding]
    segments = np.stack([np.pad(ids, (0, 33 - len(ids))), np.arange(33)])
    *qkv, d_out = random_inputs(33)
    with mock.patch.object(jax.nn, "dot_product_attention", unfused_attention):
        assert_matches_reference(kernel, *qkv, segments, d_out, window)


def test_cudnns_extra_channels_stay_finite_in_fp16():
    """Every token is a document, so each attends to itself alone."""
    q, k, v, d_out = (x.astype(np.float16) for x in random_inputs(64, heads=2))

    def with_fp32_scores(q, k, v, scale, **_):
        return attention.reference(q, k, v, None, scale)

    with mock.patch.object(jax.nn, "dot_product_attention", with_fp32_scores):
        out, *gradients = output_and_gradients(attention.cudnn, q, k, v, np.tile(np.arange(64), (2, 1)), d_out)
    np.testing.assert_array_equal(out, v)
    assert all(np.isfinite(gradient).all() for gradient in gradients)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("time", "masked", "window", "sizes"),
    [
        (256, False, None, {"qk": 64, "v": 64}),
        (300, True, None, {"qk": 128, "v": 128}),
        (384, True, 40, {"qk": 256, "v": 256, "kv_heads": 1}),
        (130, False, None, {"qk": 96, "v": 64, "kv_heads": 4}),
    ],
)
def test_splash_matches_the_reference_in_interpret_mode(time, masked, window, sizes):
    *qkv, d_out = (x / 4 for x in random_inputs(time, heads=4, **sizes))
    segments = packed_segments(time) if masked else None
    assert_matches_reference(functools.partial(attention.splash, interpret=True), *qkv, segments, d_out, window)


def test_a_window_skips_the_work_outside_it():
    def count_flops(window):
        x = jax.ShapeDtypeStruct((1, 4096, 2, 64), jnp.float32)
        return output_and_gradients.lower(attention.blockwise, x, x, x, None, x, window).cost_analysis()["flops"]

    assert count_flops(512) < 0.35 * count_flops(None)
