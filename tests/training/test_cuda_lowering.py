"""The GPU path, lowered for CUDA on a machine without a GPU. This checks shapes and wiring, not numbers or speed."""

import re

import h100_target
import jax
import numpy as np
import pytest

from jaxlm.config import load_config, updated
from jaxlm.data.batch import pack
from jaxlm.models.decoder import Decoder
from jaxlm.models.execution import Execution
from jaxlm.parallel.mesh import make_mesh
from jaxlm.training.stage import DevicePlan
from jaxlm.training.step import TrainStep


@pytest.fixture
def lower(monkeypatch):
    for name, answer in h100_target.cudnn_answers().items():
        monkeypatch.setattr(h100_target.fused_attention_stablehlo, name, answer)

    def lower(preset, masked=False, devices=1, length=2048, **model):
        config = updated(load_config(preset), {"model": {"num_hidden_layers": 2, **model}})
        model = Decoder(config.model, Execution("bfloat16", "cudnn", "batched", loss_chunk=4096, on_cpu=False))
        mesh = make_mesh(jax.devices()[:devices])
        batch = pack([np.ones(length + 1)] * 8 * devices, length, 0, masked)
        step = TrainStep(config, DevicePlan(model, mesh, 4))
        traced = step.jitted.trace(step.shapes, batch, np.float32(0))
        return traced.lower(lowering_platforms=("cuda",)).as_text()

    return lower


@pytest.mark.parametrize("devices", [1, 4])
def test_the_step_is_fused_attention_and_bf16_matmuls_with_no_large_buffer(lower, devices):
    program = lower("smollm2_135m", devices=devices)
    assert set(re.findall(r"__cudnn\$\w+", program)) == {"__cudnn$fmhaSoftmax", "__cudnn$fmhaSoftmaxBackward"}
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
    assert set(re.findall(r"__cudnn\$\w+", program)) == {"__cudnn$fmhaSoftmax", "__cudnn$fmhaSoftmaxBackward"}
    assert not re.search("204[78]x204[78]x", program)


def test_latent_attention_is_fused_and_experts_need_no_loop(lower):
    program = lower("deepseek_v3_small", v_head_dim=44, n_routed_experts=16)
    assert set(re.findall(r"__cudnn\$\w+", program)) == {"__cudnn$fmhaSoftmax", "__cudnn$fmhaSoftmaxBackward"}
    dense = lower("smollm2_135m")
    assert program.count("stablehlo.while") == dense.count("stablehlo.while")  # the micro-batches' and the loss's
    tiles = {int(count) * int(rows) for count, rows in re.findall(r"tensor<(\d+)x(\d+)x1536xbf16>", program)}
    routed = 2 * 4 * 2048
    assert any(routed <= rows <= 1.25 * routed for rows in tiles)  # each token's two experts, and a little padding
    assert 16 * 4 * 2048 not in tiles  # not every expert on every token


def test_kernels_and_collectives_are_counted_by_the_trips_of_their_loops():
    hlo = """
%product (x: bf16[4,4]) -> bf16[4,4] {
  ROOT %d = bf16[4,4]{1,0} dot(%x, %x), lhs_contracting_dims={1}
}
%sum (x: f32[4]) -> f32[4] {
  ROOT %a = f32[4]{0} add(%x, %x)
}
%body (x: bf16[2,4]) -> bf16[4,4] {
  %g = (bf16[2,4]{1,0}, bf16[4,4]{1,0}) all-gather-start(%x), dimensions={0}
  %h = bf16[4,4]{1,0} all-gather-done(%g)
  ROOT %m = bf16[4,4]{1,0} fusion(%h), kind=kCustom, calls=%product
}
ENTRY %main (x: bf16[2,4]) -> f32[4] {
  %w = bf16[4,4]{1,0} while(%x), condition=%more, body=%body, backend_config={"known_trip_count":{"n":"3"}}
  %c = bf16[4,4]{1,0} custom-call(%w), custom_call_target="__cudnn$fmhaSoftmax"
  %r = f32[4]{0} reduce-scatter(%c), to_apply=%sum
  ROOT %f = f32[4]{0} fusion(%r), kind=kLoop, calls=%sum
}
"""
    kernels, collectives = h100_target.count_operations(hlo)
    assert kernels == {"matmul": 3, "cuDNN attention": 1, "other": 1}
    assert collectives == {"all-gather of bf16": 3, "reduce-scatter of f32": 1}
