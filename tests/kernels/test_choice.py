"""Which kernel a device gets. Functions that a CPU can run stand in for the fused kernels in the real self-checks."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import pytest

from jaxlm import UserError
from jaxlm.config import KernelConfig, ModelConfig
from jaxlm.kernels import attention, grouped_matmul
from jaxlm.models.execution import Workload, check_kernel_names, choose_execution
from tests.helpers import accelerator, unfused_attention

T4 = accelerator("7.5")
A100 = accelerator("8.0")
RTX_4090 = accelerator("8.9")
H100 = accelerator("9.0")
RTX_5090 = accelerator("12.0")
AMD = accelerator("gfx942")
TPU = accelerator()
PACKED = Workload(64, masked=True)
WHOLE = Workload(64, masked=False)
DEEPSEEK = ModelConfig(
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


def assert_one_line(log, *words):
    (line,) = log.splitlines()
    assert [word for word in words if word not in line] == []


@pytest.fixture(autouse=True)
def checks_run_on_the_cpu(monkeypatch):
    monkeypatch.setattr(jax, "default_device", lambda _, real=jax.default_device: real(jax.devices()[0]))


@pytest.fixture
def checks_pass(monkeypatch):
    for module in (attention, grouped_matmul):
        monkeypatch.setattr(module, "self_check", lambda name, shape: None)


@pytest.fixture
def stand_in(monkeypatch):
    """A function that replaces a kernel's implementation."""

    def stand_in(module, name, call):
        monkeypatch.setitem(module.KERNELS, name, dataclasses.replace(module.KERNELS[name], call=call))

    return stand_in


@pytest.mark.parametrize(
    ("device", "width", "workload", "dtype", "expected"),
    [
        (A100, 64, PACKED, "bfloat16", "triton"),
        (A100, 128, WHOLE, "bfloat16", "cudnn"),
        (RTX_4090, 128, PACKED, "float16", "triton"),
        (RTX_5090, 256, WHOLE, "bfloat16", "triton"),
        (H100, 256, WHOLE, "bfloat16", "cudnn"),
        (H100, 256, PACKED, "bfloat16", "triton"),
        (H100, 512, PACKED, "bfloat16", "blockwise"),
        (T4, 64, PACKED, "float16", "blockwise"),
        (H100, 64, WHOLE, "float32", "blockwise"),
        (T4, 64, WHOLE, "float16", "blockwise"),
        (AMD, 64, WHOLE, "bfloat16", "blockwise"),
        (TPU, 64, PACKED, "bfloat16", "splash"),
        (TPU, 64, PACKED, "float32", "blockwise"),
    ],
)
def test_attention_is_fused_wherever_the_device_can(checks_pass, said, device, width, workload, dtype, expected):
    assert choose(llama(width), device, workload, dtype).attention == expected
    if expected == "blockwise":
        assert_one_line(said(), "INFO", "blockwise", "kernels.attention")
    else:
        assert said() == ""


@pytest.mark.parametrize(
    ("device", "width", "expected"),
    [(A100, 64, "cudnn"), (A100, 128, "cudnn_mask"), (H100, 128, "cudnn"), (H100, 256, "cudnn_mask")],
)
def test_packed_rows_get_cudnn_if_triton_fails(monkeypatch, said, device, width, expected):
    monkeypatch.setattr(attention, "self_check", lambda name, shape: "it is gone" if name == "triton" else None)
    assert choose(llama(width), device).attention == expected
    assert_one_line(said(), "WARNING", expected, "triton", "it is gone")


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
    assert choose(dataclasses.replace(DEEPSEEK, **changes), device).experts == expected


def test_a_teacher_and_its_student_get_a_kernel_that_suits_both(checks_pass):
    execution = choose_execution([llama(64), llama(256)], [WHOLE], KernelConfig(), "bfloat16", A100)
    assert execution.attention == "triton"


