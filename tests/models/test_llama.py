import dataclasses
import json

import jax
import numpy as np
import pytest

import jaxlm
from jaxlm.data.batch import pack
from jaxlm.models.decoder import Decoder
from jaxlm.models.execution import Execution
from jaxlm.models.weights import fresh_weights, weights_of, with_weights
from tests.helpers import assert_close, load_in_transformers, random_ids, torch_llama, torch_logits

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
YARN_OPTIONS = {"beta_fast": 2, "beta_slow": 0.3, "mscale": 1.5, "mscale_all_dim": 0.6, "truncate": False}
LLAMA3 = {"rope_type": "llama3", "factor": 4.0, "original_max_position_embeddings": 32}
VARIANTS = {
    "untied": {},
    "tied, biases, wide heads": {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True, "head_dim": 16},
    "square, a key head for each query head": {"num_key_value_heads": 6, "intermediate_size": 48},
    "linear": {"rope_scaling": {"rope_type": "linear", "factor": 3.0}},
    "llama3": {"head_dim": 32, "rope_scaling": LLAMA3 | {"low_freq_factor": 1.5, "high_freq_factor": 3.0}},
    "yarn": {"head_dim": 32, "rope_scaling": YARN},
    "yarn, mscales": {"head_dim": 32, "rope_scaling": YARN | YARN_OPTIONS},
    "yarn, attention factor": {"rope_scaling": YARN | {"attention_factor": 0.7}},
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_match_transformers_after_import_and_export(variant, tmp_path):
    theirs = torch_llama(**VARIANTS[variant])
    theirs.save_pretrained(tmp_path / "in")
    model, tokenizer = jaxlm.load(tmp_path / "in")
    ids = random_ids(2, 60)
    logits = model(ids)
    assert tokenizer is None
    assert logits.dtype == np.float32
    assert_close(logits, torch_logits(theirs, ids))

    # The export describes RoPE for both old and new versions of transformers. Each description must be complete.
    out = jaxlm.export(tmp_path / "in", tmp_path / "out")
    written = json.loads((out / "config.json").read_text())
    for dropped in (["rope_parameters"], ["rope_theta", "rope_scaling"]):
        (out / "config.json").write_text(json.dumps({key: written[key] for key in written if key not in dropped}))
        assert_close(torch_logits(load_in_transformers(out), ids), logits)
        assert jaxlm.load(out)[0].config == model.config


@pytest.mark.parametrize("kernel", ["reference", "blockwise"])
def test_a_packed_document_gets_the_logits_that_it_gets_alone(hf_folder, kernel):
    loaded, _ = jaxlm.load(hf_folder)
    model = with_weights(Decoder(loaded.config, Execution(attention=kernel)), weights_of(loaded))

    def random_document(length, seed):
        return random_ids(length, seed=seed) % 319 + 1  # without the end token, which is 0

    document = random_document(49, seed=49)
    rows = [np.concatenate([random_document(150, seed), [0], document, [0]]) for seed in (150, 151)]
    logits = np.asarray(jax.jit(Decoder.logits)(model, pack(rows, 200, eos_id=0, mask_documents=True)))
    np.testing.assert_array_equal(logits[0, 151:], logits[1, 151:])
    assert_close(logits[:1, 151:], torch_logits(load_in_transformers(hf_folder), document[None]))


def test_bf16_stays_near_fp32(hf_folder):
    ids = random_ids(2, 60)
    exact = jaxlm.load(hf_folder, precision="fp32")[0](ids)
    rounded = jaxlm.load(hf_folder, precision="bf16")[0](ids)
    assert rounded.dtype == np.float32
    assert not np.array_equal(rounded, exact)
    assert_close(rounded, exact, 0.1)


@pytest.mark.parametrize(
    ("ids", "mask", "telling"),
    [
        ([[1, 320]], None, "input_ids.*320"),
        ([[-1]], None, "input_ids.*-1"),
        ([1, 2], None, r"input_ids.*\[2\]"),
        ([[0.5]], None, "input_ids.*float"),
        ([[1, 2], [3]], None, "input_ids.*length"),
        ([[1, 2], [3, 4]], [[1, 1]], r"attention_mask.*\[1, 2\]"),
    ],
)
def test_inputs_that_the_model_cannot_take_are_refused(hf_folder, ids, mask, telling):
    model, _ = jaxlm.load(hf_folder)
    with pytest.raises(jaxlm.UserError, match=telling):
        model(ids, mask)


def test_initial_weights_depend_on_the_seed_the_name_and_the_role(base_config):
    shapes = Decoder(dataclasses.replace(base_config.model, mlp_bias=True))
    weights = jax.device_get(fresh_weights(shapes, 0.05, seed=1))
    same_seed = jax.device_get(fresh_weights(shapes, 0.05, seed=1))
    other_seed = jax.device_get(fresh_weights(shapes, 0.05, seed=2))
    assert weights["embed_tokens.weight"].std() == pytest.approx(0.05, rel=0.03)
    assert (weights["norm.weight"] == 1).all()
    assert (weights["layers.1.mlp.up_proj.bias"] == 0).all()
    gate = "layers.0.mlp.gate_proj.weight"
    assert (weights[gate] == same_seed[gate]).all()
    assert (weights[gate] != other_seed[gate]).all()
    assert (weights[gate] != weights["layers.0.mlp.up_proj.weight"]).all()
