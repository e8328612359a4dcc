import json

import numpy as np
import pytest
import safetensors.torch

import bridge
from tests.helpers import assert_same_bits, torch_llama


@pytest.fixture(scope="module")
def llama():
    model = torch_llama()
    tensors = {key: tensor.numpy() for key, tensor in model.state_dict().items()}
    return tensors, bridge.config_from_hf(model.config.to_dict())


def test_transposed_views_are_written_as_they_look(tmp_path):
    views = {"square": np.arange(16, dtype=np.float32).reshape(4, 4).T, "strided": np.arange(9, dtype=np.float16)[::2]}
    bridge.write_safetensors(views, tmp_path)
    for key, tensor in safetensors.torch.load_file(tmp_path / "model.safetensors").items():
        np.testing.assert_array_equal(tensor.numpy(), views[key])


def test_a_written_file_has_the_permissions_of_any_new_file(tmp_path):
    bridge.write_safetensors({"weight": np.ones(2, np.float32)}, tmp_path)
    (tmp_path / "ordinary").touch()
    assert (tmp_path / "model.safetensors").stat().st_mode == (tmp_path / "ordinary").stat().st_mode


def test_shards_are_within_their_size_and_indexed(llama, tmp_path):
    bridge.write_safetensors(llama[0], tmp_path, shard_bytes=70_000)
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
    assert sorted(index["weight_map"]) == sorted(llama[0])
    assert len({*index["weight_map"].values()}) > 2
    for key, name in index["weight_map"].items():
        shard = safetensors.torch.load_file(tmp_path / name)
        assert sum(tensor.nbytes for tensor in shard.values()) <= 70_000
        np.testing.assert_array_equal(shard[key].numpy(), llama[0][key])


def test_wrapper_prefixes_and_stored_frequencies_are_ignored(llama):
    tensors, config = llama
    wrapped = {"module." + key.replace("layers.", "_orig_mod.layers."): value for key, value in tensors.items()}
    converted = bridge.tensors_from_hf(wrapped | {"model.rotary_emb.inv_freq": np.ones(4)}, config)
    assert converted["layers.1.mlp.up_proj.weight"] is tensors["model.layers.1.mlp.up_proj.weight"]
    assert len(converted) == len(tensors)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.norm.weight": None}, "Missing: model.norm.weight"),
        ({"lm_head.weight": None}, "tie_word_embeddings=true"),
        ({"model.layers.0.self_attn.q_norm.weight": np.ones(8)}, "Unexpected: model.layers.0.self_attn.q_norm.weight"),
        ({"model.norm.weight": np.ones(3)}, r"model.norm.weight.*\(3,\).*\(48,\)"),
        ({"norm.weight": np.ones(48)}, "twice"),
    ],
)
def test_one_wrong_tensor_fails_by_name(llama, changes, message):
    tensors = {key: value for key, value in (llama[0] | changes).items() if value is not None}
    with pytest.raises(bridge.BridgeError, match=message):
        dict(bridge.tensors_from_hf(tensors, llama[1]))


def test_a_tie_is_checked_against_the_tensors(llama):
    tensors, config = llama
    tied = config | {"tie_word_embeddings": True}
    with pytest.raises(bridge.BridgeError, match="tie_word_embeddings=false"):
        bridge.tensors_from_hf(tensors, tied)
    copied = tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].copy()}
    assert "lm_head.weight" not in bridge.tensors_from_hf(copied, tied)
    head_only = {key: value for key, value in tensors.items() if "embed" not in key}
    assert bridge.tensors_from_hf(head_only, tied)["embed_tokens.weight"] is tensors["lm_head.weight"]


def test_defaults_are_those_of_transformers():
    import transformers

    config = bridge.config_from_hf({"model_type": "llama"})
    theirs = transformers.LlamaConfig()
    derived = {"num_key_value_heads", "head_dim", "bos_token_id", "eos_token_id", "rope_type", "rope_theta"}
    assert all(getattr(theirs, key) == value for key, value in config.items() if key not in derived)
    assert config["rope_theta"] == theirs.rope_parameters["rope_theta"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mamba"}, "mamba.*llama"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "longrope"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"quantization_config": {"quant_method": "fp8"}}, "fp8"),
    ],
)
def test_a_model_that_would_compute_differently_is_refused(changes, message):
    with pytest.raises(bridge.BridgeError, match=message):
        bridge.config_from_hf({"model_type": "llama"} | changes)


def test_tensors_may_be_given_as_a_nested_tree(llama):
    tensors, config = llama
    tree = {}
    for name, array in bridge.tensors_from_hf(tensors, config).items():
        *path, leaf = name.split(".")
        node = tree
        for part in path:
            node = node.setdefault(int(part) if part.isdigit() else part, {})
        node[leaf] = array
    assert_same_bits(bridge.tensors_to_hf(tree, config), tensors)
