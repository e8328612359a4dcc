"""The real client, offline. The tests read the transaction logs that `wandb sync` would upload."""

import base64
import hashlib
import html
import json
import shutil
import struct
import sys
import threading
import types
from pathlib import Path
from unittest import mock

import pytest
import wandb
from wandb.proto.wandb_internal_pb2 import Record

import jaxlm
from jaxlm import UserError
from jaxlm.cli import main
from jaxlm.config import updated
from jaxlm.reporting.wandb import WeightsAndBiases
from jaxlm.runs.folder import RunFolder
from tests import helpers
from tests.helpers import assert_same_bits, logged, stored_weights


@pytest.fixture(autouse=True)
def own_session():
    yield
    wandb.teardown()


def read_log(file):
    """Yields the records of a log in LevelDB's format: blocks of 32 KB, holding fragments with a header of 7 bytes."""
    data = file.read_bytes()
    position = 7
    fragments = b""
    while position + 7 <= len(data):
        length, kind = struct.unpack("<HB", data[position + 4 : position + 7])
        fragments += data[position + 7 : position + 7 + length]
        position += 7 + length
        left_in_block = -position % 2**15
        if left_in_block < 7:
            position += left_in_block
        if kind in (1, 4):  # a whole record, or the last fragment of one
            yield Record.FromString(fragments)
            fragments = b""


def records(run, kind):
    for file in sorted(run.glob("wandb/offline-run-*/*.wandb")):
        for record in read_log(file):
            if record.WhichOneof("record_type") == kind:
                yield getattr(record, kind)


def values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def test_a_resume_logs_to_the_same_run_and_no_step_twice(config, trained_run):
    shown = {"project": "p", "entity": "team", "name": "mine", "tags": ["a", "b"], "offline": True}
    settings = {"wandb": shown, "sample.every": 12, "sample.prompts": ["<b>the"], "checkpoint.every": 4}
    run = jaxlm.train(config, settings | {"train.stop_at": 5, "sample.every": 0})
    shutil.rmtree(run / "checkpoints" / "5")  # as if it had been killed there
    jaxlm.train(config, settings)

    starts = list(records(run, "run"))
    assert {(x.run_id, x.project, x.entity, x.display_name, *x.tags) for x in starts} == {
        (RunFolder(run).id(), "p", "team", "mine", "a", "b")
    }
    assert values(starts[0].config.update)["optimizer.lr"] == 0.01
    rows = [values(row.item) for row in records(run, "history")]
    assert [(row["_step"], row["train/loss"]) for row in rows] == list(logged(trained_run, "train/loss").items())
    assert rows[-1]["val/holdout/loss"] == logged(run, "val/holdout/loss")[12]
    (page,) = run.glob(f"wandb/offline-run-*/files/{rows[-1]['samples.path']}")
    assert f"&lt;b&gt;the</b>{html.escape(helpers.read_jsonl(run / 'samples.jsonl')[0]['text'])}" in page.read_text()


@pytest.mark.slow
def test_artifacts_hold_the_code_and_serve_as_a_model_and_to_resume(config_file, trained_run, monkeypatch):
    arguments = ["train", f"--config={config_file}", "--wandb.project=p", "--wandb.code", "--wandb.checkpoints=kept"]
    monkeypatch.setattr(sys, "argv", ["jaxlm", *arguments])
    assert main([*arguments, "--checkpoint.every", "2", "--train.stop-at", "6"]) == 0
    run = RunFolder(Path("runs/small"))
    code, *models = records(run.path, "artifact")
    assert {"jaxlm/training/trainer.py", config_file} <= {entry.path for entry in code.manifest.contents}
    assert [sorted(set(x.aliases) - {"latest"}) for x in models] == [["step-4"], ["best", "step-6"]]
    name = f"team/p/run-{run.id()}"

    def artifact(ref):
        """Downloading needs W&B's service, so this hands out the files that the client has staged for upload."""
        (found,) = (x for x in models for alias in x.aliases if ref == f"{name}:{alias}")

        def download(root, **options):
            for entry in found.manifest.contents:
                Path(root, entry.path).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(entry.local_path, Path(root, entry.path))

        return types.SimpleNamespace(digest=found.digest, download=download)

    monkeypatch.setattr(wandb, "Api", lambda: types.SimpleNamespace(artifact=artifact))
    shutil.rmtree("runs")
    assert_same_bits(stored_weights(f"wandb://{name}:best"), stored_weights(trained_run, 6))
    resumed = jaxlm.train(None, {"run_dir": f"wandb://{name}:step-4"})
    helpers.assert_same_run(resumed, trained_run)
    assert {start.run_id for start in records(resumed, "run")} == {name.rpartition("-")[2]}
    with pytest.raises(UserError, match=":absent"):
        jaxlm.load(f"wandb://{name}:absent")


