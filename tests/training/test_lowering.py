"""The step, lowered for a GPU or a TPU with neither at hand. This checks shapes and wiring, not values or speed."""

import collections
import math
import re

import jax
import jax.extend
import numpy as np
import pytest
from flax import nnx
from gpu_targets import cards
from jax._src.pallas.triton import pallas_call_registration

from jaxlm.config import OptimizerConfig, load_config, updated
from jaxlm.data.batch import pack
from jaxlm.data.packing import Layout, Packer
from jaxlm.losses.language_model import compare_answers
from jaxlm.models.decoder import Decoder
from jaxlm.models.execution import Execution
from jaxlm.models.weights import roles_of, weights_of
from jaxlm.optimizers.builtin import make_optimizer
from jaxlm.parallel.mesh import make_mesh
from jaxlm.training.stage import DevicePlan
from jaxlm.training.step import TrainStep

FLASH_ATTENTION = {"__cudnn$fmhaSoftmax", "__cudnn$fmhaSoftmaxBackward"}
LOSS_CHUNK = 4096
EXPERTS = {"model.first_k_dense_replace": 0, "model.n_routed_experts": 16}


@pytest.fixture
def lower(monkeypatch):
    """Returns a function that gives the StableHLO of one layer's step, with two micro-batches of 4 rows a device."""
    card = cards.find_card("4090")
    for name, answer in cards.cudnn_answers(card).items():
        monkeypatch.setattr(cards.fused_attention_stablehlo, name, answer)
    if hasattr(pallas_call_registration, "gpu_info_lib"):  # newer versions of Pallas ask what the card is
        monkeypatch.setattr(pallas_call_registration.gpu_info_lib, "get_device_kind", lambda: card.name)

    def lower(
        preset,
        settings=None,
        masked=False,
        devices=1,
        length=2048,
        platform="cuda",
        batch=None,
        objective=None,
        packer=None,
        **execution,
    ):
        config = updated(load_config(preset), {"model.num_hidden_layers": 1} | (settings or {}))
        defaults = {"dtype": "bfloat16", "attention": "cudnn", "experts": "batched", "loss_chunk": LOSS_CHUNK}
        model = Decoder(config.model, Execution(**defaults | execution, on_cpu=False))
        mesh = make_mesh(jax.devices()[:devices], config.parallel.fsdp)
        batch = batch or pack([np.ones(length + 1)] * 8 * devices, length, 0, masked)
        step = TrainStep(config, DevicePlan(model, mesh, 4, packer=packer), objective)
        traced = step.jitted.trace(step.stacked_shapes, batch, np.float32(0))
        return traced.lower(lowering_platforms=(platform,)).as_text()

    return lower


def shapes_in(text):
    """Returns the shapes of all tensors in StableHLO text: tensor<4x576xf32> gives (4, 576)."""
    return {tuple(map(int, sizes.split("x"))) for sizes in re.findall(r"tensor<([\dx]+)x[a-z]", text)}


@pytest.mark.parametrize("devices", [1, 4])
def test_the_step_is_fused_attention_and_bf16_matmuls_with_no_large_buffer(lower, devices):
    model = load_config("smollm2_135m").model
    program = lower("smollm2_135m", devices=devices)
    assert set(re.findall(r"__cudnn\$\w+", program)) == FLASH_ATTENTION

    matmuls = re.findall(r"stablehlo\.dot_general.*: \((.*)\) ->", program)
    for width in (model.hidden_size, model.intermediate_size, model.vocab_size):
        operands = [pair for pair in matmuls if re.search(rf"[<x]{width}x", pair)]
        assert operands
        assert all(pair.count("xbf16>") == 2 for pair in operands)

    assert "2048x2048x" not in program  # the attention matrix
    assert max(map(math.prod, shapes_in(program))) <= LOSS_CHUNK * model.vocab_size  # the logits of one chunk
    assert "LayoutConstraint" not in program  # those are for a CPU
    assert "callback" not in program


@pytest.mark.parametrize("length", [2048, 2047])
def test_a_document_mask_costs_cudnn_no_bias_at_any_length(lower, length):
    program = lower("smollm2_135m", masked=True, length=length)
    assert set(re.findall(r"__cudnn\$\w+", program)) == FLASH_ATTENTION
    assert not re.search("204[78]x204[78]x", program)


@pytest.mark.parametrize(
    ("platform", "attention", "backward_kernel"),
    [
        ("cuda", "triton", "_attention_d_keys"),
        ("cuda", "cudnn", "__cudnn$fmhaSoftmaxBackward"),
        ("tpu", "splash", "splash_mha_dkv"),
    ],
)
def test_packed_pairs_in_scanned_layers_need_no_mask_of_the_whole_row(lower, platform, attention, backward_kernel):
    pairs = pack([np.ones(1025)] * 8, 1024, 0, False)
    packer = Packer(sides=2, devices=1, widest=2048, layouts=(Layout(2, 2048),))
    batch = packer.pack(pairs)
    options = {"platform": platform, "attention": attention, "scan_layers": True, "sparse_targets": True}
    options["packer"] = packer
    program = lower("smollm2_135m", {"model.num_hidden_layers": 2}, batch=batch, objective=compare_answers, **options)
    assert backward_kernel in program
    assert "2048x2048x" not in program


def test_latent_attention_is_fused_and_experts_need_no_loop(lower):
    program = lower("deepseek_v3_small", EXPERTS | {"model.v_head_dim": 44})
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
        program = lower("deepseek_v3_small", EXPERTS, experts=experts)
        return max(map(int, re.findall(r"tensor<(\d+)x1536x576x", program)))

    assert count_matrices("triton") == 16 < count_matrices("batched")


def count_operations(jaxpr):
    """Counts a program's primitives by name. Those of a function count once for each call."""
    counts = collections.Counter(equation.primitive.name for equation in jaxpr.eqns)
    for inner in jax.extend.core.subjaxprs(jaxpr):
        counts += count_operations(inner)
    return counts


def test_muon_takes_no_loop_and_no_more_matmuls_in_a_deeper_model(base_config):
    def count(layers):
        model = Decoder(updated(base_config.model, {"num_hidden_layers": layers}), Execution())
        params = weights_of(model, nnx.Param)
        muon = make_optimizer(OptimizerConfig(kind="muon"), roles_of(model))(0.01)
        program = jax.make_jaxpr(muon.update)(params, jax.eval_shape(muon.init, params), params)
        return count_operations(program.jaxpr)

    shallow = count(layers=1)
    deep = count(layers=3)
    assert deep["while"] == deep["scan"] == 0
    assert deep["dot_general"] == shallow["dot_general"] > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("preset", "settings", "chips"), [("smollm2_135m", {}, 1), ("deepseek_v3_small", EXPERTS, 8)], ids=["dense", "moe"]
)
def test_the_step_lowers_for_one_tpu_host(lower, preset, settings, chips):
    options = {"masked": True, "devices": chips, "platform": "tpu", "attention": "splash", "experts": "ragged"}
    program = lower(preset, settings | {"parallel.fsdp": chips}, **options)
    kernels = re.findall(r'@tpu_custom_call.*?kernel_name = "(\w+)"', program)
    assert {name.split("_")[2] for name in kernels} == {"fwd", "dkv"}
    assert "2048x2048x" not in program
    assert ("ragged_dot" in program) == (preset == "deepseek_v3_small")
    assert ("stablehlo.all_gather" in program) == (chips > 1)