def test_a_kernel_that_is_named_is_used_or_refused(checks_pass):
    assert choose(llama(128), A100, attention="cudnn").attention == "cudnn_mask"
    assert choose(llama(64), A100, attention="reference").attention == "reference"
    with pytest.raises(UserError, match="NVIDIA"):
        choose(llama(64), jax.devices()[0], attention="cudnn")
    with pytest.raises(UserError, match="bf16"):
        choose(llama(64), H100, dtype="float32", attention="cudnn")
    with pytest.raises(UserError, match="TPU"):
        choose(llama(64), H100, attention="splash")
    with pytest.raises(UserError, match=r"flash.*cudnn"):
        check_kernel_names(KernelConfig(attention="flash"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("device", "wanted", "expected"),
    [(H100, "auto", ("triton", "triton")), (H100, "cudnn", ("cudnn", "triton")), (TPU, "auto", ("splash", "ragged"))],
)
def test_fused_kernels_that_match_pass_their_checks(stand_in, monkeypatch, said, device, wanted, expected):
    monkeypatch.setattr(jax.nn, "dot_product_attention", unfused_attention)
    stand_in(attention, "splash", functools.partial(attention.splash, interpret=True))
    stand_in(attention, "triton", functools.partial(attention.triton, interpret=True))
    stand_in(grouped_matmul, "triton", functools.partial(grouped_matmul.triton, interpret=True))
    execution = choose(DEEPSEEK, device, attention=wanted)
    assert (execution.attention, execution.experts) == expected
    assert said() == ""


def _without_documents(q, k, v, segments, *rest):
    return attention.reference(q, k, v, None, *rest)


def _with_a_longer_window(q, k, v, segments, scale, window, branches):
    return attention.reference(q, k, v, segments, scale, window + 1 if window else None)


def _only_for_whole_blocks(q, *rest):
    return attention.reference(q, *rest) * (2 if q.shape[1] % 128 else 1)


def _without_a_key_gradient(q, k, *rest):
    return attention.reference(q, jax.lax.stop_gradient(k), *rest)


def _not_a_number(*arguments):
    return attention.reference(*arguments) * jnp.nan


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (attention.cudnn, "compile"),
        (_without_documents, "output"),
        pytest.param(_with_a_longer_window, "output", marks=pytest.mark.slow),
        pytest.param(_only_for_whole_blocks, "output", marks=pytest.mark.slow),
        pytest.param(_without_a_key_gradient, "key gradient", marks=pytest.mark.slow),
        pytest.param(_not_a_number, "output", marks=pytest.mark.slow),
    ],
)
def test_the_self_check_finds_faulty_attention(stand_in, call, reason):
    stand_in(attention, "cudnn", call)
    shape = attention.Shape(heads=2, kv_heads=1, qk=8, v=8, time=64, dtype="bfloat16", masked=True, window=512)
    assert reason in attention.self_check("cudnn", shape)


def test_attention_that_fails_its_self_check_falls_back_or_is_refused_with_the_reason(stand_in, said):
    def only_without_a_window(q, k, v, segments, scale, window, branches):
        if window == 512 and segments is not None:
            raise RuntimeError("no such plan")
        return attention.reference(q, k, v, segments, scale, window)

    for name in ("triton", "cudnn", "cudnn_mask"):
        stand_in(attention, name, only_without_a_window)
    model = llama(8, model_type="mistral", sliding_window=512)
    assert choose(model, H100).attention == "blockwise"
    assert_one_line(said(), "WARNING", "kernels.attention", "blockwise", "triton", "no such plan")
    with pytest.raises(UserError, match="no such plan"):
        choose(model, H100, attention="cudnn")


@pytest.mark.slow
def test_faulty_experts_fall_back_with_their_reason(stand_in, said):
    stand_in(grouped_matmul, "triton", lambda rows, x, layout: grouped_matmul.reference(rows, x[::-1], layout))
    assert choose(DEEPSEEK, H100, attention="blockwise").experts == "batched"
    assert_one_line(said(), "WARNING", "kernels.experts", "batched", "triton", "output")


def test_a_deterministic_run_checks_the_kernel_as_it_will_be_compiled(stand_in, monkeypatch):
    stand_in(attention, "triton", attention.reference)
    options = []

    def recording_jit(function, compiler_options=None, real=jax.jit):
        options.append(compiler_options)
        return real(function, compiler_options=compiler_options)

    monkeypatch.setattr(jax, "jit", recording_jit)
    assert choose(llama(8), H100, Workload(64, masked=True, deterministic=True)).attention == "triton"
    assert options
    assert all(each == {"xla_gpu_deterministic_ops": True} for each in options)
