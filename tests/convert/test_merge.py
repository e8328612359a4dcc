import re
import shutil

import numpy as np
import pytest

import jaxlm
from jaxlm.cli import main
from jaxlm.tokenizer.loading import train_bpe
from tests import helpers, torch_models
from tests.helpers import stored_weights


def merge(*arguments):
    return main(["merge", *map(str, arguments)])


def assert_average(out, parts, shares):
    for name, found in stored_weights(out).items():
        helpers.assert_close(found, np.average([part[name] for part in parts], 0, shares), 1e-6)


def test_a_weighted_average_loads_in_transformers_and_names_its_parts(hf_folder, tmp_path):
    other = shutil.copytree(hf_folder, tmp_path / "other")
    helpers.randomised(helpers.torch_llama(), 0.1).bfloat16().save_pretrained(other)
    assert merge(hf_folder, other, "--weights", 3, 1, "--out", tmp_path / "out") == 0
    parts = [{name: x.astype(np.float32) for name, x in stored_weights(one).items()} for one in (hf_folder, other)]
    assert_average(tmp_path / "out", parts, [3, 1])
    assert helpers.load_in_transformers(tmp_path / "out").config.rope_parameters["rope_theta"] == 500
    assert re.search(r"0\.25.*`other`", (tmp_path / "out/README.md").read_text())


@pytest.mark.parametrize("tied_first", [True, False])
def test_a_tied_models_embedding_counts_as_its_head(tmp_path, tied_first):
    models = [helpers.torch_llama(tie_word_embeddings=tied) for tied in (tied_first, not tied_first)]
    helpers.randomised(models[1], 0.1)
    for name, model in zip("ab", models, strict=True):
        model.save_pretrained(tmp_path / name)
    assert merge(tmp_path / "a", tmp_path / "b", "--out", tmp_path / "out") == 0
    one, two = (model.state_dict() for model in models)
    for name, tensor in helpers.load_in_transformers(tmp_path / "out").state_dict().items():
        helpers.assert_close(tensor, (one[name] + two[name]) / 2, 1e-6)


def test_what_the_models_share_keeps_its_bits(hf_folder, tmp_path):
    assert merge(hf_folder, hf_folder, hf_folder, "--out", tmp_path / "out") == 0
    helpers.assert_same_bits(stored_weights(tmp_path / "out"), stored_weights(hf_folder))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["lora", "gpt_rope"])
def test_a_runs_last_checkpoints_make_a_model_to_train_on(config, hf_folder, tmp_path, kind):
    if kind == "lora":
        settings = {"init_from": hf_folder, "adapter.kind": kind}
    else:
        settings = {"model": torch_models.JAXLM_CONFIGS[kind]}
    mirror = f"file://{tmp_path}/mirror"
    run = jaxlm.train(config, settings | {"train.steps": 4, "checkpoint": {"every": 1, "keep": 4, "mirror": mirror}})
    assert merge(mirror if kind == "lora" else run, "--last", 3, "--weights", 4, 2, 1, "--out", tmp_path / "out") == 0
    assert_average(tmp_path / "out", [stored_weights(run, step) for step in (4, 3, 2)], [4, 2, 1])
    again = jaxlm.train(config, {"init_from": tmp_path / "out", "run_dir": tmp_path / "again", "train.steps": 1})
    assert helpers.logged(again, "train/loss")[1] < helpers.logged(run, "train/loss")[1]


def test_deepseek_merges_with_its_own_export(tmp_path):
    helpers.torch_deepseek(rope_interleave=False, tie_word_embeddings=True).save_pretrained(tmp_path / "in")
    export = jaxlm.export(tmp_path / "in", tmp_path / "export")
    assert merge(tmp_path / "in", export, "--out", tmp_path / "out") == 0
    helpers.assert_same_bits(stored_weights(tmp_path / "out"), stored_weights(export))


def test_models_that_cannot_be_averaged_are_refused(hf_folder, trained_run, tmp_path, capsys):
    foreign = shutil.copytree(hf_folder, tmp_path / "foreign")
    train_bpe(["other words entirely"] * 9, 270).save(foreign)
    helpers.torch_llama(rms_norm_eps=1.0).save_pretrained(tmp_path / "eps")
    helpers.torch_llama(rope_theta=900.0).save_pretrained(tmp_path / "rope")
    for arguments, message in [
        ([hf_folder, tmp_path / "rope"], "--set rope_theta=VALUE"),
        ([hf_folder], "--last"),
        ([hf_folder, hf_folder, "--weights", 1], "2 models"),
        ([hf_folder, hf_folder, "--weights", 0, 0], "0.0 0.0"),
        ([hf_folder, hf_folder, "--weights", 1, "nan"], "1.0 nan"),
        ([hf_folder, trained_run], "hidden_size 48"),
        ([hf_folder, tmp_path / "eps"], "rms_norm_eps"),
        ([hf_folder, foreign], "tokenizer"),
        ([trained_run, "--last", 9], "checkpoint.keep"),
        ([hf_folder, "--last", 2], "run"),
    ]:
        assert merge(*arguments, "--out", tmp_path / "out") == 2
        assert message in capsys.readouterr().err
        assert not (tmp_path / "out").exists()
