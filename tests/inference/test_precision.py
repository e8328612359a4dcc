"""The precision and the kernels of a loaded model."""

import jax
import numpy as np
import pytest

import jaxlm
from jaxlm import UserError
from jaxlm.cli import main
from jaxlm.convert.loading import instantiate
from jaxlm.convert.references import open_model
from jaxlm.kernels import attention
from jaxlm.models.building import cast_for_inference
from jaxlm.models.weights import weights_of
from tests import family_models, helpers


@pytest.mark.parametrize(
    ("capability", "dtype", "kernel"),
    [("7.5", "float16", "blockwise"), ("8.0", "bfloat16", "triton"), (None, "bfloat16", "splash")],
)
def test_an_accelerator_gets_the_precision_and_kernel_of_training(hf_folder, monkeypatch, capability, dtype, kernel):
    cpu = jax.devices()[0]
    monkeypatch.setattr(jax, "devices", lambda *_: [helpers.accelerator(capability)])
    monkeypatch.setattr(jax, "default_device", lambda _, real=jax.default_device: real(cpu))
    monkeypatch.setattr(attention, "self_check", lambda name, shape: None)

    execution = jaxlm.load(hf_folder)[0].execution
    assert (execution.dtype, execution.attention, execution.loss_chunk) == (dtype, kernel, 2048)
    execution = jaxlm.load(hf_folder, precision="fp32")[0].execution
    assert (execution.dtype, execution.attention) == ("float32", "blockwise")


def test_a_model_loaded_in_16_bits_exports_without_loss(hf_folder, tmp_path):
    model, _ = jaxlm.load(hf_folder, precision="bf16")
    exported = jaxlm.export(model, tmp_path / "out", dtype="float32")
    helpers.assert_same_bits(helpers.stored_weights(exported), helpers.stored_weights(hf_folder))


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_casting_the_weights_while_loading_changes_no_result(hf_folder, precision):
    model, _ = jaxlm.load(hf_folder, precision=precision)
    cast = instantiate(open_model(hf_folder), hf_folder, precision, keep_values=False)
    helpers.assert_same_bits(weights_of(cast), weights_of(cast_for_inference(model)))
    ids = helpers.random_ids(2, 9)
    helpers.assert_close(cast(ids), model(ids), 0)


@pytest.mark.slow
def test_evaluate_and_generate_take_a_precision(hf_folder, corpus_file):
    def loss(model, **options):
        (scores,) = jaxlm.evaluate(model, data=str(corpus_file), limit=4, **options)["data"].values()
        return scores["loss"]

    in_fp32 = loss(hf_folder)
    in_bf16 = loss(hf_folder, precision="bf16")
    assert 0 < abs(in_bf16 - in_fp32) < 2**-7 * in_fp32
    model, tokenizer = jaxlm.load(hf_folder, precision="bf16")
    assert loss(model, tokenizer=tokenizer) == in_bf16
    assert main(["generate", str(hf_folder), "--prompt", "the", "--max-new-tokens", "2", "--precision", "fp16"]) == 0


def test_evaluate_refuses_a_precision_for_a_model_in_memory(hf_folder, corpus_file):
    model, tokenizer = jaxlm.load(hf_folder, precision="bf16")
    with pytest.raises(UserError, match="precision"):
        jaxlm.evaluate(model, tokenizer=tokenizer, data=str(corpus_file), precision="fp32")


@pytest.mark.parametrize("family", ["olmo2", "gemma3_text"])
def test_a_cache_in_bf16_gives_the_tokens_that_the_whole_row_gives(family, tmp_path):
    """Rounding may swap two tokens whose logits are close, so most but not all have to be the same."""
    family_models.build(family).save_pretrained(tmp_path)
    model, _ = jaxlm.load(tmp_path, precision="bf16", eos_token_id=())
    prompts = helpers.random_ids(4, 9).tolist()
    answers = jaxlm.generate_ids(model, prompts, max_new_tokens=16, temperature=0)
    logits = model(np.concatenate([prompts, answers], axis=1))
    assert np.mean(logits[:, 8:-1].argmax(-1) == np.array(answers)) > 0.9
