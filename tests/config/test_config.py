import dataclasses
import json

import pytest

from jaxlm import UserError
from jaxlm.config import Config, ModelConfig, Stage, load_config, updated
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


@pytest.mark.slow
def test_flops_count_active_experts_only():
    config = load_config("deepseek_v3_small").model
    few, many = (Decoder(dataclasses.replace(config, n_routed_experts=n), Execution()) for n in (3, 13))
    assert count_parameters(few).idle == 30 * 3 * 576 * 1536
    assert training_flops_per_token(many, 512) - training_flops_per_token(few, 512) == 6 * 30 * 10 * 576  # the routers


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"n_group": 3}, "n_group 3 does not divide model.n_routed_experts 8"),
        ({"n_group": 8}, "one expert a group"),
        ({"n_group": 2, "topk_group": 3}, "topk_group 3 is more than"),
        ({"num_experts_per_tok": 9}, "more than the 8 experts"),
        ({"n_group": 4, "num_experts_per_tok": 3}, "more than the 2 experts"),
        ({"num_key_value_heads": 1}, "a key for each of its 3 heads"),
        ({"qk_rope_head_dim": 15}, "qk_rope_head_dim to an even number"),
        ({"head_dim": 16}, "belong to llama"),
        ({"n_routed_experts": 0}, "cannot be 0"),
    ],
)
def test_impossible_expert_group_and_head_counts_are_named(changes, message):
    with pytest.raises(UserError, match=message):
        updated(load_config("tiny_deepseek"), {"model": changes}).check()


def test_text_values_take_the_type_of_their_field():
    changes = {"optimizer.lr": "1e-3", "model.mlp_bias": "true", "model.head_dim": "none", "data.train": "a.txt"}
    config = updated(Config(model=ModelConfig(head_dim=8)), changes)
    assert (config.optimizer.lr, config.model.mlp_bias, config.model.head_dim) == (0.001, True, None)
    assert config.data.train == ("a.txt",)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"train.stepz": 1}, "Did you mean train.steps"),
        ({"train.steps": 0}, "train.steps cannot be 0"),
        ({"train.steps": 1.5}, "train.steps cannot be 1.5"),
        ({"optimizer.lr": float("nan")}, "optimizer.lr cannot be nan"),
        ({"train.precision": "fp8"}, "'auto', 'fp32', 'bf16' or 'fp16'"),
        ({"model.num_attention_heads": 7}, "7 does not divide model.hidden_size 576.*4, 6, 8|6, 8, 9"),
        ({"model.num_key_value_heads": 2}, "2 does not divide model.num_attention_heads 9"),
        ({"model.head_dim": 7}, "even"),
        ({"model.rope_factor": 2}, "no effect"),
        ({"data.seq_len": 4096}, "beyond the model's context of 2048"),
        ({"data.train": []}, "no training data"),
        ({"from_scratch": True}, "needs --init-from"),
        ({"sample.prompts": []}, "sample.prompts is empty"),
        ({"schedule": {"kind": "one_cycle", "three_phase": True, "pct_start": 0.6}}, "no third phase"),
        ({"stages": [{"steps": 1}, {}]}, "Stage 2: It has no length"),
        ({"stages": [{"steps": 1}, {"steps": 0}]}, "steps in entry 2 of stages cannot be 0"),
        ({"stages": [{"stepz": 1}]}, "stepz in entry 1 of stages"),
        ({"stages": [{"steps": 1, "settings": {"model.hidden_size": 8}}]}, "model.hidden_size cannot be among"),
        ({"stages": [{"steps": 1, "settings": {"log.evry": 8}}]}, "Stage 1: .*Did you mean log.every"),
        ({"stages": [{"steps": 1}], "train.epochs": 1}, "Give a stage its own epochs"),
    ],
)
def test_a_bad_setting_is_named(changes, message):
    with pytest.raises(UserError, match=message):
        updated(Config(), {"data.train": ["builtin"]} | changes).check()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("x = 1", "must define a function config"),
        ("from jaxlm.config import *\ndef config():\n    return Config(train=TrainConfig(stepz=1))", "line 3.*stepz"),
        ("from jaxlm.config import *\ndef config():\n    return Config(train=3)", "train must be a TrainConfig"),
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
        ("a.yaml", "", "must hold settings by name"),
        ("a.yaml", "train:\n\tsteps: 1", "line 2"),
        ("a.yaml", "train: {steps: 1}\ntrain: {seed: 1}", "train is given twice"),
        ("a.json", '{"name": "a", "name": "b"}', "name is given twice"),
        ("a.yaml", "name: !!python/object/apply:os.getcwd []", "Cannot read .* as YAML"),
        ("a.yaml", "train: {stepz: 1}", r"a\.yaml: There is no setting train.stepz"),
        ("a.yaml", "base: a.yaml", "its own base"),
        ("a.json", '{"train": 3}', "train must be a TrainConfig"),
        ("a.json", '{"train": {"steps": 1,}}', "Cannot read .* as JSON"),
    ],
)
def test_a_broken_settings_file_is_explained(tmp_path, name, source, message):
    (tmp_path / name).write_text(source)
    with pytest.raises(UserError, match=message):
        load_config(tmp_path / name)
