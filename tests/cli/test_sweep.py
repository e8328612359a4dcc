import json
import shutil
import signal
from pathlib import Path

import jax
import pytest

import jaxlm
from jaxlm.cli import main
from jaxlm.cli.sweep import parse_grid
from jaxlm.config import updated
from jaxlm.launch import sweep
from jaxlm.runs.folder import RunFolder
from tests import helpers


@pytest.fixture(autouse=True)
def programs_stay_traced(monkeypatch):
    """A sweep clears JAX's caches between its runs, which would slow down the tests that come later."""
    monkeypatch.setattr(jax, "clear_caches", lambda: None)


def test_a_sweep_survives_a_divergence_and_a_signal_and_gives_the_runs_of_train(
    config_file, trained_run, tmp_path, monkeypatch, capsys
):
    command = f"sweep --config {config_file} --json --checkpoint.mirror file://{tmp_path}/mirror --run-dir grid"
    command += " --train.max-skipped-steps 1"
    diverged = Path("grid/optimizer.lr=1e30")
    run = Path("grid/optimizer.lr=0.01")
    with monkeypatch.context() as patch:
        helpers.after_step(patch, 7, lambda: signal.raise_signal(signal.SIGINT))
        assert main(f"{command} --vary lr=1e30,1e-2".split()) == 130
    assert capsys.readouterr().out == ""
    assert [row["status"] for row in jaxlm.compare(diverged, run)] == ["diverged", "unfinished"]
    diverged_files = helpers.snapshot(diverged)

    assert main(f"{command} --vary optimizer.lr=1e30,0.01".split()) == 0
    rows = json.loads(capsys.readouterr().out)
    assert [(row["optimizer.lr"], row["status"]) for row in rows] == [(1e30, "diverged"), (0.01, "finished")]
    assert helpers.snapshot(diverged) == diverged_files
    assert [launch["step"] for launch in helpers.read_jsonl(run / "launches.jsonl")] == [0, 7]
    helpers.assert_same_run(run, trained_run)
    for folder in (diverged, run):
        assert RunFolder(tmp_path / "mirror" / folder.name).id() == RunFolder(folder).id()

    assert main(f"{command} --vary lr=1e30".split()) == 2  # no run gave a model


def test_a_finished_run_is_left_alone_and_a_failed_one_does_not_stop_the_others(
    config_file, trained_run, monkeypatch, capsys
):
    finished = shutil.copytree(trained_run, "runs/small-sweep/train.seed=0")
    files = helpers.snapshot(Path(finished))
    seeds = []
    live_bytes = []

    def train(config, overrides, **options):
        seeds.append(overrides["train.seed"])
        live_bytes.append(sum(array.nbytes for array in jax.live_arrays()))
        if overrides["train.seed"] == 1:
            weights = [jax.numpy.zeros(10**6)]
            weights.append(weights)  # a reference cycle, which the error's traceback holds too
            raise jaxlm.UserError("Out of memory")
        return jaxlm.train(config, overrides, **options)

    monkeypatch.setattr(sweep, "train", train)
    assert main(["sweep", "--config", config_file, "--vary", "train.seed=1,0"]) == 2
    output = capsys.readouterr()
    assert seeds == [1, 0]
    assert live_bytes[1] < live_bytes[0] + 10**6
    assert "train.seed=0" in output.out
    assert "train.seed=1" in output.err.rpartition("Error: ")[2]
    assert helpers.snapshot(Path(finished)) == files


def list_trials(config, *axes, **overrides):
    return sweep.Sweep(config, overrides, parse_grid(axes)).trials


def test_the_grid_has_every_combination_in_folders_that_do_not_depend_on_the_spelling(base_config):
    trials = list_trials(base_config, "lr=1e-3,2e-3", "train.batch-size=4,8", "lora=true")
    found = [(trial.overrides["optimizer.lr"], trial.overrides["train.batch_size"]) for trial in trials]
    assert found == [(1e-3, 4), (1e-3, 8), (2e-3, 4), (2e-3, 8)]
    respelled = list_trials(base_config, "adapter.kind=lora", "train.batch_size=8,4", "optimizer.lr=0.001,.002")
    assert {trial.folder for trial in respelled} == {trial.folder for trial in trials}


def test_no_two_runs_share_a_folder_a_mirror_or_a_name(base_config):
    config = updated(base_config, {"wandb.name": "mine"})
    long = "x" * 300
    values = f"../a/b,../a_b,'../a b',../a b,1{long},2{long},https://me:secret@example.org/a"
    trials = list_trials(config, f"data.train={values}", run_dir="s3://bucket/grid/")
    assert [trial.overrides["data.train"] for trial in trials[2:4]] == [("../a b",), ("../a", "b")]
    for setting in ("run_dir", "checkpoint.mirror", "wandb.name"):
        assert len({trial.overrides[setting] for trial in trials}) == 7
    for trial in trials:
        assert trial.folder.parent == Path("runs/grid")
        assert trial.overrides["checkpoint.mirror"] == f"s3://bucket/grid/{trial.name}"
        assert len(trial.name) < 100
        assert "secret" not in trial.name


def test_a_sweep_refuses_to_lie_inside_a_run_or_a_trial_of_wandb(base_config, trained_run, monkeypatch):
    with pytest.raises(jaxlm.UserError, match="--run-dir"):
        list_trials(base_config, "lr=1,2", run_dir=str(trained_run))
    monkeypatch.setenv("WANDB_SWEEP_ID", "a")
    monkeypatch.setenv("WANDB_RUN_ID", "b")
    with pytest.raises(jaxlm.UserError, match="WANDB_SWEEP_ID"):
        list_trials(base_config, "lr=1,2")