@pytest.mark.slow
def test_the_latest_artifact_is_the_newest_step_and_matches_its_hashes(config, monkeypatch, capfd):
    settings = {"wandb.project": "p", "checkpoint.every": 2, "checkpoint.keep": 3}
    run = jaxlm.train(config, settings | {"train.stop_at": 2})

    def copy_as_training_goes_on(source, target, real=shutil.copyfile, **options):
        with (run / "train.log").open("a") as log:
            log.write("one more line\n")
        return real(source, target, **options)

    monkeypatch.setattr(shutil, "copyfile", copy_as_training_goes_on)
    jaxlm.train(config, settings | {"train.stop_at": 4, "wandb.checkpoints": "all"})
    (artifact,) = records(run, "artifact")
    assert {"step-4", "latest"} <= set(artifact.aliases)
    (entry,) = (entry for entry in artifact.manifest.contents if entry.path == "train.log")
    assert base64.b64decode(entry.digest) == hashlib.md5(Path(entry.local_path).read_bytes()).digest()
    assert "wandb: " not in capfd.readouterr().err


@pytest.mark.parametrize(("settings", "cause"), [({"project": "team/lm"}, "'/'"), ({"tags": ["x" * 65]}, "65")])
def test_what_the_client_would_refuse_is_refused_before_the_run(config, settings, cause):
    with pytest.raises(UserError, match=cause):
        jaxlm.train(config, {"wandb": {"project": "p"} | settings})
    assert not Path(config.run_dir).exists()


@pytest.mark.parametrize("failing_call", ["init", "log", "finish"])
def test_an_error_of_the_client_is_one_warning(config, trained_run, tmp_path, monkeypatch, said, failing_call):
    client = mock.Mock()
    client.init.return_value = client
    getattr(client, failing_call).side_effect = RuntimeError("it broke")
    monkeypatch.setattr(wandb, "init", client.init)
    run = RunFolder(shutil.copytree(trained_run, tmp_path / "run"))
    with WeightsAndBiases(run, updated(config, {"wandb.project": "p"}), last_logged_step=-1) as sink:
        for record in helpers.read_jsonl(run.metrics):
            sink.metrics(record)
    assert said().count("it broke") == 1


def test_an_upload_that_never_ends_does_not_hold_up_the_end_of_a_run(config, trained_run, monkeypatch, said):
    released = threading.Event()
    client = types.SimpleNamespace(finish=lambda exit_code: released.wait(60))
    monkeypatch.setattr(wandb, "init", lambda **options: client)
    monkeypatch.setattr("jaxlm.reporting.wandb.FINISH_TIMEOUT_SECONDS", 0.1)
    with WeightsAndBiases(RunFolder(trained_run), updated(config, {"wandb.project": "p"}), last_logged_step=-1):
        pass
    released.set()
    assert "wandb sync" in said()


@pytest.mark.slow
def test_each_trial_of_a_sweep_gets_its_own_folder(config_file, monkeypatch):
    for trial, rate in [("one", 0.001), ("two", 0.002)]:
        for name, value in {"SWEEP_ID": "sweep", "RUN_ID": trial, "PROJECT": "p"}.items():  # as the agent sets them
            monkeypatch.setenv(f"WANDB_{name}", value)
        swept = [f"--optimizer.lr={rate}", "--data.mask_documents=False", "--train.batch_size=8", "--schedule.warmup=0"]
        assert main(["train", "--config", config_file, "--train.steps=1", *swept]) == 0
        wandb.teardown()
        folder = Path("runs/small-sweep", trial)
        assert logged(folder, "train/lr") == {1: rate}
        assert {(start.run_id, start.sweep_id) for start in records(folder, "run")} == {(trial, "sweep")}
