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

import pytest
import wandb
from wandb.proto.wandb_internal_pb2 import Record

import jaxlm
from jaxlm import UserError
from jaxlm.cli import main
from jaxlm.runs.folder import RunFolder
from tests import helpers
from tests.helpers import assert_same_bits, logged, stored_weights


@pytest.fixture(autouse=True)
def own_session():
    yield
    wandb.teardown()


def records(run, kind):
    """The format is LevelDB's: blocks of 32 KB, and in them fragments with a header of 7 bytes."""
    for file in sorted(run.glob("wandb/offline-run-*/*.wandb")):
        data, at, pending = file.read_bytes(), 7, b""
        while at + 7 <= len(data):
            length, part = struct.unpack("<HB", data[at + 4 : at + 7])
            pending, at = pending + data[at + 7 : at + 7 + length], at + 7 + length
            at += -at % 2**15 if -at % 2**15 < 7 else 0
            if part in (1, 4):
                record, pending = Record.FromString(pending), b""
                if record.WhichOneof("record_type") == kind:
                    yield getattr(record, kind)


def values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


@pytest.mark.slow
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
    with pytest.raises(UserError, match="Cannot download"):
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


@pytest.mark.parametrize(
    ("settings", "cause"), [({"project": "team/lm"}, "found '/'"), ({"tags": ["x" * 65]}, "is 65")]
)
def test_what_the_client_would_refuse_is_refused_before_the_run(config, settings, cause):
    with pytest.raises(UserError, match=cause):
        jaxlm.train(config, {"wandb": {"project": "p"} | settings})
    assert not Path(config.run_dir).exists()


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["start", "log", "hang"])
def test_no_failure_of_the_client_stops_training(config, trained_run, monkeypatch, capsys, fault):
    released = threading.Event()

    def broken(*arguments, **options):
        released.wait(60 * (fault == "hang"))
        raise RuntimeError("it broke")

    monkeypatch.setattr(*((wandb.Run, "log") if fault == "log" else (wandb, "init")), broken)
    monkeypatch.setattr("jaxlm.reporting.wandb.CLOSING_PATIENCE_SECONDS", 0.1 if fault == "hang" else 60)
    helpers.assert_same_run(jaxlm.train(config, {"wandb.project": "p"}), trained_run)
    assert capsys.readouterr().err.count("W&B has not finished" if fault == "hang" else "it broke. Training goes") == 1
    released.set()
    for thread in threading.enumerate():
        if thread.name == "jaxlm-background":
            thread.join(10)  # or its warning would appear in a later test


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
