import functools
from unittest import mock

import jax
import jax.extend
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from jaxlm import UserError
from jaxlm.data.batch import MAX_BRANCHES
from jaxlm.kernels import attention
from jaxlm.kernels.masks import Mask
from tests.helpers import assert_close, unfused_attention

TRITON = functools.partial(attention.triton, interpret=True)
SPLASH = functools.partial(attention.splash, interpret=True)


def random_inputs(time, heads=6, kv_heads=2, qk=8, v=8):
    """Returns the queries, the keys, the values, and a gradient of the output."""
    random = np.random.default_rng(0)
    shapes = [(heads, qk), (kv_heads, qk), (kv_heads, v), (heads, v)]
    return [2 * random.normal(size=(2, time, *shape)).astype(np.float32) for shape in shapes]


def packed_segments(time):
    return np.stack([np.arange(time) // 70, np.arange(time) // 128])


@functools.partial(jax.jit, static_argnums=(0, 6))
def output_and_gradients(kernel, q, k, v, segments, d_out, window=None, branches=None):
    out, backward = jax.vjp(lambda *qkv: kernel(*qkv, segments, 0.3, window, branches), q, k, v)
    return out, *backward(d_out)


def assert_matches_reference(kernel, *arguments):
    found = output_and_gradients(kernel, *arguments)
    for actual, expected in zip(found, output_and_gradients(attention.reference, *arguments), strict=True):
        assert_close(actual, expected, 1e-5)


@pytest.mark.parametrize(
    "kernel", [attention.reference, attention.blockwise, TRITON], ids=["reference", "blockwise", "triton"]
)
@pytest.mark.parametrize(
    ("time", "masked", "window", "sizes"),
    [
        (1, False, None, {}),
        (300, False, None, {}),
        (300, True, None, {"kv_heads": 6, "qk": 12, "v": 4}),
        (300, False, 129, {}),
        (300, True, 40, {}),
        (777, True, None, {}),
        (777, False, 202, {}),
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

    out, *gradients = output_and_gradients(kernel, *qkv, segments, d_out, window)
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
    assert_matches_reference(SPLASH, *qkv, segments, d_out, window)


@pytest.mark.parametrize(
    "kernel",
    [
        attention.reference,
        attention.blockwise,
        attention.cudnn,
        attention.cudnn_mask,
        TRITON,
        pytest.param(SPLASH, marks=pytest.mark.slow),
    ],
    ids=["reference", "blockwise", "cudnn", "cudnn_mask", "triton", "splash"],
)
def test_each_branch_gets_what_it_would_get_alone_after_its_prompt(kernel):
    """A document of 21 tokens is followed by a prompt of 40, and by as many answers of 30 as can share it."""
    branch_ids = np.repeat([0, 0, *range(1, MAX_BRANCHES + 1)], [21, 40] + [30] * MAX_BRANCHES)
    segments = np.tile(1 + (np.arange(len(branch_ids)) >= 21), (2, 1))
    q, k, v, d_out = random_inputs(len(branch_ids))
    d_out[:, branch_ids == 0] = 0
    with mock.patch.object(jax.nn, "dot_product_attention", unfused_attention):
        out, *gradients = output_and_gradients(kernel, q, k, v, segments, d_out, None, np.tile(branch_ids, (2, 1)))

    expected_gradients = [np.zeros_like(x) for x in (q, k, v)]
    for branch in range(1, MAX_BRANCHES + 1):
        alone = (segments[0] == 2) & np.isin(branch_ids, [0, branch])
        expected, *terms = output_and_gradients(
            attention.reference, *(x[:, alone] for x in (q, k, v)), None, d_out[:, alone]
        )
        assert_close(out[:, alone], expected, 1e-5)
        for total, term in zip(expected_gradients, terms, strict=True):
            total[:, alone] += term
    for actual, expected in zip(gradients, expected_gradients, strict=True):
        assert_close(actual, expected, 1e-5)


@given(
    lengths=st.lists(st.integers(1, 30), min_size=1, max_size=20),
    first_id=st.integers(0, 1),
    window=st.none() | st.integers(1, 40),
)
def test_a_row_needs_the_tiles_that_have_an_allowed_key_and_no_others(lengths, first_id, window):
    """Running text numbers its documents from 0. Chats count from 1, and end in padding whose id is 0."""
    ids = np.repeat(first_id + np.arange(len(lengths)), lengths)[:64]
    ids = np.pad(ids, (0, 64 - len(ids)), mode="constant" if first_id else "edge")
    allowed = np.tri(64, dtype=bool) & ~np.tri(64, k=-(window or 64), dtype=bool) & (ids[:, None] == ids)
    expected = allowed.reshape(8, 8, 8, 8).any((1, 3))
    np.testing.assert_array_equal(Mask(ids[None], None, window).find_tiles(blocks=8, size=8), [expected])


@pytest.mark.parametrize("kernel", [attention.blockwise, TRITON], ids=["blockwise", "triton"])
def test_a_mask_with_holes_loses_no_tile(kernel):
    segments = np.tile(np.repeat([1, 0, 0, 1], 256), (2, 1))
    *qkv, d_out = random_inputs(1024, heads=1, kv_heads=1)
    assert_matches_reference(kernel, *qkv, segments, d_out)


@pytest.mark.parametrize("window", [None, 200])
@pytest.mark.parametrize(
    "kernel",
    [attention.blockwise, TRITON, pytest.param(SPLASH, marks=pytest.mark.slow)],
    ids=["blockwise", "triton", "splash"],
)
def test_the_tiles_between_documents_are_skipped_and_not_only_masked(kernel, window):
    """The middle document is all NaN. A tile that is computed and masked would spread that, as 0 x NaN is NaN."""
    segments = np.tile(np.repeat([1, 2, 3], [512, 512, 1024]), (2, 1))
    clean = random_inputs(2048, heads=1, kv_heads=1)
    *qkv, d_out = (np.where(segments[:, :, None, None] == 2, np.nan, x) for x in clean)
    found = output_and_gradients(kernel, *qkv, segments, d_out, window)
    expected = output_and_gradients(attention.reference, *clean[:3], segments, clean[3], window)
    for actual, of_reference in zip(found, expected, strict=True):
        assert_close(actual[segments != 2], of_reference[segments != 2], 1e-5)


def test_triton_loads_no_ids_from_beyond_a_row_that_the_whole_batch_shares():
    """Interpret mode clamps an index that is out of bounds, and a GPU does not. So this checks the shapes."""
    q, k, v, _ = random_inputs(64)
    shared = np.ones((1, 64), np.int32)
    program = jax.make_jaxpr(lambda: TRITON(q, k, v, shared, 0.3, None, shared))()
    (call,) = find_equations(program.jaxpr, "pallas_call")
    assert {operand.aval.shape[0] for operand in call.invars} == {len(q)}


def find_equations(jaxpr, name):
    found = [equation for equation in jaxpr.eqns if equation.primitive.name == name]
    for inner in jax.extend.core.subjaxprs(jaxpr):
        found += find_equations(inner, name)
    return found


def test_a_second_derivative_is_right_in_fp32_and_refused_in_bf16():
    q, k, v, _ = (x / 4 for x in random_inputs(16))

    def second_derivative(kernel, dtype):
        def total(q):
            return (kernel(q, k.astype(dtype), v.astype(dtype), None, 0.3) ** 2).sum()

        return jax.jit(jax.grad(lambda q: (jax.grad(total)(q) ** 2).sum()))(q.astype(dtype))

    assert_close(
        second_derivative(attention.blockwise, "float32"), second_derivative(attention.reference, "float32"), 1e-5
    )
    with pytest.raises(UserError, match="second derivative"):
        second_derivative(attention.blockwise, "bfloat16")


@given(lengths=st.lists(st.integers(1, 150), min_size=2, max_size=12), padding=st.integers(0, 130))
def test_triton_gives_each_row_the_tiles_of_its_own_documents(lengths, padding):
    rows = [np.repeat(np.arange(1, len(order) + 1), order)[: 300 - padding] for order in (lengths, lengths[::-1])]
    segments = np.stack([np.pad(ids, (0, 300 - len(ids))) for ids in rows])
    *qkv, d_out = random_inputs(300, heads=2, kv_heads=1)
    assert_matches_reference(TRITON, *qkv, segments, d_out)


@pytest.mark.parametrize(("dtype", "qk", "v"), [("bfloat16", 64, 64), ("float16", 96, 64), ("bfloat16", 256, 256)])
def test_triton_passes_its_self_check_in_16_bits(monkeypatch, dtype, qk, v):
    monkeypatch.setitem(attention.KERNELS, "triton", attention.Kernel(call=TRITON))
    shape = attention.Shape(heads=2, kv_heads=1, qk=qk, v=v, time=70, dtype=dtype, masked=True, branched=True)
    assert attention.self_check("triton", shape) is None
