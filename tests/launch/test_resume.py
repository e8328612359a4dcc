import dataclasses
import math
import re
import shutil
from pathlib import Path

import pytest

import jaxlm
from jaxlm import UserError
from jaxlm.cli import main
from jaxlm.config import updated
from jaxlm.launch.request import make_request
from jaxlm.launch.resolve import resolve
from jaxlm.runs.folder import RunFolder
from tests import helpers
from tests.helpers import assert_same_bits, logged, stored_weights


@pytest.fixture(scope="module")
def stopped_run(base_config, tmp_path_factory):
    return jaxlm.train(base_config, {"run_dir": tmp_path_factory.mktemp("stopped") / "run", "train.stop_at": 5})


@pytest.fixture
def stopped(config, stopped_run):
    return shutil.copytree(stopped_run, Path(config.run_dir))


def test_resuming_in_warm_up_and_decay_gives_the_bits_of_an_unbroken_run(config, trained_run, tmp_path):
    jaxlm.train(config, {"train.stop_at": 2})
    run = jaxlm.train(config, {"train.stop_at": 7}).rename(tmp_path / "moved")
    jaxlm.train(None, {"run_dir": str(run)})
    helpers.assert_same_run(run, trained_run)


@pytest.mark.slow
def test_steps_after_the_last_whole_checkpoint_are_taken_again_and_logged_once(config, trained_run):
    run = jaxlm.train(config, {"checkpoint.every": 4, "train.stop_at": 8, "checkpoint.keep": 3, "sample.every": 7})
    (run / "checkpoints" / "8").rename(run / "checkpoints" / ".8.partial")
    for name in ("metrics.jsonl", "samples.jsonl", "train.log"):
        with (run / name).open("a") as file:
            file.write('{"step": 9, "train/lo')
    jaxlm.train(config, {"sample.every": 7})
    assert helpers.assert_same_run(run, trained_run) == list(range(1, 13))
    assert [sample["step"] for sample in helpers.read_jsonl(run / "samples.jsonl")] == [7, 12]
    assert sorted(entry.name for entry in (run / "checkpoints").iterdir()) == ["12", "6"]


def test_a_longer_run_goes_on_and_says_what_becomes_of_the_rate(trained_run, tmp_path, capsys):
    run = shutil.copytree(trained_run, tmp_path / "run")
    assert main(["train", "--run-dir", str(run), "--train.steps", "20", "--checkpoint.keep", "1"]) == 0
    rates = logged(run, "train/lr")
    # The new cosine has 16 steps after the warm-up, and is at 0.0055 halfway. The way back to it takes 4 steps.
    assert rates[13] == pytest.approx(rates[12] + (0.0055 - rates[12]) / 4)
    assert rates[16] == pytest.approx(0.001 + 0.009 * (1 + math.cos(math.pi * 11 / 16)) / 2)
    assert re.search(rf"{rates[12]:.3g}\D+12\D+{rates[16]:.3g}\D+16", capsys.readouterr().err)
    assert {12, 20} <= set(RunFolder(run).steps())  # the finished model is not lost


@pytest.mark.slow
def test_a_branch_takes_the_optimizer_state_and_leaves_its_origin_alone(trained_run, tmp_path):
    before, branch = helpers.snapshot(trained_run), tmp_path / "branch"
    command = ["train", "--branch-from", str(trained_run), "--step", "6", "--run-dir", str(branch)]
    assert main([*command, "--train.stop-at", "8"]) == main(command) == 0
    assert helpers.assert_same_run(branch, trained_run) == list(range(7, 13))
    assert RunFolder(branch).id() != RunFolder(trained_run).id()
    assert main([*command[:-1], str(trained_run)]) == 2
    assert helpers.snapshot(trained_run) == before


