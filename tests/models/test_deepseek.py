import dataclasses
import json

import jax
import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from flax import nnx

import bridge
import jaxlm
from jaxlm.cli import main
from jaxlm.config.sections import Sampling
from jaxlm.data.batch import pack
from jaxlm.inference.decoding import decode
from jaxlm.losses.language_model import language_model_loss
from jaxlm.models.decoder import Decoder
from jaxlm.models.execution import Execution
from jaxlm.models.weights import weights_of, with_weights
from tests import helpers
from tests.helpers import assert_close, random_ids, torch_deepseek, torch_logits

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16, "beta_fast": 2, "beta_slow": 0.3}
VARIANTS = {
    "compressed queries, groups, yarn": {"rope_scaling": YARN | {"mscale": 1.5, "mscale_all_dim": 0.6}},
    "plain queries, halves, biases, tied": {
        **{"q_lora_rank": None, "rope_interleave": False, "attention_bias": True, "tie_word_embeddings": True},
        **{"n_group": 1, "topk_group": 1, "norm_topk_prob": False, "v_head_dim": 30},
    },
    "no dense layer or shared expert": {"first_k_dense_replace": 0, "n_shared_experts": 0, "attention_bias": True},
}
IDLE_EXPERT = 10


@pytest.fixture(scope="module", params=VARIANTS)
def pair(request, tmp_path_factory):
    reference, folder = torch_deepseek(**VARIANTS[request.param]), tmp_path_factory.mktemp("deepseek")
    reference.model.layers[2].mlp.gate.e_score_correction_bias[IDLE_EXPERT] = -5
    reference.save_pretrained(folder)
    return reference, jaxlm.load(folder)[0], folder


def test_logits_match_transformers_in_both_directions(pair, tmp_path):
    reference, model, folder = pair
    ids = random_ids(2, 60)
    assert_close(model(ids), torch_logits(reference, ids))
    assert main(["import", str(folder), str(tmp_path / "run")]) == 0
    out = jaxlm.export(tmp_path / "run", tmp_path / "out")
    assert_close(torch_logits(helpers.load_in_transformers(out), ids), model(ids))
    written, original = (safetensors.numpy.load_file(x / "model.safetensors") for x in (out, folder))
    original.setdefault("lm_head.weight", original["model.embed_tokens.weight"])  # vLLM never ties the head
    if not model.config.rope_interleave:  # and takes these rows in another order, which the logits have checked
        for name in [name for name in original if ".q_proj." in name or ".kv_a_proj_with_mqa." in name]:
            written[name], original[name] = np.sort(written[name], axis=0), np.sort(original[name], axis=0)
    helpers.assert_same_bits(written, original)
    experts = reference.model.layers[2].mlp.experts
    np.testing.assert_array_equal(written["model.layers.2.mlp.experts.2.down_proj.weight"], experts.down_proj.data[2])
    config = json.loads((out / "config.json").read_text())
    assert (config["scoring_func"], config["topk_method"]) == ("sigmoid", "noaux_tc")


@pytest.mark.slow
@pytest.mark.parametrize("execution", [Execution(), Execution(attention="reference", experts="batched")])
def test_gradients_match_transformers(pair, execution):
    reference, loaded, _ = pair
    ids = random_ids(2, 41)
    reference.zero_grad()
    reference(torch.tensor(ids).long(), labels=torch.tensor(ids).long()).loss.backward()
    # In memory transformers fuses the experts, so this reads that layout too.
    theirs = {
        key: np.zeros(x.shape) if x.grad is None else x.grad.numpy()
        for key, x in reference.state_dict(keep_vars=True).items()
    }
    expected = bridge.tensors_from_hf(theirs, dataclasses.asdict(loaded.config))

    def loss(params):
        model = with_weights(Decoder(loaded.config, execution), weights_of(loaded) | params)
        return language_model_loss(model, pack(list(ids), 40, 0, False)).loss / 80

    gradients = jax.jit(jax.grad(loss))(weights_of(loaded, nnx.Param))
    for name, gradient in gradients.items():
        assert_close(gradient, expected[name])
    assert not gradients["layers.2.mlp.experts.up_proj.weight"][IDLE_EXPERT].any()


@pytest.mark.slow
def test_cached_greedy_decoding_equals_uncached_and_caches_latents_only(pair):
    reference, model, _ = pair
    rows = [random_ids(length).tolist() for length in (3, 14)]
    for tokens in decode(model, [list(row) for row in rows], Sampling(max_new_tokens=20, temperature=0), ()):
        for index, row in enumerate(rows):
            assert tokens[index] == torch_logits(reference, [row])[0, -1].argmax()
            row.append(tokens[index])
    cache = jax.eval_shape(lambda ids: model.hidden(model.embed(ids)).cache, random_ids(2, 9))
    assert [x.shape for x in jax.tree.leaves(cache)] == [(2, 9, 14 + 16)] * 3


def test_the_router_bias_stays_fp32_in_a_narrow_export(tmp_path):
    reference = torch_deepseek()
    reference.save_pretrained(tmp_path / "in")
    written = safetensors.numpy.load_file(
        jaxlm.export(tmp_path / "in", tmp_path / "out", dtype="bfloat16") / "model.safetensors"
    )
    bias = reference.model.layers[1].mlp.gate.e_score_correction_bias
    np.testing.assert_array_equal(written["model.layers.1.mlp.gate.e_score_correction_bias"], bias)
    assert written["model.layers.1.mlp.gate.weight"].dtype.name == "bfloat16"


def test_prediction_layers_are_skipped_aloud_and_quantised_weights_refused(tmp_path, capsys):
    torch_deepseek().save_pretrained(tmp_path / "in")
    file = tmp_path / "in" / "model.safetensors"
    tensors = {key: tensor.clone() for key, tensor in safetensors.torch.load_file(file).items()}
    extra = {f"model.layers.3.{name}.weight": torch.ones(4) for name in ("enorm", "embed_tokens", "eh_proj")}
    safetensors.torch.save_file(tensors | extra, file)
    assert main(["export", str(tmp_path / "in"), str(tmp_path / "out")]) == 0
    assert "Skipping layer 3 (3 tensors), which serves multi-token prediction" in capsys.readouterr().err
    with pytest.raises(jaxlm.UserError, match=r"Unexpected: model\.layers\.2"):
        jaxlm.load(tmp_path / "in", num_hidden_layers=2)

    key = "model.layers.1.mlp.experts.0.up_proj.weight"
    safetensors.torch.save_file(tensors | {key: tensors[key].to(torch.float8_e4m3fn)}, file)
    with pytest.raises(jaxlm.UserError, match=f"{key} .*F8_E4M3, as quantised"):
        jaxlm.load(tmp_path / "in")
