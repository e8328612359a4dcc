"""A checkpoint knows the settings, the data and the metric under which it was made."""

import json
import re
import shutil
from pathlib import Path

import pytest

import jaxlm
from jaxlm import UserError
from jaxlm.config import CheckpointConfig, updated
from jaxlm.launch.request import make_request
from jaxlm.launch.resolve import resolve
from jaxlm.runs.folder import RunFolder
from jaxlm.runs.progress import Progress
from jaxlm.runs.retention import find_expired, rank
from jaxlm.training.stage import ActiveStage
from tests import helpers
from tests.helpers import assert_same_bits, logged, stored_weights


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def scored(loss, rows="easy", name="dev", **fields):
    return Progress(metrics={f"val/{name}/loss": loss}, measured_on={f"val/{name}": rows}, **fields)


@pytest.mark.parametrize(
    ("saved", "settings", "expired", "ranked"),
    [
        ([scored(1), scored(2), scored(9, "hard"), scored(8, "hard"), Progress()], {}, [1, 2], [3, 2]),
        ([scored(2), scored(1, name="renamed"), Progress()], {}, [0], [1, 0]),
        ([scored(2), scored(1), scored(3)], {"best_metric": "val/dev/los"}, [0], []),
        (
            [scored(1), Progress(metrics={"mine": 1}), Progress(metrics={"mine": 0})],
            {"best_metric": "mine"},
            [1],
            [2, 1],
        ),
        ([None, scored(2), scored(1)], {}, [1], [2, 1]),
        ([scored(2), scored(1), Progress(skipped_in_a_row=1)], {}, [], [1, 0]),
    ],
    ids=["other rows", "the same rows", "never logged", "a new metric", "unreadable", "diverging"],
)
def test_a_checkpoint_is_deleted_only_for_one_that_it_can_be_compared_with(saved, settings, expired, ranked):
    arguments = (RunFolder(Path()), CheckpointConfig(keep=1, **settings), dict(enumerate(saved)))
    assert find_expired(*arguments) == expired
    assert list(rank(*arguments).values) == ranked


@pytest.mark.slow
def test_best_is_of_the_present_validation_text_and_outlasts_the_log(config):
    for folder, texts in {"easy": ["the " * 99], "hard": ["QWXZ KJHG 7788 " * 30]}.items():
        Path(folder).mkdir()
        helpers.write_jsonl(Path(folder, "dev.jsonl"), texts)
    config = updated(config, {"validation.every": 2, "checkpoint.keep": 1})
    jaxlm.train(config, {"data.validation": "easy", "train.stop_at": 6})
    run = jaxlm.train(config, {"data.validation": "hard"})
    losses = logged(run, "val/dev/loss")
    easy, hard = (min(steps, key=losses.get) for steps in ((2, 4, 6), (8, 10, 12)))
    assert losses[easy] < losses[hard]
    assert RunFolder(run).steps() == sorted({easy, hard, 12})
    (run / "metrics.jsonl").unlink()
    assert_same_bits(stored_weights(run, "best"), stored_weights(run, hard))


def test_a_misspelt_metric_is_refused_in_a_later_stage_too(config):
    run = jaxlm.train(config, {"stages": [{"steps": 1}, {"steps": 3}], "train.stop_at": 2})
    with pytest.raises(UserError, match=r"val/holdout/los\b.*val/holdout/loss"):
        jaxlm.train(None, {"run_dir": run, "checkpoint.best_metric": "val/holdout/los"})


@pytest.mark.slow
def test_a_branch_and_a_fall_back_know_the_settings_of_their_step(config, trained_run):
    config = updated(config, {"checkpoint": {"every": 3, "keep": 9}})
    jaxlm.train(config, {"train.stop_at": 6})
    run = jaxlm.train(config, {"optimizer.lr": 1e-4, "train.steps": 8}, allow_changes=True)
    helpers.assert_same_run(jaxlm.train(None, {"branch_from": run, "from_step": 6, "run_dir": "branch"}), trained_run)

    changed = stored_weights(run)
    helpers.flip_a_bit(run / "checkpoints/8")  # the change was made at step 6, so from there it stands
    assert_same_bits(stored_weights(jaxlm.train(None, {"run_dir": run})), changed)

    for step in (6, 8):
        helpers.flip_a_bit(run / f"checkpoints/{step}")
    with pytest.raises(UserError, match=r"--optimizer\.lr\D+0\.01\D+0\.0001"):
        jaxlm.train(None, {"run_dir": run})
    helpers.assert_same_run(jaxlm.train(config), trained_run)