@pytest.mark.slow
def test_a_branch_may_take_other_data_and_another_optimizer(trained_run, tmp_path, capsys):
    other = helpers.write_jsonl(tmp_path / "other.jsonl", helpers.sentences(60, seed=1))
    settings = {"branch_from": str(trained_run), "run_dir": str(tmp_path / "branch")}
    with pytest.raises(UserError, match=r"--train\.steps"):
        jaxlm.train(None, settings)
    with pytest.raises(UserError, match="num-hidden-layers"):
        jaxlm.train(None, settings | {"model.num_hidden_layers": 3})
    settings |= {"data.train": [str(other)], "train.epochs": 1, "optimizer.kind": "muon"}
    jaxlm.train(None, settings | {"train.stop_at": 13})
    assert capsys.readouterr().err.count("zero moments") == 1
    run = jaxlm.train(None, settings)
    assert "zero moments" not in capsys.readouterr().err
    assert list(logged(run, "val/holdout-origin/loss")) == [6, 12]
    assert min(logged(run, "val/holdout/loss")) == 13
    total = len(helpers.expected_tokens(helpers.sentences(60, seed=1), RunFolder(run).tokenizer()))
    tokens = logged(run, "train/tokens")
    assert tokens[max(tokens)] - tokens[12] == total - helpers.count_held_out(run, newest_file=True)


@pytest.mark.slow
def test_a_run_moves_between_meshes_and_speed_settings(config, trained_run):
    jaxlm.train(config, {"train.stop_at": 5, "parallel.device_count": 4, "parallel.fsdp": 2, "sample.every": 5})
    run = jaxlm.train(config, {"train.remat": "full", "kernels.attention": "reference"})
    for key in ("train/loss", "val/holdout/loss"):
        assert {step: logged(run, key)[step] for step in (6, 12)} == pytest.approx(
            {step: logged(trained_run, key)[step] for step in (6, 12)}, rel=1e-4
        )


def test_a_resume_on_fewer_devices_fits_the_mesh_unless_it_is_typed(stopped, said):
    folder = RunFolder(stopped)
    description = folder.description()
    sharded = updated(description.config, {"parallel": {"device_count": 8, "fsdp": 8}})
    folder.write_description(dataclasses.replace(description, config=sharded))
    resume = {"run_dir": stopped, "parallel.device_count": 1}
    with pytest.raises(UserError, match="fsdp 8"):
        jaxlm.train(None, resume | {"parallel.fsdp": 8})
    assert resolve(make_request(None, resume)).config.parallel.fsdp == 1
    assert "parallel.fsdp" in said()


@pytest.mark.slow
def test_a_smoke_run_goes_on_from_the_folders_checkpoint_and_leaves_it_alone(stopped, capsys):
    before = helpers.snapshot(stopped.parent)
    jaxlm.train(None, {"run_dir": str(stopped)}, smoke=True)
    assert "step 6 of 6" in capsys.readouterr().err
    assert helpers.snapshot(stopped.parent) == before


@pytest.mark.slow
def test_a_resume_within_the_second_warm_up_keeps_to_it(trained_run, tmp_path):
    unbroken, run = (shutil.copytree(trained_run, tmp_path / name) for name in ("unbroken", "run"))
    jaxlm.train(None, {"run_dir": unbroken, "train.steps": 20})
    jaxlm.train(None, {"run_dir": run, "train.steps": 20, "train.stop_at": 14})
    helpers.assert_same_run(jaxlm.train(None, {"run_dir": run}), unbroken)


def test_a_finished_run_is_no_answer_to_other_data_another_start_or_fewer_steps(trained_run, hf_folder, tmp_path):
    other = helpers.write_jsonl(tmp_path / "other.jsonl", helpers.sentences(400, seed=1))
    before = helpers.snapshot(trained_run)
    for change, cause in [
        ({"data.train": [other]}, r"other\.jsonl"),
        ({"data.train": [tmp_path / "typo.jsonl"]}, r"typo\.jsonl"),
        ({"init_from": hf_folder}, hf_folder.name),
        ({"train.steps": 6}, r"step 12\D+6 "),
    ]:
        with pytest.raises(UserError, match=cause):
            jaxlm.train(None, change | {"run_dir": trained_run})
    assert helpers.snapshot(trained_run) == before


