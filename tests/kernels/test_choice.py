"""Which kernel a device gets. Forms that a CPU can run stand in for the fused ones, and go through the real checks."""

import dataclasses
import functools
import types

import jax
import jax.numpy as jnp
import pytest

from jaxlm import UserError
from jaxlm.config import KernelConfig, ModelConfig
from jaxlm.kernels import attention, choice, grouped_matmul
from jaxlm.models.execution import Workload, check_kernel_names, choose_execution
from tests.helpers import accelerator, unfused_attention

T4, A100, RTX_4090, H100, RTX_5090, AMD = map(accelerator, ("7.5", "8.0", "8.9", "9.0", "12.0", "gfx942"))
TPU = accelerator()
PACKED, WHOLE = Workload(64, masked=True), Workload(64, masked=False)
LATENT = ModelConfig(
    model_type="deepseek_v3",
    hidden_size=32,
    num_attention_heads=2,
    qk_nope_head_dim=6,
    qk_rope_head_dim=4,
    v_head_dim=5,
    first_k_dense_replace=0,
    moe_intermediate_size=48,
    n_routed_experts=8,
    num_experts_per_tok=2,
)


def llama(width, **changes):
    return ModelConfig(hidden_size=16, num_attention_heads=2, num_key_value_heads=1, head_dim=width, **changes)


def choose(model, device, workload=PACKED, dtype="bfloat16", **wanted):
    return choose_execution([model], [workload], KernelConfig(**wanted), dtype, device)


@pytest.fixture(autouse=True)
def checks_run_on_the_cpu(monkeypatch):
    monkeypatch.setattr(jax, "default_device", lambda _, real=jax.default_device: real(jax.devices()[0]))


@pytest.fixture
def checks_pass(monkeypatch):
    for module in (attention, grouped_matmul):
        monkeypatch.setattr(module, "self_check", lambda name, shape: None)


@pytest.fixture
def stand_in(monkeypatch):
    def stand_in(module, name, call):
        monkeypatch.setitem(module.KERNELS, name, dataclasses.replace(module.KERNELS[name], call=call))

    return stand_in


@pytest.mark.parametrize(
    ("device", "width", "workload", "dtype", "expected"),
    [
        (A100, 64, PACKED, "bfloat16", "cudnn"),
        (A100, 128, WHOLE, "bfloat16", "cudnn"),
        (A100, 128, PACKED, "bfloat16", "cudnn_mask"),
        (RTX_4090, 128, PACKED, "float16", "cudnn_mask"),
        (RTX_5090, 128, PACKED, "bfloat16", "cudnn_mask"),
        (RTX_5090, 256, WHOLE, "bfloat16", "blockwise"),
        (H100, 128, PACKED, "bfloat16", "cudnn"),
        (H100, 256, PACKED, "bfloat16", "cudnn_mask"),
        (H100, 64, WHOLE, "float32", "blockwise"),
        (T4, 64, WHOLE, "float16", "blockwise"),
        (AMD, 64, WHOLE, "bfloat16", "blockwise"),
        (TPU, 64, PACKED, "bfloat16", "splash"),
        (TPU, 64, PACKED, "float32", "blockwise"),
    ],
)
def test_attention_is_fused_wherever_the_device_can(checks_pass, said, device, width, workload, dtype, expected):
    assert choose(llama(width), device, workload, dtype).attention == expected
    assert ("Using blockwise for kernels.attention, because" in said()) == (expected == "blockwise")


@pytest.mark.parametrize(
    ("device", "changes", "expected"),
    [
        (A100, {}, "triton"),
        (A100, {"n_routed_experts": 4}, "dense"),
        (A100, {"moe_intermediate_size": 20}, "batched"),
        (T4, {}, "batched"),
        (TPU, {}, "ragged"),
    ],
)
def test_experts_get_a_grouped_matmul_wherever_the_device_can(checks_pass, device, changes, expected):
    assert choose(dataclasses.replace(LATENT, **changes), device).experts == expected


