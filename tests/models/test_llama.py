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
LLAMA3 = {"rope_type": "llama3", "factor": 4.0, "original_max_position_embeddings": 32}
VARIANTS = {
    "untied": {},
    "tied, biases, wide heads": {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True, "head_dim": 16},
    "square, a key head for each query head": {"num_key_value_heads": 6, "intermediate_size": 48},
    "linear": {"rope_scaling": {"rope_type": "linear", "factor": 3.0}},
    "llama3": {"head_dim": 32, "rope_scaling": LLAMA3 | {"low_freq_factor": 1.5, "high_freq_factor": 3.0}},
    "yarn": {"head_dim": 32, "rope_scaling": YARN},
    "yarn, mscales": {
        "head_dim": 32,
        "rope_scaling": YARN
        | {"beta_fast": 2, "beta_slow": 0.3, "mscale": 1.5, "mscale_all_dim": 0.6, "truncate": False},
    },
    "yarn, attention factor": {"rope_scaling": YARN | {"attention_factor": 0.7}},
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_match_transformers_in_both_directions(variant, tmp_path):
    reference, ids = torch_llama(**VARIANTS[variant]), random_ids(2, 60)
    reference.save_pretrained(tmp_path / "in")
    model, tokenizer = jaxlm.load(tmp_path / "in")
    logits = model(ids)
    assert tokenizer is None
    assert logits.dtype == np.float32
    assert_close(logits, torch_logits(reference, ids))

    out = jaxlm.export(tmp_path / "in", tmp_path / "out")
    written = json.loads((out / "config.json").read_text())
    for dropped in (["rope_parameters"], ["rope_theta", "rope_scaling"]):  # each spelling must be complete alone
        (out / "config.json").write_text(json.dumps({key: written[key] for key in written if key not in dropped}))
        assert_close(torch_logits(load_in_transformers(out), ids), logits)
        assert jaxlm.load(out)[0].config == model.config


@pytest.mark.parametrize("kernel", ["reference", "blockwise"])
def test_a_packed_document_gets_the_logits_that_it_gets_alone(hf_folder, kernel):
    loaded, _ = jaxlm.load(hf_folder)
    model = with_weights(Decoder(loaded.config, Execution(attention=kernel)), weights_of(loaded))
    first, other, second = (random_ids(length, seed=length) % 319 + 1 for length in (150, 151, 49))
    rows = [np.concatenate([start[:150], [0], second, [0]]) for start in (first, other)]
    batch = pack(rows, 200, eos_id=0, mask_documents=True)
    logits = model.logits(batch)
    np.testing.assert_array_equal(logits[0, 151:], logits[1, 151:])
    assert_close(logits[:1, 151:], torch_logits(load_in_transformers(hf_folder), second[None]))


def test_bf16_stays_near_fp32(hf_folder):
    ids = random_ids(2, 20)
    exact, rounded = (jaxlm.load(hf_folder, precision=precision)[0](ids) for precision in ("fp32", "bf16"))
    assert rounded.dtype == np.float32
    assert not np.array_equal(rounded, exact)
    assert_close(rounded, exact, 0.1)


@pytest.mark.parametrize("ids", [[[1, 320]], [[-1]], [1, 2], [[0.5]]])
def test_ids_that_the_model_cannot_take_are_refused(hf_folder, ids):
    with pytest.raises(jaxlm.UserError, match="input_ids"):
        jaxlm.load(hf_folder)[0](ids)


def test_fresh_weights_follow_the_seed_and_the_config(base_config):
    shapes = Decoder(dataclasses.replace(base_config.model, mlp_bias=True))
    weights, again, other = (jax.device_get(fresh_weights(shapes, 0.05, seed)) for seed in (1, 1, 2))
    gate, up = "layers.0.mlp.gate_proj.weight", "layers.0.mlp.up_proj.weight"
    assert weights["embed_tokens.weight"].std() == pytest.approx(0.05, rel=0.03)
    assert (weights["norm.weight"] == 1).all()
    assert (weights["layers.1.mlp.up_proj.bias"] == 0).all()
    assert (weights[gate] == again[gate]).all()
    assert (weights[gate] != other[gate]).all()
    assert (weights[gate] != weights[up]).all()
