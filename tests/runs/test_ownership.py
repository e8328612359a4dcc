"""A mirror and a folder belong to one run."""

import shutil
from pathlib import Path

import pytest

import jaxlm
from jaxlm import UserError
from jaxlm.config import updated
from jaxlm.runs.folder import RunFolder
from jaxlm.runs.remote import RemoteRun
from jaxlm.runs.uploader import Uploader
from tests import helpers
from tests.helpers import snapshot, train_and_die

MIRROR = Path("mirror")


@pytest.fixture
def config(config, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return updated(config, {"checkpoint.mirror": f"file://{tmp_path}/mirror"})


def upload(run, config):
    with Uploader(RunFolder(run), config.checkpoint.mirror):
        pass


@pytest.mark.slow
def test_a_mirror_is_taken_from_the_first_moment_and_only_the_same_command_goes_on_in_it(config, trained_run):
    train_and_die(config, {}, step=1)
    before = snapshot(MIRROR)
    with pytest.raises(UserError, match="holds another run, which has no checkpoint yet"):
        jaxlm.train(config, {"run_dir": "second", "train.seed": 1})
    assert snapshot(MIRROR) == before
    assert not Path("second").exists()

    requeued = jaxlm.train(config, {"run_dir": "new_machine"})
    assert RunFolder(requeued).id() == RunFolder(Path(config.run_dir)).id()
    helpers.assert_same_run(MIRROR, trained_run)


def test_of_two_runs_that_find_a_mirror_vacant_only_one_gets_it(config, trained_run, monkeypatch):
    def claim(self, description, real=RemoteRun.claim):
        real(self, RunFolder(trained_run).description())
        return real(self, description)

    monkeypatch.setattr(RemoteRun, "claim", claim)
    with pytest.raises(UserError, match="Another run has taken"):
        jaxlm.train(config)
    assert [Path(name).name for name in snapshot(MIRROR)] == ["config.json"]
    assert RunFolder(MIRROR).id() == RunFolder(trained_run).id()


@pytest.mark.slow
def test_a_corrected_command_takes_over_the_mirror_of_its_failed_start(config, hf_folder, trained_run):
    train_and_die(config, {"init_from": hf_folder, "adapter.kind": "lora"}, step=1)
    assert (MIRROR / "base").exists()
    run = jaxlm.train(config)
    assert RunFolder(MIRROR).files().keys() == RunFolder(run).files().keys() >= {"config.json"}
    assert not (run / "base").exists()
    helpers.assert_same_run(MIRROR, trained_run)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"train.seed": 1}, r"--train\.seed: 0 -> 1"),
        ({"data.mask_documents": True}, "mask-documents"),
        ({"data.train": "other.jsonl"}, "not what this run began with"),
        ({"init_from": "model"}, "began from fresh weights"),
    ],
)
def test_another_command_never_takes_the_weights_in_a_mirror(config, trained_run, settings, cause):
    upload(trained_run, config)
    helpers.write_jsonl(Path("other.jsonl"), helpers.sentences(400, seed=1))
    before = snapshot(Path())
    with pytest.raises(UserError, match=cause):
        jaxlm.train(config, settings)
    assert snapshot(Path()) == before


@pytest.mark.slow
def test_a_mirror_keeps_the_steps_that_a_copy_of_the_folder_lacks(config):
    unlike = helpers.write_jsonl(Path("unlike.jsonl"), ["QWXZ KJHG 7788 " * 30])
    settings = {"data.validation": unlike, "validation.every": 2, "checkpoint.keep": 1}
    config = updated(config, settings | {"stages": [{"steps": 5}, {"steps": 7}]})
    run = RunFolder(jaxlm.train(config, {"train.stop_at": 7}))
    best, *_ = kept = run.steps()
    assert kept == [best, 5, 7]
    for step in (best, 5):
        shutil.rmtree(run.checkpoint(step))
    jaxlm.train(config)
    assert RunFolder(MIRROR).steps() == sorted({best, 5, *run.steps()})


@pytest.mark.slow
def test_copies_that_were_trained_in_different_ways_never_replace_each_other(config):
    run = jaxlm.train(config, {"train.stop_at": 2})
    fork = shutil.copytree(run, Path("fork"))
    jaxlm.train(config, {"train.stop_at": 4})
    for stop in (3, 5):  # behind the mirror, and ahead of it
        settings = {"run_dir": fork, "optimizer.lr": 0.1, "train.stop_at": stop, "checkpoint.mirror": None}
        jaxlm.train(None, settings, allow_changes=True)
        before = snapshot(Path())
        with pytest.raises(UserError, match="trained in different ways"):
            jaxlm.train(None, {"run_dir": fork, "checkpoint.mirror": config.checkpoint.mirror})
        with pytest.raises(UserError, match="is behind"):
            upload(fork, config)
        assert snapshot(Path()) == before


def test_urls_that_end_alike_do_not_share_a_run(base_config, config, tmp_path):
    jaxlm.train(base_config, {"run_dir": f"file://{tmp_path}/one/run", "train.stop_at": 1})
    with pytest.raises(UserError, match=r"holds the run at file://.*/one/run"):
        jaxlm.train(base_config, {"run_dir": f"file://{tmp_path}/two/run"})
    assert not Path("two").exists()


@pytest.mark.parametrize("place", ["run", "run/copy", ""])
def test_a_mirror_lies_apart_from_its_folder(config, tmp_path, place):
    with pytest.raises(UserError, match="one in the other"):
        jaxlm.train(config, {"checkpoint.mirror": f"file://{tmp_path}/{place}"})


def test_a_checkpoint_of_another_run_is_neither_resumed_nor_exported(config, trained_run):
    run = jaxlm.train(config, {"train.stop_at": 1, "checkpoint.mirror": None})
    shutil.copytree(trained_run / "checkpoints/6", run / "checkpoints/6")
    for use in (lambda: jaxlm.train(None, {"run_dir": run}), lambda: jaxlm.export(run, "out")):
        with pytest.raises(UserError, match=r"Step 6 in .* was made by another run"):
            use()


def test_a_run_whose_folder_is_replaced_writes_nothing_into_the_new_one(config, trained_run, monkeypatch):
    run = Path(config.run_dir)
    helpers.after_step(monkeypatch, 2, lambda: (run.rename("moved"), shutil.copytree(trained_run, run)))
    with pytest.raises(UserError, match="no longer holds this run"):
        jaxlm.train(config)
    found, expected = (
        {name: x.read_bytes() for name, x in RunFolder(one).files().items()} for one in (run, trained_run)
    )
    assert found == expected
    assert RunFolder(run).steps() == RunFolder(trained_run).steps()
    assert RunFolder(MIRROR).id() == RunFolder(Path("moved")).id()
