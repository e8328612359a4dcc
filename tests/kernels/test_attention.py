import functools
import types
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from jaxlm import UserError
from jaxlm.config import ModelConfig
from jaxlm.kernels import attention
from jaxlm.launch.plan import kernels
from tests.helpers import assert_close

MODEL = ModelConfig(
    model_type="deepseek_v3", num_attention_heads=2, qk_nope_head_dim=6, qk_rope_head_dim=4, v_head_dim=5
)
SHAPE = {"model": MODEL, "time": 64, "masked": True}


def arrays(time, heads=6, kv_heads=2, qk=8, v=8):
    random = np.random.default_rng(0)
    shapes = [(heads, qk), (kv_heads, qk), (kv_heads, v), (heads, v)]
    return [2 * random.normal(size=(2, time, *shape)).astype(np.float32) for shape in shapes]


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
    *qkv, d_out = arrays(time, **sizes)
    segments = np.stack([np.arange(time) // 70, np.arange(time) // 128]) if masked else None
    visible = (np.tri(time, dtype=bool) & ~np.tri(time, k=-(window or time), dtype=bool))[None, None]
    if masked:
        visible = visible & (segments[:, None, :, None] == segments[:, None, None, :])
    leaves = [torch.tensor(x, requires_grad=True) for x in qkv]
    expected = torch.nn.functional.scaled_dot_product_attention(
        *(x.transpose(1, 2) for x in leaves), torch.tensor(visible), scale=0.3, enable_gqa=True
    ).transpose(1, 2)
    expected.backward(torch.tensor(d_out))

    out, *gradients = with_gradients(attention.KERNELS[kernel], *qkv, segments, d_out, window)
    assert_close(out, expected.detach(), 1e-5)
    for actual, leaf in zip(gradients, leaves, strict=True):
        np.testing.assert_allclose(actual, leaf.grad, atol=1e-4, rtol=1e-4)


@given(lengths=st.lists(st.integers(1, 40), min_size=1, max_size=33), padding=st.integers(0, 5))
@pytest.mark.parametrize("window", [None, 4])
def test_cudnns_extra_channels_are_a_document_mask(window, lengths, padding):
    """XLA's plain causal attention stands in for cuDNN's. A chat's row ends in padding, whose id is 0."""
    ids = np.repeat(np.arange(1, len(lengths) + 1), lengths)[: 33 - padding]
    segments = np.stack([np.pad(ids, (0, 33 - len(ids))), np.arange(33)])
    *qkv, d_out = arrays(33)
    with mock.patch.object(jax.nn, "dot_product_attention", unfused):
        found = with_gradients(attention.cudnn, *qkv, segments, d_out, window)
    for actual, expected in zip(found, with_gradients(attention.reference, *qkv, segments, d_out, window), strict=True):
        assert_close(actual, expected, 1e-5)


@functools.partial(jax.jit, static_argnums=(0, 6))
def with_gradients(kernel, q, k, v, segments, d_out, window=None):
    out, pull = jax.vjp(lambda *qkv: kernel(*qkv, segments, 0.3, window), q, k, v)
    return out, *pull(d_out)


def unfused(*qkv, implementation, real=jax.nn.dot_product_attention, **options):
    return real(*qkv, **options)


def gpu(capability="9.0"):
    return types.SimpleNamespace(platform="gpu", compute_capability=capability, device_kind="card")


@pytest.fixture
def fused(monkeypatch):
    """Puts a kernel in cuDNN's place, and runs the self-check on the CPU."""
    monkeypatch.setattr(jax, "default_device", lambda _, real=jax.default_device: real(jax.devices()[0]))
    return lambda kernel: monkeypatch.setitem(attention.KERNELS, "cudnn", kernel)


def test_a_fused_kernel_that_matches_is_chosen(fused, monkeypatch):
    """XLA stands in for cuDNN, so that the padding of heads and the mask around the call are checked too."""
    monkeypatch.setattr(jax.nn, "dot_product_attention", unfused)
    fused(attention.cudnn)
    assert kernels.choose_attention("auto", gpu(), np.dtype(jnp.bfloat16), **SHAPE) == "cudnn"


@pytest.mark.parametrize(
    ("kernel", "reason"),
    [
        (attention.cudnn, "failed to run"),
        (lambda q, k, v, segments, scale: attention.reference(q, k, v, None, scale), "output is off"),
        (lambda q, k, *rest: attention.reference(q, jax.lax.stop_gradient(k), *rest), "key gradient is off"),
        (lambda *arguments: attention.reference(*arguments) * jnp.nan, "output is off"),
    ],
)
def test_a_faulty_fused_kernel_falls_back_or_fails(fused, kernel, reason):
    fused(kernel)
    assert kernels.choose_attention("auto", gpu(), np.dtype(jnp.bfloat16), **SHAPE) == "blockwise"
    with pytest.raises(UserError, match=reason):
        kernels.choose_attention("cudnn", gpu(), np.dtype(jnp.bfloat16), **SHAPE)


def test_a_deterministic_run_checks_the_kernel_as_it_will_be_compiled(fused, monkeypatch):
    fused(attention.reference)
    options = []

    def jit(function, compiler_options, real=jax.jit):
        options.append(compiler_options)
        return real(function, compiler_options=compiler_options)

    monkeypatch.setattr(kernels, "jax", types.SimpleNamespace(**vars(jax) | {"jit": jit}))
    assert kernels.choose_attention("auto", gpu(), np.dtype(jnp.bfloat16), **SHAPE, deterministic=True) == "cudnn"
    assert options[0] == {"xla_gpu_deterministic_ops": True}


def test_cudnn_is_refused_on_a_cpu_on_an_amd_gpu_and_in_fp32():
    assert kernels.choose_attention("auto", gpu("gfx942"), np.dtype(jnp.bfloat16), **SHAPE) == "blockwise"
    with pytest.raises(UserError, match="needs an NVIDIA GPU"):
        kernels.choose_attention("cudnn", jax.devices()[0], np.dtype(jnp.bfloat16), **SHAPE)
    with pytest.raises(UserError, match="needs bf16"):
        kernels.choose_attention("cudnn", gpu(), np.dtype(np.float32), **SHAPE)


def test_a_window_skips_the_work_outside_it():
    def count_flops(window):
        shapes = [jax.ShapeDtypeStruct((1, 4096, 2, 64), jnp.float32)] * 4
        return with_gradients.lower(attention.blockwise, *shapes[:3], None, shapes[3], window).cost_analysis()["flops"]

    assert count_flops(512) < 0.35 * count_flops(None)


def test_a_fused_kernel_whose_window_is_one_too_long_fails_its_check(monkeypatch):
    def too_long(q, k, v, segments, scale, window=None):
        return attention.reference(q, k, v, segments, scale, window and window + 1)

    monkeypatch.setitem(attention.KERNELS, "cudnn", too_long)
    model = ModelConfig(model_type="mistral", hidden_size=16, num_attention_heads=2, sliding_window=512)
    assert "output is off" in kernels.self_check("cudnn", np.dtype("float32"), model, 64, masked=False)
