"""Scanned layers against unrolled ones, which the other tests here compare with transformers."""

import dataclasses
import operator
import re

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import jaxlm
from jaxlm.config import load_config, updated
from jaxlm.data.batch import pack
from jaxlm.errors import UserError
from jaxlm.launch.devices import plan_devices
from jaxlm.losses.language_model import language_model_loss
from jaxlm.models.building import build_model, with_execution
from jaxlm.models.execution import Execution
from jaxlm.models.weights import fresh_weights, parameter, with_weights
from jaxlm.runs.folder import RunFolder
from jaxlm.runs.progress import Progress
from jaxlm.training.step import TrainStep
from tests import family_models, helpers
from tests.family_models import FULL, SLIDING

BATCH = pack(list(helpers.random_ids(2, 17)), 16, 7, mask_documents=True).with_seeds(0, 0)
MODELS = {
    "a pattern and a rest": lambda: family_models.build(
        "gemma3_text", num_hidden_layers=5, layer_types=[SLIDING, FULL, SLIDING, FULL, FULL]
    ),
    "dropout": lambda: family_models.build("gpt2", resid_pdrop=0.3, scale_attn_by_inverse_layer_idx=False),
    "experts after a dense layer": helpers.torch_deepseek,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_a_scan_gives_the_same_gradients_caches_and_routing(name, tmp_path):
    MODELS[name]().save_pretrained(tmp_path)
    model, _ = jaxlm.load(tmp_path)

    def loss_and_hidden(model):
        return language_model_loss(model, BATCH).loss, model.forward(BATCH)

    results = []
    for scan in (True, False):
        model.execution = dataclasses.replace(model.execution, scan_layers=scan)
        results.append(jax.tree.leaves(jax.jit(jax.value_and_grad(loss_and_hidden, has_aux=True))(model)))
    for scanned, unrolled in zip(*results, strict=True):
        np.testing.assert_allclose(scanned, unrolled, rtol=1e-4, atol=1e-4)


def test_a_deeper_model_has_no_more_matmuls_to_compile(base_config):
    def count_matmuls(layers, scan):
        model = build_model(updated(base_config.model, {"num_hidden_layers": layers}))
        gradient = jax.grad(lambda model: language_model_loss(model, BATCH).loss)
        lowered = jax.jit(gradient).lower(with_execution(model, Execution(scan_layers=scan)))
        return lowered.compile().as_text().count(" dot(")

    assert count_matmuls(6, scan=True) == count_matmuls(3, scan=True) < count_matmuls(3, scan=False)


def scanned_in_bf16(base_config, **execution):
    """Returns a model of five layers, and its loss as a function of its weights."""
    model = build_model(updated(base_config.model, {"num_hidden_layers": 5}))
    settings = {"dtype": "bfloat16", "on_cpu": True, "attention": "blockwise", "scan_layers": True} | execution
    model = with_execution(model, Execution(**settings))
    return fresh_weights(model, 0.1, 0), lambda weights: language_model_loss(with_weights(model, weights), BATCH).loss


def distance(left, right):
    """The norm of the difference between two dicts of arrays, relative to the norm of the second."""
    return optax.tree.norm(jax.tree.map(operator.sub, left, right)) / optax.tree.norm(right)


def test_in_bf16_a_scan_is_as_close_to_the_fp32_gradient_as_unrolled_layers_are(base_config):
    def gradient(**execution):
        weights, loss = scanned_in_bf16(base_config, **execution)
        return jax.jit(jax.grad(loss))(weights)

    exact = gradient(dtype="float32", scan_layers=False)
    assert distance(gradient(), exact) < 1.5 * distance(gradient(scan_layers=False), exact) < 0.1


def test_a_scanned_step_on_a_cpu_has_no_bf16_stack(base_config):
    train = {"layers": "scan", "precision": "bf16"}
    config = updated(base_config, {"train": train, "model.num_hidden_layers": 5, "parallel.device_count": 1})
    program = TrainStep(config, plan_devices(config, Progress())).lower().compile().as_text()
    stack_dtypes = re.findall(r"= (\w+)\[5,[\d,]+\]", program)
    assert set(stack_dtypes) == {"f32", "u16"}


def test_a_users_layer_gets_its_matrices_in_bf16_in_a_scan_too(base_config):
    seen = set()

    class OwnMLP(nnx.Module):
        def __init__(self):
            self.matrix = parameter(base_config.model.hidden_size, base_config.model.hidden_size)

        def __call__(self, x):
            seen.add(self.matrix[...].dtype.name)
            return x @ self.matrix[...]

    config = updated(base_config, {"train": {"layers": "scan", "precision": "bf16"}, "model.num_hidden_layers": 3})
    model = build_model(config.model)
    for layer in model.layers:
        layer.mlp = OwnMLP()
    TrainStep(config, plan_devices(config, Progress(), model)).lower()
    assert seen == {"bfloat16"}


def test_a_scan_in_bf16_has_a_second_derivative_with_reference_attention(base_config):
    def second_derivative(**execution):
        weights, loss = scanned_in_bf16(base_config, **execution)
        return jax.jit(jax.grad(lambda weights: optax.tree.norm(jax.grad(loss)(weights))))(weights)

    exact = second_derivative(attention="reference", dtype="float32")
    assert distance(second_derivative(attention="reference"), exact) < 0.1
    with pytest.raises(UserError, match="second derivative"):
        second_derivative()


def test_only_a_short_new_run_scans_and_a_resume_keeps_its_choice():
    def scans(steps, progress, layers="auto", memory=None):
        train = {"steps": steps, "batch_size": 1, "micro_batch_size": 1, "layers": layers}
        settings = {"train": train, "data.seq_len": 512, "parallel.device_count": 1}
        plan = plan_devices(updated(load_config("smollm2_135m"), settings), progress, memory=memory)
        return plan.model.execution.scan_layers

    before_scans_existed = Progress(step=1, positions={"data": 1})
    assert scans(10, Progress())
    assert not scans(10, Progress(), memory=2e9)
    assert not scans(1000, Progress())
    assert not scans(10, before_scans_existed)
    assert scans(1000, dataclasses.replace(before_scans_existed, scans_layers=True))
    assert scans(1000, Progress(), layers="scan")


@pytest.mark.slow
def test_a_scanned_sharded_run_stores_the_same_weights_and_resumes_exactly(config, tmp_path):
    config = updated(config, {"train.steps": 4, "checkpoint.every": 2, "optimizer.lr": 1e-3})
    sharded = {"device_count": 2, "fsdp": 2, "fsdp_gather": "layer"}
    scanned = jaxlm.train(config, {"train.layers": "scan", "train.remat": "full", "parallel": sharded})
    assert RunFolder(scanned).progress(4).scans_layers
    unrolled = helpers.stored_weights(jaxlm.train(config, {"run_dir": tmp_path / "unrolled"}))
    for name, weight in helpers.stored_weights(scanned).items():
        helpers.assert_close(weight, unrolled[name])

    helpers.copy_at_step(scanned, 2, tmp_path / "resumed")
    resumed = jaxlm.train(None, {"run_dir": tmp_path / "resumed"})
    helpers.assert_same_bits(helpers.stored_weights(resumed), helpers.stored_weights(scanned))
