import json
import os
import shutil
import signal

import pytest

import jaxlm
from jaxlm import UserError
from jaxlm.checkpoints.run_folder import RunFolder
from jaxlm.cli import main
from jaxlm.training.monitor import Monitor
from tests import helpers
from tests.helpers import assert_same_bits, logged, stored_weights


@pytest.fixture
def stopped(config):
    return jaxlm.train(config, {"train.stop_at": 5})


def test_resuming_in_warm_up_and_decay_gives_the_bits_of_an_unbroken_run(config, trained_run, tmp_path):
    jaxlm.train(config, {"train.stop_at": 2})
    run = jaxlm.train(config, {"train.stop_at": 7}).rename(tmp_path / "moved")
    jaxlm.train(None, {"run_dir": str(run)})
    assert_same_bits(stored_weights(run), stored_weights(trained_run))
    for key in ("train/loss", "train/lr", "train/grad_norm", "train/tokens"):
        assert logged(run, key) == logged(trained_run, key)


def test_steps_after_the_last_whole_checkpoint_are_taken_again_and_logged_once(config, trained_run):
    run = jaxlm.train(config, {"checkpoint.every": 4, "train.stop_at": 8})
    (run / "checkpoints" / "8").rename(run / "checkpoints" / "8.orbax-checkpoint-tmp")
    with (run / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 9, "train/lo')
    jaxlm.train(config)
    assert_same_bits(stored_weights(run), stored_weights(trained_run))
    steps = [record["step"] for record in helpers.read_jsonl(run / "metrics.jsonl") if "train/loss" in record]
    assert steps == list(range(1, 13))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_stops(config, trained_run, monkeypatch, number):
    def finished(self, progress, *rest, real=Monitor.finished):
        if progress.step == 3:
            os.kill(os.getpid(), number)
        real(self, progress, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(Monitor, "finished", finished)
        with pytest.raises(KeyboardInterrupt, match=number.name):
            jaxlm.train(config)
    assert sorted(os.listdir(f"{config.run_dir}/checkpoints")) == ["4"]  # noqa: PTH208
    assert_same_bits(stored_weights(jaxlm.train(config)), stored_weights(trained_run))


def test_a_run_moves_between_meshes_and_speed_settings(config, trained_run):
    jaxlm.train(config, {"train.stop_at": 5, "parallel.device_count": 4, "parallel.fsdp": 2, "sample.every": 5})
    run = jaxlm.train(config, {"train.remat": "full", "kernels.attention": "reference"})
    for key in ("train/loss", "val/holdout/loss"):
        assert {step: logged(run, key)[step] for step in (6, 12)} == pytest.approx(
            {step: logged(trained_run, key)[step] for step in (6, 12)}, rel=1e-4
        )


@pytest.mark.parametrize("free_bytes", [1, 10**12])
def test_a_resume_reuses_the_recorded_micro_batch(config, monkeypatch, free_bytes):
    jaxlm.train(config, {"train.stop_at": 2, "train.micro_batch_size": 2})
    monkeypatch.setattr("jaxlm.training.plan.free_memory", lambda devices: free_bytes)
    run = jaxlm.train(config, {"train.stop_at": 3})
    assert json.loads((run / "checkpoints/3/progress/progress.json").read_text())["micro_batch_size"] == 2


def test_a_finished_run_says_so_and_changes_nothing(trained_run, capsys):
    before = helpers.snapshot(trained_run)
    assert main(["train", "--run-dir", str(trained_run)]) == 0
    assert "is finished, at step 12" in capsys.readouterr().err
    assert helpers.snapshot(trained_run) == before


def test_changes_are_printed_guarded_or_refused(config, stopped, hf_folder, tmp_path, capsys):
    before = helpers.snapshot(stopped)
    other = helpers.write_jsonl(tmp_path / "other.jsonl", helpers.sentences(400, seed=1))
    for changes, message in [
        ({"optimizer.lr": 0.5}, r"(?s)--optimizer\.lr: 0\.01 -> 0\.5.*--allow-changes"),
        ({"train.batch_size": 4}, "--allow-changes"),
        ({"train.seed": 1}, "--allow-changes"),
        ({"model.num_hidden_layers": 3}, r"--model\.num-hidden-layers: 2 -> 3"),
        ({"data.seq_len": 16}, "another model, tokenizer or data"),
        ({"data.tokenizer": str(hf_folder)}, "another model, tokenizer or data"),
        ({"data.validation": [str(other)]}, "another model, tokenizer or data"),
        ({"data.train": [str(other)]}, r"(?s)not what this run began with.*other\.jsonl"),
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
    with pytest.raises(UserError, match="does not exist"):
        jaxlm.train(config, {"data.train": ["missing.txt"]}, fresh=True)
    assert RunFolder(stopped).steps() == [5]
    jaxlm.train(config, {"train.stop_at": 1}, fresh=True)
    assert RunFolder(stopped).steps() == [1]
    assert_same_bits(stored_weights(stopped.with_name("run.old-1")), weights)


def test_init_from_is_spent_on_a_resume(config, hf_folder, tmp_path):
    source = shutil.copytree(hf_folder, tmp_path / "source")
    straight = jaxlm.train(config, {"init_from": str(source), "run_dir": str(tmp_path / "straight")})
    jaxlm.train(config, {"init_from": str(source), "train.stop_at": 3})
    assert main(["import", str(source), str(tmp_path / "imported")]) == 0
    shutil.rmtree(source)
    assert_same_bits(stored_weights(jaxlm.train(config, {"init_from": str(source)})), stored_weights(straight))
    imported = jaxlm.train(config, {"run_dir": str(tmp_path / "imported")})
    assert_same_bits(stored_weights(imported), stored_weights(straight))


def test_two_trainers_cannot_share_a_folder(config, stopped):
    with RunFolder(stopped).locked(), pytest.raises(UserError, match="Another process is training"):
        jaxlm.train(config)


def test_a_folder_from_a_newer_version_is_refused(stopped):
    values = json.loads((stopped / "config.json").read_text())
    (stopped / "config.json").write_text(json.dumps(values | {"format_version": 99}))
    with pytest.raises(UserError, match="format version 99"):
        jaxlm.load(stopped)
