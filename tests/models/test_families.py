"""What must hold for every entry in the table of families."""

import dataclasses

import pytest

import bridge.configs
from jaxlm.config import ModelConfig, load_config, updated
from jaxlm.config.families import FAMILIES
from jaxlm.config.loading import presets
from jaxlm.convert.references import open_model
from jaxlm.launch.request import make_request
from jaxlm.launch.resolve import check_unused_settings, resolve
from jaxlm.models.building import build_model, partition
from jaxlm.models.weights import roles_of, weights_of

SIZES = {"vocab_size": 50, "hidden_size": 24, "intermediate_size": 36, "num_hidden_layers": 2, "num_attention_heads": 3}
OPTIONS = {
    "llama": {"num_key_value_heads": 1, "head_dim": 4, "attention_bias": True, "mlp_bias": True},
    "mistral": {"num_key_value_heads": 1, "head_dim": 4},
    "qwen2": {"num_key_value_heads": 1, "head_dim": 4},
    "smollm3": {"num_key_value_heads": 1, "head_dim": 4},
    "qwen3": {"num_key_value_heads": 1, "attention_bias": True},
    "gemma3_text": {"num_key_value_heads": 1, "attention_bias": True},
    "olmo2": {"num_key_value_heads": 1, "attention_bias": True},
    "gpt2": {"tie_word_embeddings": False},
    "qwen3_5_text": {"layer_types": ("linear_attention", "full_attention"), "linear_num_key_heads": 8},
    "lfm2": {"layer_types": ("conv", "full_attention"), "conv_bias": True},
    "gpt_neox": {"tie_word_embeddings": False},
    "granite": {"num_key_value_heads": 1, "mlp_bias": True},
    "granitemoehybrid": {"num_key_value_heads": 1, "attention_bias": True},
    "deepseek_v3": {"q_lora_rank": 10, "first_k_dense_replace": 1, "attention_bias": True},
    "gpt_rope": {"tie_word_embeddings": False},
    "latent_moe": {"q_lora_rank": 10, "tie_word_embeddings": False},
    "bert": {"type_vocab_size": 3},
}


def small_model_config(family):
    return ModelConfig(model_type=family, **SIZES, **OPTIONS[family])


@pytest.mark.parametrize("family", FAMILIES)
def test_the_bridge_and_the_model_agree_on_every_weight_and_field(family):
    config = small_model_config(family)
    config.check()
    model = build_model(config)
    in_bridge = bridge.configs.FAMILIES[family]
    table = list(in_bridge.table(dataclasses.asdict(config)))
    assert {entry.name: entry.shape for entry in table} == {name: x.shape for name, x in weights_of(model).items()}
    assert {entry.name for entry in table if entry.trained} == partition(model).trained.keys()
    assert [name for name in in_bridge.defaults if not config.reads(name)] == []


def role_by_name(name):
    if name.endswith(("bias", "A_log")):
        return "bias"
    if name.endswith(("conv.weight", "conv1d.weight")):
        return "table"
    if name.endswith("norm.weight"):
        return "norm"
    if name.endswith("mlp.gate.weight"):
        return "router"
    if name.startswith("layers."):
        return "matrix"
    if name == "embed_tokens.weight":
        return "embedding"
    if name.startswith("embed_"):
        return "table"
    assert name in ("lm_head.weight", "transform.weight")
    return "head"


@pytest.mark.parametrize("family", FAMILIES)
def test_each_weight_has_the_role_that_its_name_implies(family):
    roles = roles_of(build_model(small_model_config(family)))
    assert roles == {name: role_by_name(name) for name in roles}


def test_a_run_warns_of_each_setting_that_its_family_ignores(base_config, tmp_path, said):
    config = updated(base_config, {"run_dir": tmp_path, "model.n_routed_experts": 4})
    resolve(make_request(config, {"router.z_loss": 0.1, "model.rope_interleave": True, "model.rope_theta": 5}))
    warnings = "\n".join(line for line in said().splitlines() if line.startswith("WARNING"))
    for name in ("model.n_routed_experts", "model.rope_interleave", "router.z_loss"):
        assert warnings.count(name) == 1
    assert "rope_theta" not in warnings


def test_loading_warns_of_an_override_that_the_family_ignores(hf_folder, said):
    open_model(hf_folder, overrides={"kv_lora_rank": 4, "rope_theta": 5})
    (warning,) = [line for line in said().splitlines() if line.startswith("WARNING")]
    assert "kv_lora_rank" in warning


@pytest.mark.parametrize("name", presets())
def test_no_preset_has_a_setting_that_is_ignored(name, tmp_path, said):
    config = load_config(name)
    check_unused_settings(make_request(config, {"run_dir": tmp_path}), config, 0)
    assert said() == ""
