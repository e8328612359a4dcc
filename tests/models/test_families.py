import dataclasses
import re

import pytest

import bridge.configs
from jaxlm.config import ModelConfig, load_config, updated
from jaxlm.config.families import FAMILIES
from jaxlm.config.loading import presets
from jaxlm.console import show_logs
from jaxlm.convert.references import open_model
from jaxlm.launch.request import make_request
from jaxlm.launch.resolve import check_unused_settings, resolve
from jaxlm.models.building import build_model, partition
from jaxlm.models.weights import roles_of, weights_of

SIZES = {"vocab_size": 50, "hidden_size": 24, "intermediate_size": 36, "num_hidden_layers": 2, "num_attention_heads": 3}
OPTIONS = {
    "llama": {"num_key_value_heads": 1, "head_dim": 4, "attention_bias": True, "mlp_bias": True},
    "deepseek_v3": {"q_lora_rank": 10, "first_k_dense_replace": 1, "attention_bias": True},
    "gpt_rope": {"tie_word_embeddings": False},
    "latent_moe": {"q_lora_rank": 10, "tie_word_embeddings": False},
    "bert": {"type_vocab_size": 3},
    **{family: {"num_key_value_heads": 1, "head_dim": 4} for family in ("mistral", "qwen2", "smollm3")},
    **{family: {"num_key_value_heads": 1, "attention_bias": True} for family in ("qwen3", "gemma3_text", "olmo2")},
    "gpt2": {"tie_word_embeddings": False},
}


def small(family):
    return ModelConfig(model_type=family, **SIZES, **OPTIONS[family])


@pytest.mark.parametrize("family", FAMILIES)
def test_the_bridge_and_the_model_agree_on_every_weight_and_field(family):
    config, theirs = small(family), bridge.configs.FAMILIES[family]
    config.check()
    model, table = build_model(config), list(theirs.table(dataclasses.asdict(config)))
    assert {entry.name: entry.shape for entry in table} == {name: x.shape for name, x in weights_of(model).items()}
    assert {entry.name for entry in table if entry.trained} == partition(model).trained.keys()
    assert [name for name in theirs.defaults if not config.reads(name)] == []


@pytest.mark.parametrize("family", FAMILIES)
def test_roles_follow_what_the_weights_are(family):
    for name, role in roles_of(build_model(small(family))).items():
        kinds = {
            "bias": name.endswith("bias"),
            "norm": name.endswith("norm.weight"),
            "router": name.endswith("mlp.gate.weight"),
            "matrix": name.startswith("layers."),
            "embedding": name == "embed_tokens.weight",
            "table": name.startswith("embed_"),
            "head": name in ("lm_head.weight", "transform.weight"),
        }
        assert role == next(kind for kind, fits in kinds.items() if fits), name


def test_a_setting_that_does_nothing_for_the_family_is_named(base_config, hf_folder, tmp_path, capsys):
    show_logs()
    config = updated(base_config, {"run_dir": tmp_path, "model.n_routed_experts": 4})
    resolve(make_request(config, {"router.z_loss": 0.1, "model.rope_interleave": True, "model.rope_theta": 5}))
    open_model(hf_folder, overrides={"kv_lora_rank": 4, "rope_theta": 5})
    warned = re.findall(r"Warning: (\S+) does nothing for this llama", capsys.readouterr().err)
    assert warned == ["model.n_routed_experts", "model.rope_interleave", "router.z_loss", "model.kv_lora_rank"]


@pytest.mark.parametrize("name", presets())
def test_no_preset_has_such_a_setting(name, tmp_path, capsys):
    show_logs()
    config = load_config(name)
    check_unused_settings(make_request(config, {"run_dir": tmp_path}), config, 0)
    assert capsys.readouterr().err == ""
