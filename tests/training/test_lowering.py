"""The step, lowered for a GPU or a TPU with neither at hand. This checks shapes and wiring, not values or speed."""

import re

import jax
import numpy as np
import pytest
from gpu_targets import cards

from jaxlm.config import load_config, updated
from jaxlm.data.batch import pack
from jaxlm.models.decoder import Decoder
from jaxlm.models.execution import Execution
from jaxlm.parallel.mesh import make_mesh
from jaxlm.training.stage import DevicePlan
from jaxlm.training.step import TrainStep

FLASH_ATTENTION = {"__cudnn$fmhaSoftmax", "__cudnn$fmhaSoftmaxBackward"}


@pytest.fixture
def lower(monkeypatch):
    for name, answer in cards.cudnn_answers(cards.find_card("4090")).items():
        monkeypatch.setattr(cards.fused_attention_stablehlo, name, answer)

    def lower(preset, settings=None, masked=False, devices=1, length=2048, platform="cuda", **execution):
        config = updated(load_config(preset), {"model.num_hidden_layers": 2} | (settings or {}))
        execution = {"dtype": "bfloat16", "attention": "cudnn", "experts": "batched", "loss_chunk": 4096} | execution
        model = Decoder(config.model, Execution(**execution, on_cpu=False))
        mesh = make_mesh(jax.devices()[:devices], config.parallel.fsdp)
        batch = pack([np.ones(length + 1)] * 8 * devices, length, 0, masked)
        step = TrainStep(config, DevicePlan(model, mesh, 4))
        traced = step.jitted.trace(step.shapes, batch, np.float32(0))
        return traced.lower(lowering_platforms=(platform,)).as_text()

    return lower


@pytest.mark.parametrize("devices", [1, 4])
def test_the_step_is_fused_attention_and_bf16_matmuls_with_no_large_buffer(lower, devices):
    program = lower("smollm2_135m", devices=devices)
    assert set(re.findall(r"__cudnn\$\w+", program)) == FLASH_ATTENTION
    operands = re.findall(r"stablehlo\.dot_general.*: \((.*)\) ->", program)
    assert len(operands) > 15  # equal shapes share a function
    assert {pair for pair in operands if pair.count("xbf16>") != 2} == {
        "tensor<1x2048x1x32xf32>, tensor<32x32xf32>"
    }  # RoPE
    assert "2048x2048x" not in program
    assert "49152x4096x" in program
    assert not re.search(r"(8192|x2048)x49152x|49152x8192x", program)
    assert "LayoutConstraint" not in program  # those are for a CPU
    assert "callback" not in program


@pytest.mark.parametrize("length", [2048, 2047])
def test_a_document_mask_costs_cudnn_no_bias_at_any_length(lower, length):
    program = lower("smollm2_135m", masked=True, length=length)
    assert set(re.findall(r"__cudnn\$\w+", program)) == FLASH_ATTENTION
    assert not re.search("204[78]x204[78]x", program)


def test_latent_attention_is_fused_and_experts_need_no_loop(lower):
    program = lower("deepseek_v3_small", {"model.v_head_dim": 44, "model.n_routed_experts": 16})
    assert set(re.findall(r"__cudnn\$\w+", program)) == FLASH_ATTENTION
    dense = lower("smollm2_135m")
    assert program.count("stablehlo.while") == dense.count("stablehlo.while")  # the micro-batches' and the loss's
    tiles = {int(count) * int(rows) for count, rows in re.findall(r"tensor<(\d+)x(\d+)x1536xbf16>", program)}
    routed = 2 * 4 * 2048
    assert any(routed <= rows <= 1.25 * routed for rows in tiles)  # each token's two experts, and a little padding
    assert 16 * 4 * 2048 not in tiles  # not every expert on every token


def test_packed_heads_of_128_stay_fused_before_hopper(lower):
    program = lower("smollm2_135m", {"model.head_dim": 128}, masked=True, attention="cudnn_mask")
    kernels = set(re.findall(r"__cudnn\$\w+", program))
    assert kernels == {"__cudnn$fmhaScaleBiasSoftmax", "__cudnn$fmhaScaleBiasSoftmaxBackward"}
    assert set(re.findall(r"tensor<4x(\d+)x2048x2048x", program)) == {"1"}  # one mask serves all heads


def test_the_grouped_matmul_copies_no_experts_weights(lower):
    def count_matrices(experts):
        program = lower("deepseek_v3_small", {"model.n_routed_experts": 16}, experts=experts)
        return max(map(int, re.findall(r"tensor<(\d+)x1536x576x", program)))

    assert count_matrices("triton") == 16 < count_matrices("batched")


def test_muon_takes_no_loop_and_no_more_matmuls_in_a_deeper_model(lower):
    def count(word, kind, layers):
        return lower("smollm2_135m", {"optimizer.kind": kind, "model.num_hidden_layers": layers}).count(word)

    assert count("stablehlo.while", "muon", 2) == count("stablehlo.while", "adamw", 2)
    two, four = (count("call @_orthogonalize", "muon", layers) for layers in (2, 4))
    assert two == four == 4  # the shapes of q and o, of k and v, of gate and up, and of down


@pytest.mark.slow
@pytest.mark.parametrize("chips", [1, 8])
@pytest.mark.parametrize("preset", ["smollm2_135m", "deepseek_v3_small"])
def test_the_step_lowers_for_one_tpu_host(lower, preset, chips):
    options = {"masked": True, "devices": chips, "platform": "tpu", "attention": "splash", "experts": "ragged"}
    program = lower(preset, {"parallel.fsdp": chips}, **options)
    kernels = re.findall(r'@tpu_custom_call.*?kernel_name = "(\w+)"', program)
    assert {name.split("_")[2] for name in kernels} == {"fwd", "dkv"}
    assert "2048x2048x" not in program
    assert ("ragged_dot" in program) == (preset == "deepseek_v3_small")
    assert ("stablehlo.all_gather" in program) == (chips > 1)