@pytest.mark.slow
def test_a_finished_run_notices_an_edit_of_its_data_and_does_without_deleted_data(config, tmp_path):
    file = helpers.write_jsonl(tmp_path / "own.jsonl", helpers.sentences(99))
    config = updated(config, {"data.train": [file], "train.steps": 1})
    jaxlm.train(config)
    helpers.write_jsonl(file, helpers.sentences(99, seed=1))
    with pytest.raises(UserError, match=r"own\.jsonl"):
        jaxlm.train(config)
    file.unlink()
    assert RunFolder(jaxlm.train(config)).steps() == [1]


@pytest.mark.slow
def test_a_smoke_run_refuses_other_data_for_a_finished_stage_as_a_resume_does(config, tmp_path):
    first, other = (helpers.write_jsonl(tmp_path / f"{seed}.jsonl", helpers.sentences(99, seed)) for seed in (1, 2))

    def stages(file):
        return [{"steps": 1, "settings": {"data.train": [str(file)]}}, {"steps": 2}]

    jaxlm.train(config, {"stages": stages(first), "train.stop_at": 2})
    for smoke in (False, True):
        with pytest.raises(UserError, match=r"2\.jsonl"):
            jaxlm.train(config, {"stages": stages(other)}, smoke=smoke)


def test_a_finished_run_says_so_and_changes_nothing(trained_run, capsys):
    before = helpers.snapshot(trained_run)
    assert main(["train", "--run-dir", str(trained_run)]) == 0
    assert "finished" in capsys.readouterr().err
    assert helpers.snapshot(trained_run) == before


def test_changes_are_printed_guarded_or_refused(config, stopped, hf_folder, tmp_path, capsys):
    before = helpers.snapshot(stopped)
    other = helpers.write_jsonl(tmp_path / "other.jsonl", helpers.sentences(400, seed=1))
    for changes, message in [
        ({"optimizer.lr": 0.5}, r"(?s)--optimizer\.lr: 0\.01 -> 0\.5.*--allow-changes"),
        ({"schedule.kind": "linear"}, "--allow-changes"),
        ({"train.batch_size": 4}, "--allow-changes"),
        ({"train.seed": 1}, "--allow-changes"),
        ({"model.num_hidden_layers": 3}, r"--model\.num-hidden-layers: 2 -> 3"),
        ({"data.seq_len": 16}, "(?s)seq-len.*--fresh"),
        ({"data.tokenizer": str(hf_folder)}, r"(?s)data\.tokenizer.*--fresh"),
        ({"data.validation": [str(other)]}, r"(?s)data\.validation.*--fresh"),
        ({"data.train": [str(other)]}, r"other\.jsonl"),
    ]:
        with pytest.raises(UserError, match=message):
            jaxlm.train(config, changes)
    assert helpers.snapshot(stopped) == before

    copy = shutil.copy(config.data.train[0], tmp_path / "copy.jsonl")
    jaxlm.train(config, {"optimizer.lr": 0.02, "log.every": 2, "data.train": [str(copy)]}, allow_changes=True)
    assert "--log.every: 1 -> 2" in capsys.readouterr().err
    assert RunFolder(stopped).config().optimizer.lr == 0.02


def test_fresh_sets_the_old_run_aside_but_not_for_a_bad_command(config, stopped):
    weights = stored_weights(stopped)
    with pytest.raises(UserError, match=r"missing\.txt"):
        jaxlm.train(config, {"data.train": ["missing.txt"]}, fresh=True)
    assert RunFolder(stopped).steps() == [5]
    jaxlm.train(config, {"train.stop_at": 1}, fresh=True)
    assert RunFolder(stopped).steps() == [1]
    assert_same_bits(stored_weights(stopped.with_name("run.old-1")), weights)


@pytest.mark.slow
def test_a_resume_does_not_need_the_model_of_init_from(config, hf_folder, tmp_path):
    source = shutil.copytree(hf_folder, tmp_path / "source")
    straight = jaxlm.train(config, {"init_from": str(source), "run_dir": str(tmp_path / "straight")})
    jaxlm.train(config, {"init_from": str(source), "train.stop_at": 3})
    assert main(["import", str(source), str(tmp_path / "imported")]) == 0
    shutil.rmtree(source)
    assert_same_bits(stored_weights(jaxlm.train(config, {"init_from": str(source)})), stored_weights(straight))
    imported = jaxlm.train(config, {"run_dir": str(tmp_path / "imported")})
    assert_same_bits(stored_weights(imported), stored_weights(straight))