def test_a_teacher_and_its_student_get_a_kernel_that_suits_both(checks_pass):
    assert (
        choose_execution([llama(64), llama(128)], [PACKED], KernelConfig(), "bfloat16", A100).attention == "cudnn_mask"
    )


def test_a_kernel_that_is_named_is_used_or_refused(checks_pass):
    assert choose(llama(128), A100, attention="cudnn").attention == "cudnn_mask"
    assert choose(llama(64), A100, attention="reference").attention == "reference"
    with pytest.raises(UserError, match="needs an NVIDIA GPU"):
        choose(llama(64), jax.devices()[0], attention="cudnn")
    with pytest.raises(UserError, match="needs bf16"):
        choose(llama(64), H100, dtype="float32", attention="cudnn")
    with pytest.raises(UserError, match="needs a TPU"):
        choose(llama(64), H100, attention="splash")
    with pytest.raises(UserError, match=r"'flash'\. Use auto, or one of cudnn, "):
        check_kernel_names(KernelConfig(attention="flash"))


@pytest.mark.slow
@pytest.mark.parametrize(("device", "expected"), [(H100, ("cudnn", "triton")), (TPU, ("splash", "ragged"))])
def test_fused_kernels_that_match_pass_their_checks(stand_in, monkeypatch, said, device, expected):
    monkeypatch.setattr(jax.nn, "dot_product_attention", unfused_attention)
    stand_in(attention, "splash", functools.partial(attention.splash, interpret=True))
    stand_in(grouped_matmul, "triton", functools.partial(grouped_matmul.triton, interpret=True))
    execution = choose(LATENT, device)
    assert (execution.attention, execution.experts, said()) == (*expected, "")


def _without_documents(q, k, v, segments, *rest):
    return attention.reference(q, k, v, None, *rest)


def _with_a_longer_window(q, k, v, segments, scale, window):
    return attention.reference(q, k, v, segments, scale, window and window + 1)


def _only_for_whole_blocks(q, *rest):
    return attention.reference(q, *rest) * (2 if q.shape[1] % 128 else 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (attention.cudnn, "does not compile"),
        (_without_documents, "output is off"),
        (_with_a_longer_window, "output is off"),
        (_only_for_whole_blocks, "output is off"),
        (lambda q, k, *rest: attention.reference(q, jax.lax.stop_gradient(k), *rest), "key gradient is off"),
        (lambda *arguments: attention.reference(*arguments) * jnp.nan, "output is off"),
    ],
)
def test_faulty_attention_falls_back_with_its_reason(stand_in, said, call, reason):
    stand_in(attention, "cudnn", call)
    stand_in(attention, "cudnn_mask", call)
    model = llama(8, model_type="mistral", sliding_window=512)
    assert choose(model, H100).attention == "blockwise"
    assert "WARNING: Using blockwise for kernels.attention, because cudnn failed its self-check" in said()
    assert reason in said()
    with pytest.raises(UserError, match=reason):
        choose(model, H100, attention="cudnn")


@pytest.mark.slow
def test_faulty_experts_fall_back_with_their_reason(stand_in, said):
    stand_in(grouped_matmul, "triton", lambda rows, x, layout: grouped_matmul.reference(rows, x[::-1], layout))
    assert choose(LATENT, H100, attention="blockwise").experts == "batched"
    assert "WARNING: Using batched for kernels.experts, because triton failed its self-check: its output" in said()


def test_a_deterministic_run_checks_the_kernel_as_it_will_be_compiled(stand_in, monkeypatch):
    stand_in(attention, "cudnn", attention.reference)
    options = []

    def jit(function, compiler_options, real=jax.jit):
        options.append(compiler_options)
        return real(function, compiler_options=compiler_options)

    monkeypatch.setattr(choice, "jax", types.SimpleNamespace(**vars(jax) | {"jit": jit}))
    assert choose(llama(8), H100, Workload(64, masked=True, deterministic=True)).attention == "cudnn"
    assert options == [{"xla_gpu_deterministic_ops": True}] * 3
