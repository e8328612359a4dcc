"""Two real processes on loopback, with two devices each."""

import dataclasses
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import jaxlm
from jaxlm.config import updated
from jaxlm.runs.folder import RunFolder
from tests import helpers
from tests.helpers import logged

pytestmark = pytest.mark.slow

# Host 1 meets its fate as it is about to take a step, so that the test does not depend on timing.
HOST = """
import jax, os, signal, time
from jaxlm.cli import launch
from jaxlm.training.stage import ActiveStage

def place(self, rows, step, real=ActiveStage.place):
    assert len(rows.tokens) == 4  # its own half
    if step == int(os.environ["FATAL_STEP"]):
        exec(os.environ["FATE"])
    return real(self, rows, step)

ActiveStage.place = place
launch("train")
"""


def two_hosts(config, *flags, step=-1, fate="", other_fate="", second=(), program=HOST):
    Path("config.json").write_text(json.dumps(dataclasses.asdict(config)))
    cluster = ["--parallel.coordinator", f"127.0.0.1:{helpers.closed_port()}", "--parallel.host-count", "2"]
    command = [
        sys.executable,
        "-c",
        program,
        "--config",
        "config.json",
        "--parallel.device-count",
        "4",
        *cluster,
        *flags,
    ]
    processes = []
    try:
        for rank in (0, 1):
            variables = {"JAX_NUM_CPU_DEVICES": "2", "FATAL_STEP": str(step), "FATE": fate if rank else other_fate}
            with Path(f"{rank}.log").open("w") as output:
                own = ["--parallel.host-rank", str(rank), *second * rank]
                processes.append(
                    subprocess.Popen([*command, *own], env=os.environ | variables, stdout=output, stderr=output)
                )
        return [process.wait(300) for process in processes], [Path(f"{rank}.log").read_text() for rank in (0, 1)]
    finally:
        for process in processes:
            process.kill()


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
def test_a_run_loses_a_host_and_goes_on_with_one_and_then_two(config, family, tmp_path):
    few = helpers.write_jsonl(tmp_path / "few.jsonl", helpers.sentences(2, seed=5))  # fewer rows than there are devices
    settings = {"data.validation": [str(few)], "validation.every": 3, "sample.every": 3, "sample.temperature": 0}
    config = updated(
        helpers.small_deepseek(config) if family == "deepseek_v3" else config, settings | {"checkpoint.every": 2}
    )
    unbroken, run = jaxlm.train(config, {"run_dir": "unbroken"}), RunFolder(Path(config.run_dir))
    kill = (
        f"[time.sleep(0.1) for _ in range(600) if not os.path.exists('{run.checkpoint(4)}')]\n"
        "jax.block_until_ready(jax.live_arrays())\n"  # a death inside a collective makes Gloo abort the other host
        "os.kill(os.getpid(), 9)"
    )

    statuses, outputs = two_hosts(
        config, "--parallel.fsdp", "4", "--parallel.timeout-seconds", "120", step=5, fate=kill
    )
    assert statuses == [75, -9], outputs
    assert "Another host is gone" in outputs[0]
    assert "step 3" not in outputs[1]
    assert run.steps()[-1] == 4
    jaxlm.train(config, {"train.stop_at": 6})
    statuses, outputs = two_hosts(config, "--parallel.fsdp", "2")
    assert statuses == [0, 0], outputs

    for key in ("train/loss", "train/grad_norm", "train/tokens", "val/few/loss"):
        assert logged(run.path, key) == pytest.approx(logged(unbroken, key), rel=1e-4)
    assert len(helpers.read_jsonl(run.metrics)) == 12 + 4
    assert helpers.read_jsonl(run.samples) == helpers.read_jsonl(unbroken / "samples.jsonl")
    ids = helpers.random_ids(2, 16)
    helpers.assert_close(jaxlm.load(jaxlm.export(run.path, "out"))[0](ids), jaxlm.load(unbroken)[0](ids))


def test_a_signal_to_one_host_makes_both_save_one_step(config, trained_run, tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path / "xla"))
    statuses, outputs = two_hosts(config, step=1, fate="os.kill(os.getpid(), signal.SIGTERM)")
    assert statuses == [143, 143], outputs
    assert RunFolder(Path(config.run_dir)).steps() == [3]
    assert not list(tmp_path.glob("xla/*"))  # on the next start, host 0 alone would use it, and both would hang
    assert logged(jaxlm.train(config), "train/loss") == pytest.approx(logged(trained_run, "train/loss"), rel=1e-4)


