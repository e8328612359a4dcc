"""Presets, the checks on settings, and config files."""

import dataclasses
import json
import typing

import pytest

from jaxlm import UserError
from jaxlm.config import Config, ModelConfig, Stage, load_config, updated
from jaxlm.config.families import COMMON_FIELDS, FAMILIES, ModelType
from jaxlm.config.loading import presets
from jaxlm.launch.costs import count_parameters, training_flops_per_token
from jaxlm.models.decoder import Decoder
from jaxlm.models.execution import Execution


@pytest.mark.parametrize("name", presets())
def test_a_preset_is_consistent_and_survives_json(name):
    config = load_config(name)
    config.check()
    assert config.name == name
    assert updated(Config(), json.loads(json.dumps(dataclasses.asdict(config)))) == config


@pytest.mark.parametrize(("name", "published"), [("smollm2_135m", 134_515_008), ("smollm2_360m", 361_821_120)])
def test_smollm2_presets_have_the_published_size(name, published):
    assert count_parameters(Decoder(load_config(name).model, Execution())).total == published


def test_flops_follow_the_stated_convention():
    model = Decoder(load_config("smollm2_135m").model, Execution())
    assert training_flops_per_token(model, 2048) == 6 * 134_515_008 + 12 * 30 * 576 * 2048


def test_flops_count_active_experts_only():
    config = dataclasses.replace(load_config("deepseek_v3_small").model, num_hidden_layers=2)
    few = Decoder(dataclasses.replace(config, n_routed_experts=3), Execution())
    many = Decoder(dataclasses.replace(config, n_routed_experts=13), Execution())
    assert count_parameters(few).idle == 2 * 3 * 576 * 1536
    assert training_flops_per_token(many, 512) - training_flops_per_token(few, 512) == 6 * 2 * 10 * 576  # the routers


def test_the_table_of_families_matches_the_config():
    assert set(FAMILIES) == set(typing.get_args(ModelType))
    read = set(COMMON_FIELDS).union(*(family.fields for family in FAMILIES.values()))
    assert read == {field.name for field in dataclasses.fields(ModelConfig)}


@pytest.mark.parametrize(
    ("family", "field", "value"),
    [
        ("llama", "dropout", 0.1),
        ("qwen2", "attention_bias", True),
        ("gpt2", "num_key_value_heads", 3),
        ("deepseek_v3", "head_dim", 16),
        ("deepseek_v3", "mlp_bias", True),
        ("bert", "tie_word_embeddings", False),
        ("gpt_rope", "tie_word_embeddings", True),
    ],
)
def test_an_option_that_an_export_would_lack_is_refused(family, field, value):
    with pytest.raises(UserError, match=rf"model\.{field}"):
        ModelConfig(model_type=family, **{field: value}).check()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"n_group": 3}, "n_group 3.*n_routed_experts 8"),
        ({"n_group": 8}, "n_routed_experts 8.*n_group 8"),
        ({"n_group": 2, "topk_group": 3}, "topk_group 3"),
        ({"num_experts_per_tok": 9}, "num_experts_per_tok 9"),
        ({"n_group": 4, "num_experts_per_tok": 3}, "num_experts_per_tok 3"),
        ({"num_key_value_heads": 1}, "num_key_value_heads"),
        ({"qk_rope_head_dim": 15}, "qk_rope_head_dim"),
        ({"n_routed_experts": 0}, "n_routed_experts"),
    ],
)
def test_impossible_expert_group_and_head_counts_are_named(changes, message):
    with pytest.raises(UserError, match=message):
        updated(load_config("tiny_deepseek"), {"model": changes}).check()


def test_a_count_may_be_written_with_an_exponent():
    config = updated(Config(), {"train.steps": "1e4", "stages": [{"steps": "2.5e3"}]})
    assert config.train.steps == 10_000
    assert config.stages[0].steps == 2500
    with pytest.raises(UserError, match=r"train\.steps"):
        updated(Config(), {"train.steps": "1.5e0"})


