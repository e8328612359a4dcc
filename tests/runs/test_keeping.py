import math
import re
import shutil
import types

import pytest

import jaxlm
from jaxlm import UserError
from jaxlm.cli import main
from jaxlm.runs.folder import RunFolder
from tests import helpers
from tests.helpers import assert_same_bits, logged, stored_weights


def test_the_best_validation_is_kept_named_and_exported(config, tmp_path):
    unlike = helpers.write_jsonl(tmp_path / "unlike.jsonl", ["QWXZ KJHG 7788 " * 30])  # training makes this less likely
    settings = {"data.validation": [str(unlike)], "validation.every": 2, "checkpoint.every": 5}
    jaxlm.train(config, settings | {"train.stop_at": 6})
    run = jaxlm.train(config, settings)
    losses = logged(run, "val/unlike/loss")
    best = min(losses, key=losses.get)
    assert best < 6
    assert RunFolder(run).steps() == [best, 10, 12]
    assert re.search(f"step {best}.*val/unlike/loss {losses[best]:.5g}", (run / "summary.txt").read_text())
    assert main(["export", str(run), str(tmp_path / "out"), "--step", "best"]) == 0
    assert_same_bits(stored_weights(tmp_path / "out"), stored_weights(run, best))


@pytest.mark.slow
def test_any_logged_metric_ranks_the_checkpoints(config, trained_run):
    keeping = {"every": 1, "keep": 1, "keep_best": 3, "best_metric": "train/grad_norm", "best_mode": "max"}
    run = jaxlm.train(config, {"checkpoint": keeping, "log.every": 5})
    norms = logged(trained_run, "train/grad_norm")
    assert RunFolder(run).steps() == sorted({*sorted(norms, key=norms.get)[-3:], 12})


@pytest.mark.slow
def test_saves_come_by_epochs_and_by_minutes(config, tmp_path, monkeypatch):
    keeping = {"checkpoint.keep": 99, "checkpoint.keep_best": 0}
    run = RunFolder(jaxlm.train(config, keeping | {"checkpoint.every_epochs": 0.0625}))
    total = len(helpers.expected_tokens(helpers.sentences(400), run.tokenizer()))
    steps_apart = math.ceil((total - helpers.count_held_out(run.path)) / 32) / 8 * 0.0625
    due = [math.ceil(n * steps_apart) for n in range(1, 12)]
    assert run.steps() == sorted({min(step, 12) for step in due} | {12})
    assert len(run.steps()) > 2

    now = [0]
    for step in range(1, 13):  # each takes four minutes
        helpers.after_step(monkeypatch, step, lambda: now.append(now[-1] + 4 * 60))
    monkeypatch.setattr("jaxlm.callbacks.builtin.time", types.SimpleNamespace(monotonic=lambda: now[-1]))
    assert RunFolder(jaxlm.train(config, keeping, fresh=True)).steps() == [5, 10, 12]  # the step that is next is saved


DAMAGES = {
    "a flipped bit": helpers.flip_a_bit,
    "a lost item": lambda checkpoint: shutil.rmtree(checkpoint / "params"),
    "an emptied file": lambda checkpoint: (checkpoint / "progress" / "progress.json").write_bytes(b""),
    "an emptied list": lambda checkpoint: (checkpoint / "checksums.json").write_bytes(b"\0" * 99),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_model_comes_from_the_newest_checkpoint_that_is_whole(trained_run, tmp_path, damage, said):
    run = shutil.copytree(trained_run, tmp_path / "run")
    DAMAGES[damage](run / "checkpoints" / "12")
    assert_same_bits(stored_weights(run), stored_weights(trained_run, 6))
    assert re.search("WARNING: .*step 12.*damaged", said())
    with pytest.raises(UserError, match=r"12.*damaged"):
        jaxlm.load(run, step=12)


def test_a_resume_falls_back_and_keeps_the_damaged_checkpoint(trained_run, tmp_path, capsys):
    run = shutil.copytree(trained_run, tmp_path / "run")
    helpers.flip_a_bit(run / "checkpoints" / "12")
    damaged = sorted(helpers.snapshot(run / "checkpoints" / "12").values())
    jaxlm.train(None, {"run_dir": str(run)})
    assert re.search("Warning: .*step 12.*damaged", capsys.readouterr().err)
    assert helpers.assert_same_run(run, trained_run) == list(range(1, 13))
    assert sorted(helpers.snapshot(run / "checkpoints" / "12.damaged-1").values()) == damaged

    for step in RunFolder(run).steps():
        helpers.flip_a_bit(run / "checkpoints" / str(step))
    before = helpers.snapshot(run)
    with pytest.raises(UserError, match=r"damaged.*--fresh"):
        jaxlm.train(None, {"run_dir": str(run)})
    assert helpers.snapshot(run) == before
