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
        "q_lora_rank": None,
        "rope_interleave": False,
        "attention_bias": True,
        "tie_word_embeddings": True,
        "n_group": 1,
        "topk_group": 1,
        "norm_topk_prob": False,
        "v_head_dim": 30,
    },
    "no dense layer or shared expert": {"first_k_dense_replace": 0, "n_shared_experts": 0, "attention_bias": True},
}
RELEASED_LAYOUT, *OTHER_VARIANTS = VARIANTS
FIRST_IS_QUICK = [RELEASED_LAYOUT, *(pytest.param(name, marks=pytest.mark.slow) for name in OTHER_VARIANTS)]
IDLE_EXPERT = 10


def save_variant(variant, folder):
    """Saves and returns transformers' model, in whose last layer one expert never gets a token."""
    theirs = torch_deepseek(**VARIANTS[variant])
    theirs.model.layers[2].mlp.gate.e_score_correction_bias[IDLE_EXPERT] = -5
    theirs.save_pretrained(folder)
    return theirs


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_and_weights_match_transformers_after_import_and_export(variant, tmp_path):
    theirs = save_variant(variant, tmp_path / "in")
    model, _ = jaxlm.load(tmp_path / "in")
    ids = random_ids(2, 60)
    assert_close(model(ids), torch_logits(theirs, ids))

    assert main(["import", str(tmp_path / "in"), str(tmp_path / "run")]) == 0
    out = jaxlm.export(tmp_path / "run", tmp_path / "out")
    assert_close(torch_logits(helpers.load_in_transformers(out), ids), model(ids))

    written = safetensors.numpy.load_file(out / "model.safetensors")
    original = safetensors.numpy.load_file(tmp_path / "in" / "model.safetensors")
    # The export also suits vLLM, which never ties the head and always interleaves the rotary channels. The logits have
    # checked the order of those rows.
    original.setdefault("lm_head.weight", original["model.embed_tokens.weight"])
    if not model.config.rope_interleave:
        for name in original:
            if ".q_proj." in name or ".kv_a_proj_with_mqa." in name:
                written[name] = np.sort(written[name], axis=0)
                original[name] = np.sort(original[name], axis=0)
    helpers.assert_same_bits(written, original)
    experts = theirs.model.layers[2].mlp.experts
    np.testing.assert_array_equal(written["model.layers.2.mlp.experts.2.down_proj.weight"], experts.down_proj.data[2])
    config = json.loads((out / "config.json").read_text())
    assert config["scoring_func"] == "sigmoid"
    assert config["topk_method"] == "noaux_tc"


@pytest.mark.parametrize(
    ("attention", "experts"), [("blockwise", "loop"), pytest.param("reference", "batched", marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("variant", FIRST_IS_QUICK)
def test_gradients_match_transformers(variant, attention, experts, tmp_path):
    theirs = save_variant(variant, tmp_path)
    loaded, _ = jaxlm.load(tmp_path)
    ids = random_ids(2, 41)
    theirs(torch.tensor(ids).long(), labels=torch.tensor(ids).long()).loss.backward()
    their_gradients = {}
    for key, tensor in theirs.state_dict(keep_vars=True).items():
        their_gradients[key] = np.zeros(tensor.shape) if tensor.grad is None else tensor.grad.numpy()
    # transformers fuses the experts in memory, so this also tests that the bridge reads that layout.
    expected = bridge.tensors_from_hf(their_gradients, dataclasses.asdict(loaded.config))

    def mean_loss(params):
        shapes = Decoder(loaded.config, Execution(attention=attention, experts=experts))
        model = with_weights(shapes, weights_of(loaded) | params)
        return language_model_loss(model, pack(list(ids), 40, 0, False)).loss / 80

    gradients = jax.jit(jax.grad(mean_loss))(weights_of(loaded, nnx.Param))
    for name, gradient in gradients.items():
        assert_close(gradient, expected[name])
    assert not np.asarray(gradients["layers.2.mlp.experts.up_proj.weight"])[IDLE_EXPERT].any()


@pytest.mark.parametrize("variant", FIRST_IS_QUICK)
def test_cached_greedy_decoding_matches_transformers_and_caches_only_latents(variant, tmp_path):
    theirs = save_variant(variant, tmp_path)
    model, _ = jaxlm.load(tmp_path)
    prompts = [random_ids(3).tolist(), random_ids(14).tolist()]
    steps = list(decode(model, prompts, Sampling(max_new_tokens=20, temperature=0), stop_ids=()))
    for row, prompt in enumerate(prompts):
        new_ids = [step[row] for step in steps]
        assert new_ids == torch_logits(theirs, [prompt + new_ids])[0, len(prompt) - 1 : -1].argmax(-1).tolist()

    cache = jax.eval_shape(lambda ids: model.hidden(model.embed(ids)).cache, random_ids(1, 9))
    config = theirs.config
    per_token = config.num_hidden_layers * (config.kv_lora_rank + config.qk_rope_head_dim)
    assert sum(array.size for array in jax.tree.leaves(cache)) == 9 * per_token


def test_the_router_bias_stays_fp32_in_a_bf16_export(tmp_path):
    theirs = torch_deepseek()
    theirs.save_pretrained(tmp_path / "in")
    out = jaxlm.export(tmp_path / "in", tmp_path / "out", dtype="bfloat16")
    written = safetensors.numpy.load_file(out / "model.safetensors")
    bias = theirs.model.layers[1].mlp.gate.e_score_correction_bias
    np.testing.assert_array_equal(written["model.layers.1.mlp.gate.e_score_correction_bias"], bias)
    assert written["model.layers.1.mlp.gate.weight"].dtype.name == "bfloat16"


def save_with_changed_tensors(folder, changes):
    torch_deepseek().save_pretrained(folder)
    file = folder / "model.safetensors"
    tensors = {key: tensor.clone() for key, tensor in safetensors.torch.load_file(file).items()}
    safetensors.torch.save_file(tensors | changes, file)


def test_a_multi_token_prediction_layer_is_skipped_with_a_note_but_an_ordinary_layer_is_not(tmp_path, said):
    extra = {f"model.layers.3.{name}.weight": torch.ones(4) for name in ("enorm", "embed_tokens", "eh_proj")}
    save_with_changed_tensors(tmp_path, extra)
    jaxlm.load(tmp_path)
    assert "multi-token" in said()
    with pytest.raises(jaxlm.UserError, match=r"model\.layers\.2"):
        jaxlm.load(tmp_path, num_hidden_layers=2)


def test_quantised_weights_are_refused(tmp_path):
    key = "model.layers.1.mlp.experts.0.up_proj.weight"
    save_with_changed_tensors(tmp_path, {key: torch.ones(28, 40).to(torch.float8_e4m3fn)})
    with pytest.raises(jaxlm.UserError, match=f"{key}.*F8_E4M3"):
        jaxlm.load(tmp_path)