def test_an_adapter_trains_on_a_run_that_only_the_leader_copies(config, trained_run):
    config = updated(config, {"init_from": [str(trained_run)], "adapter.kind": "lora", "train.steps": 2})
    statuses, outputs = two_hosts(config, "--parallel.timeout-seconds", "60")
    assert statuses == [0, 0], outputs
    alone = jaxlm.train(config, {"run_dir": "alone"})
    assert logged(Path(config.run_dir), "train/loss") == pytest.approx(logged(alone, "train/loss"), rel=1e-4)


OWN_CODE = """
import sys, jaxlm
from examples.own_attention import build
from examples.own_loss import focal
from examples.own_optimizer import lion
from jaxlm.cli.settings import Settings, parse_settings
from tests.helpers import sentences

_, config, overrides = parse_settings(Settings, "train", sys.argv[1:])

def stop(run):
    run.log({"logit": run.model([[1, 2]])[0, 1, 3]})
    if overrides.get("parallel.host_rank", 1) == 1:
        run.stop()

code = {"model": build, "objective": focal, "optimizer": lion, "data": sentences(400)}
jaxlm.train(config, overrides, **code, callbacks=[jaxlm.every(3, stop)])
"""


def test_own_code_runs_on_two_hosts_as_on_one_and_one_host_stops_both(config, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    statuses, outputs = two_hosts(config, "--parallel.fsdp", "4", program=OWN_CODE)
    assert statuses == [0, 0], outputs
    assert RunFolder(Path(config.run_dir)).steps() == [3]
    monkeypatch.setattr("sys.argv", ["", "--config", "config.json", "--run-dir", "alone"])
    exec(OWN_CODE, {})
    for key in ("train/loss", "val/holdout/objective", "logit"):
        assert logged(Path(config.run_dir), key) == pytest.approx(logged(Path("alone"), key), rel=1e-4)


def test_a_stalled_host_ends_the_other(config):
    shorten = "import gc; [setattr(x, '_seconds', 3) for x in gc.get_objects() if type(x).__name__ == 'Watchdog']"
    statuses, outputs = two_hosts(config, step=2, fate="time.sleep(1000)", other_fate=shorten)
    assert statuses == [75, 75], outputs
    assert "a host has stalled" in outputs[0]


def test_hosts_that_differ_are_refused_before_anything_is_written(config):
    statuses, outputs = two_hosts(config, second=("--train.seed", "1"))
    assert statuses == [2, 2], outputs
    assert all("The hosts differ in the settings" in output for output in outputs)
    assert not Path(config.run_dir).exists()


FAILS_TO_READ = """
import sys
from jaxlm.cli import launch
from jaxlm.data.corpus import Corpus
from jaxlm.errors import Outage

def batch(self, start, *rest, real=Corpus.batch):
    if sys.argv[-1] == "1" and start >= 3 * 8:
        raise Outage("The Hub is down.")
    return real(self, start, *rest)

Corpus.batch = batch
launch("train")
"""


def test_an_outage_on_one_host_makes_both_save_and_exit_with_75(config):
    statuses, outputs = two_hosts(config, program=FAILS_TO_READ)
    assert statuses == [75, 75], outputs
    assert ["The Hub is down" in output for output in outputs] == [False, True]
    assert RunFolder(Path(config.run_dir)).steps() == [3]


@pytest.mark.parametrize("whose", ["fate", "other_fate"])
def test_a_mistake_on_either_host_ends_both_with_2(config, whose):
    statuses, outputs = two_hosts(config, step=2, **{whose: "import jaxlm; raise jaxlm.UserError('a mistake')"})
    assert statuses == [2, 2], outputs
    assert sorted("has failed, and its own output" in output for output in outputs) == [False, True]


def test_an_outage_before_the_first_step_ends_both_hosts_with_75(config):
    url = f"http://127.0.0.1:{helpers.closed_port()}/a.txt"
    statuses, outputs = two_hosts(config, second=("--data.train", url))
    assert statuses == [75, 75], outputs