@pytest.mark.slow
def test_a_checkpoint_of_format_version_1_keeps_its_settings_through_an_upgrade():
    old = shutil.copytree(Path(__file__).parents[1] / "promises/v1", Path("old"))
    settings = {"data.train": old / "text.txt"}
    changes = {"run_dir": old / "llama", "optimizer.lr": 0.5, "checkpoint.keep": 9}
    run = jaxlm.train(None, settings | changes, allow_changes=True)
    branch = jaxlm.train(
        None, settings | {"branch_from": run, "from_step": 3, "run_dir": "branch", "checkpoint.keep": 9}
    )
    expected = json.loads((old / "expected.json").read_text())["llama"]["losses"]
    assert list(logged(branch, "train/loss").values()) == pytest.approx(expected, rel=1e-5)
    assert RunFolder(branch).config().validation.tokens is None
    assert RunFolder(branch).config(3) == RunFolder(run).config(3) != RunFolder(run).config()


@pytest.mark.slow
def test_stages_that_were_cut_off_come_back_with_a_longer_run(config):
    stages = [{"steps": 3}, {"steps": 3, "settings": {"optimizer.lr": 1e-4}}]
    settings = {"stages": stages, "schedule": {"kind": "constant", "warmup": 0}}
    run = jaxlm.train(config, settings | {"train.steps": 2, "train.stop_at": 1})
    jaxlm.train(None, {"run_dir": run})
    jaxlm.train(None, {"run_dir": run, "train.steps": 6})
    assert list(logged(run, "train/lr").values()) == [0.01] * 3 + [1e-4] * 3


@pytest.mark.slow
def test_an_optimizer_that_applies_to_no_step_changes_nothing(config, trained_run):
    config = updated(config, {"stages": [{"steps": 4}, {"steps": 8, "settings": {"optimizer.kind": "adamw"}}]})
    jaxlm.train(config, {"train.stop_at": 4})
    helpers.assert_same_run(jaxlm.train(config, {"optimizer.kind": "muon"}, allow_changes=True), trained_run)


def test_a_stages_micro_batch_shrinks_on_more_devices(config, said):
    stages = [{"steps": 1}, {"steps": 2, "settings": {"train.micro_batch_size": 8}}]
    run = jaxlm.train(config, {"stages": stages, "train.stop_at": 2})
    resolved = resolve(make_request(None, {"run_dir": run, "parallel.device_count": 2}))
    assert resolved.config.in_stage(1).train.micro_batch_size == 4
    assert re.search(r"train\.micro_batch_size\D+4\D+stage 2", said())


@pytest.mark.slow
@pytest.mark.parametrize("task", ["text", "chat"])
def test_no_row_is_repeated_when_a_stage_changes_the_mixture(config, task, monkeypatch):
    for seed, name in enumerate("ab"):
        texts = helpers.sentences(300, seed)
        records = [{"text": text, "prompt": f"{name}{number}", "completion": text} for number, text in enumerate(texts)]
        helpers.write_records(Path(f"{name}.jsonl"), records)
    Path("chat.jinja").write_text(helpers.PLAIN_TEMPLATE)
    rows = []

    def place(self, batch, step, real=ActiveStage.place):
        rows.extend(row.tobytes() for row in batch.targets)
        return real(self, batch, step)

    monkeypatch.setattr(ActiveStage, "place", place)
    mixtures = [["a.jsonl@1", "b.jsonl@1"], ["b.jsonl@1", "a.jsonl@3"], ["b.jsonl"], ["a.jsonl@1", "b.jsonl@1"]]
    stages = [{"steps": 5, "settings": {"data.train": mixture}} for mixture in mixtures]
    run = jaxlm.train(
        config, {"stages": stages, "data": {"task": task, "chat_template": "chat.jinja"}, "train.stop_at": 7}
    )
    jaxlm.train(None, {"run_dir": run})
    assert len(set(rows)) == len(rows) == 20 * 8


@pytest.mark.slow
def test_the_rows_that_are_scored_do_not_depend_on_the_batch_size(config, trained_run):
    def first_loss(name, settings):
        start = {"init_from": trained_run, "run_dir": name, "train.steps": 1, "validation.at_start": True}
        return logged(jaxlm.train(config, start | settings), "val/holdout/loss")[0]

    by_tokens = [first_loss(f"run-{size}", {"train.batch_size": size, "validation.tokens": 128}) for size in (2, 8)]
    by_batches = first_loss("batches", {"train.batch_size": 2, "validation.batches": 2})
    assert by_tokens == pytest.approx([by_batches] * 2, rel=1e-5)
    assert by_batches != pytest.approx(logged(trained_run, "val/holdout/loss")[12], rel=1e-4)


@pytest.mark.slow
def test_a_branch_with_another_optimizer_resumes_before_its_first_checkpoint(trained_run, tmp_path):
    branch = {"branch_from": trained_run, "optimizer.kind": "muon", "train.steps": 14}
    unbroken = jaxlm.train(None, branch | {"run_dir": tmp_path / "unbroken"})
    helpers.train_and_die(None, branch | {"run_dir": tmp_path / "killed"}, step=13)
    helpers.assert_same_run(jaxlm.train(None, {"run_dir": tmp_path / "killed"}), unbroken)
