"""YaRN on a model that was trained without it."""

import json

import pytest

import jaxlm
from jaxlm.launch.request import make_request
from jaxlm.launch.resolve import resolve
from tests import helpers

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
IDS = helpers.random_ids(1, 200)


@pytest.fixture(scope="module")
def expected():
    model = helpers.torch_llama(max_position_embeddings=256, rope_parameters=YARN | {"rope_theta": 500.0})
    return helpers.torch_logits(model, IDS)


def test_yarn_that_was_added_to_a_config_gives_the_stretched_context(tmp_path, expected):
    helpers.torch_llama().save_pretrained(tmp_path)
    stored = json.loads((tmp_path / "config.json").read_text())
    del stored["rope_parameters"]
    (tmp_path / "config.json").write_text(json.dumps(stored | {"rope_theta": 500.0, "rope_scaling": YARN}))
    model = jaxlm.load(tmp_path)[0]
    assert model.context == 256
    helpers.assert_close(model(IDS), expected)


def test_yarn_with_a_longer_context_stretches_the_one_that_the_model_had(hf_folder, expected):
    model = jaxlm.load(hf_folder, rope_type="yarn", rope_factor=4, max_position_embeddings=256)[0]
    helpers.assert_close(model(IDS), expected)


@pytest.mark.parametrize("context", [{}, {"model.max_position_embeddings": 256}], ids=str)
def test_init_from_does_so_too(config, hf_folder, context):
    settings = {"init_from": hf_folder, "model.rope_type": "yarn", "model.rope_factor": 4, "data.seq_len": 256}
    model = resolve(make_request(config, settings | context)).config.model
    assert (model.max_position_embeddings, model.original_context) == (256, 64)