def test_two_trainers_cannot_share_a_folder(config, stopped):
    with RunFolder(stopped).locked(), pytest.raises(UserError, match="process"):
        jaxlm.train(config)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"model.rope_theta": 50},
        {"model.rope_theta": 50, "adapter.kind": "lora"},
        {"from_scratch": True, "data.tokenizer": "bpe", "model": {"num_hidden_layers": 1, "vocab_size": 300}},
    ],
)
def test_a_run_killed_before_its_first_checkpoint_starts_again_as_it_was(config, hf_folder, settings, capsys):
    run = jaxlm.train(config, settings | {"init_from": hf_folder, "train.steps": 1})
    before, weights = RunFolder(run).config(), helpers.stored_weights(run)
    shutil.rmtree(run / "checkpoints")
    assert RunFolder(jaxlm.train(None, {"run_dir": run})).config() == before
    helpers.assert_same_bits(helpers.stored_weights(run, "1"), weights)
    assert "Warning" not in capsys.readouterr().err


def test_settings_that_give_way_are_pointed_out(config, hf_folder, said):
    stages = [{"steps": 1, "settings": {"optimizer.lr": 0.1}}, {"steps": 1}]
    file = updated(config, {"init_from": hf_folder, "stages": stages})
    with pytest.raises(UserError, match=r"--optimizer\.lr"):
        resolve(make_request(updated(config, {"stages": stages[:1]}), {"optimizer.lr": 0.5}))
    resolve(make_request(file, {"optimizer.lr": 0.5, "model.max_position_embeddings": 32}))
    assert re.search(r"WARNING: .*model\.hidden_size 48\D+32", said())
    assert re.search(r"WARNING: Stage 1 .*optimizer\.lr", said())
    assert "max_position_embeddings" not in said()


@pytest.mark.slow
@pytest.mark.parametrize("how", ["branch_from", "init_from"])
def test_a_fresh_start_begins_at_the_same_step_of_its_origin(config, stopped, tmp_path, how):
    run = jaxlm.train(config, {how: stopped, "run_dir": tmp_path / "second", "train.steps": 6})
    weights = stored_weights(run)
    jaxlm.train(config, {"train.stop_at": 6})
    assert_same_bits(stored_weights(jaxlm.train(None, {"run_dir": run}, fresh=True)), weights)


def test_a_fresh_start_is_refused_where_it_would_not_be_the_same_one(stopped, tmp_path, monkeypatch):
    assert main(["import", str(stopped), str(tmp_path / "imported")]) == 0
    with pytest.raises(UserError, match="imported"):
        jaxlm.train(None, {"run_dir": tmp_path / "imported", "data.train": "builtin"}, fresh=True)
    with pytest.raises(UserError, match="--run-dir"):
        jaxlm.train(None, {"run_dir": stopped, "init_from": stopped}, fresh=True)
    monkeypatch.chdir(stopped)
    with pytest.raises(UserError, match="--fresh"):
        jaxlm.train(None, {"run_dir": "."}, fresh=True)


@pytest.mark.slow
def test_a_run_resumes_inside_the_folder_that_it_trains_on(
    base_config, corpus_file, trained_run, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    shutil.copy(corpus_file, tmp_path)
    settings = {"data.train": ".", "data.cache_dir": "cache"}
    jaxlm.export(jaxlm.train(base_config, settings | {"train.stop_at": 2}), "exports/early")
    helpers.assert_same_run(jaxlm.train(base_config, settings), trained_run)


@pytest.mark.slow
def test_step_best_may_be_repeated_on_a_resumed_branch_and_is_refused_on_a_plain_resume(config, stopped, tmp_path):
    with pytest.raises(UserError, match="--branch-from"):
        jaxlm.train(config, {"from_step": "best"})
    branch = {"branch_from": stopped, "from_step": "best", "run_dir": tmp_path / "branch"}
    jaxlm.train(config, {"train.stop_at": 6})
    jaxlm.train(config, branch | {"train.stop_at": 7})
    assert RunFolder(jaxlm.train(config, branch | {"train.stop_at": 8})).steps()[-1] == 8
