"""A loaded model takes training's precision and kernels on an accelerator, and its weights are cast once."""

import jax
import numpy as np
import pytest

import jaxlm
from jaxlm import UserError
from jaxlm.cli import main
from jaxlm.convert import loading
from jaxlm.convert.references import open_model
from jaxlm.inference import decoding
from jaxlm.kernels import attention
from jaxlm.models.building import cast_for_inference
from jaxlm.models.weights import weights_of
from tests import helpers


@pytest.mark.parametrize(
    ("capability", "expected"),
    [("7.5", ("float16", "blockwise")), ("8.0", ("bfloat16", "cudnn")), (None, ("bfloat16", "splash"))],
)
def test_an_accelerator_gets_what_training_would(hf_folder, monkeypatch, capability, expected):
    monkeypatch.setattr(loading, "select_devices", lambda _: [helpers.accelerator(capability)])
    monkeypatch.setattr(jax, "default_device", lambda _, real=jax.default_device: real(jax.devices()[0]))
    monkeypatch.setattr(attention, "self_check", lambda name, shape: None)
    execution = jaxlm.load(hf_folder)[0].execution
    assert (execution.dtype, execution.attention, execution.loss_chunk) == (*expected, 8192)
    exact = jaxlm.load(hf_folder, precision="fp32")[0].execution
    assert (exact.dtype, exact.attention) == ("float32", "blockwise")


def test_a_model_loaded_in_16_bits_exports_without_loss(trained_run, tmp_path):
    model, _ = jaxlm.load(trained_run, precision="bf16")
    exported = jaxlm.export(model, tmp_path / "out", dtype="float32")
    helpers.assert_same_bits(helpers.stored_weights(exported), helpers.stored_weights(trained_run))


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_casting_beforehand_changes_no_result(hf_folder, precision):
    model, ids = jaxlm.load(hf_folder, precision=precision)[0], helpers.random_ids(2, 9)
    rounded = loading.instantiate(open_model(hf_folder), hf_folder, precision, keep_values=False)
    helpers.assert_same_bits(weights_of(rounded), weights_of(cast_for_inference(model)))
    helpers.assert_close(rounded(ids), model(ids), 0)


def test_decoding_reads_only_16_bit_matrices(hf_folder, monkeypatch):
    matrices = set()

    def step(structure, arrays, *rest, real=decoding._step):
        matrices.update(x.dtype.name for x in arrays if x.ndim > 1)
        return real(structure, arrays, *rest)

    monkeypatch.setattr(decoding, "_step", step)
    jaxlm.generate(*jaxlm.load(hf_folder, precision="bf16"), "the", max_new_tokens=3, temperature=0)
    assert matrices == {"bfloat16"}


@pytest.mark.slow
def test_evaluation_takes_a_precision(hf_folder, corpus_file):
    def loss(model, **options):
        (scores,) = jaxlm.evaluate(model, data=str(corpus_file), limit=4, **options)["data"].values()
        return scores["loss"]

    exact, narrow = loss(hf_folder), loss(hf_folder, precision="bf16")
    assert 0 < np.abs(narrow - exact) < 2**-7 * exact
    model, tokenizer = jaxlm.load(hf_folder, precision="bf16")
    assert loss(model, tokenizer=tokenizer) == narrow
    with pytest.raises(UserError, match="cannot change a model in memory"):
        loss(model, tokenizer=tokenizer, precision="fp32")
    assert main(["generate", str(hf_folder), "--prompt", "the", "--max-new-tokens", "2", "--precision", "fp16"]) == 0
