"""The GPU path, lowered for CUDA on a machine without a GPU. This checks shapes and wiring, not numbers or speed."""

import re

import jax
import numpy as np
import pytest
from jax._src.cudnn import fused_attention_stablehlo as cudnn

from jaxlm.config import load_config, updated
from jaxlm.data.batch import pack
from jaxlm.models.decoder import Decoder, Execution
from jaxlm.parallel.mesh import make_mesh
from jaxlm.training.step import make_step, state_shapes


@pytest.fixture
def lower(monkeypatch):
    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91100)
    monkeypatch.setattr(cudnn, "check_compute_capability", lambda capability: float(capability) <= 9)
    monkeypatch.setattr(cudnn, "is_cuda_compute_capability_equal", lambda capability: capability == "9.0")

    def lower(preset, masked=False, devices=1, **model):
        config = updated(load_config(preset), {"model": {"num_hidden_layers": 2, **model}})
        model = Decoder(config.model, Execution("bfloat16", "cudnn", "batched", loss_chunk=4096))
        mesh = make_mesh(jax.devices()[:devices])
        batch = pack([np.ones(2049)] * 8 * devices, 2048, 0, masked)
        traced = make_step(model, config.optimizer, config.router, mesh, 4).trace(
            state_shapes(model, mesh), batch, np.float32(0)
        )
        return traced.lower(lowering_platforms=("cuda",)).as_text()

    return lower


@pytest.mark.parametrize("devices", [1, 4])
def test_the_step_is_fused_attention_and_bf16_matmuls_with_no_large_buffer(lower, devices):
    program = lower("smollm2_135m", devices=devices)
    assert set(re.findall(r"__cudnn\$\w+", program)) == {"__cudnn$fmhaSoftmax", "__cudnn$fmhaSoftmaxBackward"}
    operands = re.findall(r"stablehlo\.dot_general.*: \((.*)\) ->", program)
    assert len(operands) > 20
    assert {pair for pair in operands if pair.count("xbf16>") != 2} == {
        "tensor<1x2048x1x32xf32>, tensor<32x32xf32>"
    }  # RoPE
    assert "2048x2048x" not in program
    assert "4096x49152x" in program
    assert not re.search(r"(8192|x2048)x49152x", program)
    assert "callback" not in program


def test_a_document_mask_reaches_cudnn_as_a_bias(lower):
    program = lower("smollm2_135m", masked=True)
    calls = [line for line in program.splitlines() if "@__cudnn$fmhaScaleBiasSoftmax" in line]
    assert len(calls) == 2
    assert all("4x1x2048x2048xbf16" in call and "CAUSAL" in call for call in calls)


def test_latent_attention_is_fused_and_experts_need_no_loop(lower):
    program = lower("deepseek_v3_small", v_head_dim=44, n_routed_experts=16)
    assert set(re.findall(r"__cudnn\$\w+", program)) == {"__cudnn$fmhaSoftmax", "__cudnn$fmhaSoftmaxBackward"}
    assert program.count("stablehlo.while") == 2  # over micro-batches, and over chunks of the loss
    assert "tensor<79x256x1536xbf16>" in program  # 16,384 routed rows and at most a quarter more, not 16 x 8,192