def test_text_values_take_the_type_of_their_field():
    changes = {"optimizer.lr": "1e-3", "model.mlp_bias": "true", "model.head_dim": "none", "data.train": "a.txt"}
    config = updated(Config(model=ModelConfig(head_dim=8)), changes)
    assert (config.optimizer.lr, config.model.mlp_bias, config.model.head_dim) == (0.001, True, None)
    assert config.data.train == ("a.txt",)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"train.stepz": 1}, "train.steps"),
        ({"train.steps": 0}, "train.steps.* 0"),
        ({"train.steps": 1.5}, "train.steps.* 1.5"),
        ({"optimizer.lr": float("nan")}, "optimizer.lr.* nan"),
        ({"train.precision": "fp8"}, "train.precision.*bf16"),
        ({"model.num_attention_heads": 7}, "num_attention_heads 7.*hidden_size 576.*6, 8, 9"),
        ({"model.num_key_value_heads": 2}, "num_key_value_heads 2.*num_attention_heads 9"),
        ({"model.head_dim": 7}, "head_dim"),
        ({"model.rope_factor": 2}, "rope_factor"),
        ({"data.seq_len": 4096}, "4096.*2048"),
        ({"data.train": []}, "data.train"),
        ({"from_scratch": True}, "init.from"),
        ({"schedule": {"kind": "one_cycle", "three_phase": True, "pct_start": 0.6}}, "pct.start"),
        ({"stages": [{"steps": 1}, {}]}, "(?i)stage 2"),
        ({"stages": [{"steps": 1}, {"steps": 0}]}, "steps.* 2 .*stages"),
        ({"stages": [{"stepz": 1}]}, "stepz.* 1 .*stages"),
        ({"stages": [{"steps": 1, "settings": {"model.hidden_size": 8}}]}, "model.hidden_size"),
        ({"stages": [{"steps": 1, "settings": {"log.evry": 8}}]}, "(?i)stage 1.*log.every"),
        ({"stages": [{"steps": 1}], "train.epochs": 1}, "epochs"),
    ],
)
def test_a_bad_setting_is_named(changes, message):
    with pytest.raises(UserError, match=message):
        updated(Config(), {"data.train": ["builtin"]} | changes).check()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("x = 1", r"config\(\)"),
        ("from jaxlm.config import *\ndef config():\n    return Config(train=TrainConfig(stepz=1))", "line 3.*stepz"),
        ("from jaxlm.config import *\ndef config():\n    return Config(train=3)", "TrainConfig"),
        ("def config(:", "SyntaxError"),
    ],
)
def test_a_broken_config_file_is_explained(tmp_path, source, message):
    (tmp_path / "mine.py").write_text(source)
    with pytest.raises(UserError, match=message):
        load_config(tmp_path / "mine.py")


YAML = """\
base: tiny
optimizer: {lr: 1e-3}
train.steps: 010
log:
data:
  mask_documents: yes
  column: ~
sample:
  prompts: [no, 1.50, "né"]
stages:
  - steps: 7
  - {epochs: 0.5, settings: {sample: {every: 5}}, reset_optimizer: true}
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
def test_yaml_and_json_give_the_config_that_python_does(tmp_path, encoding):
    stages = [Stage(steps=7), Stage(epochs=0.5, settings={"sample.every": 5}, reset_optimizer=True)]
    changes = {"name": "mine", "optimizer.lr": 0.001, "train.steps": 10, "data.mask_documents": True}
    expected = updated(load_config("tiny"), changes | {"sample.prompts": ["no", "1.50", "né"], "stages": stages})
    (tmp_path / "mine.yml").write_text(YAML, encoding, newline="\r\n")
    (tmp_path / "mine.json").write_text(json.dumps(dataclasses.asdict(expected), ensure_ascii=False), encoding)
    (tmp_path / "child.yaml").write_text("base: mine.json\nname: mine", encoding)
    for name in ("mine.yml", "mine.json", "child.yaml"):
        config = load_config(tmp_path / name)
        assert [config.in_stage(index) for index in (0, 1)] == [expected.in_stage(index) for index in (0, 1)]
        assert (config.lengths, config.stages[1].reset_optimizer) == ([7, 0], True)


@pytest.mark.parametrize(
    ("name", "source", "message"),
    [
        ("a.yaml", "", r"a\.yaml"),
        ("a.yaml", "train:\n\tsteps: 1", "line 2"),
        ("a.yaml", "train: {steps: 1}\ntrain: {seed: 1}", "train.*twice"),
        ("a.json", '{"name": "a", "name": "b"}', "name.*twice"),
        ("a.yaml", "name: !!python/object/apply:os.getcwd []", "python/object"),
        ("a.yaml", "train: {stepz: 1}", r"a\.yaml.*train.stepz"),
        ("a.yaml", "base: a.yaml", "base"),
        ("a.json", '{"train": 3}', "TrainConfig"),
        ("a.json", '{"train": {"steps": 1,}}', "JSON"),
    ],
)
def test_a_broken_settings_file_is_explained(tmp_path, name, source, message):
    (tmp_path / name).write_text(source)
    with pytest.raises(UserError, match=message):
        load_config(tmp_path / name)
