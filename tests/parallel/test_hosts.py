"""Two real processes on loopback, with two devices each, compared with one process. They run host.py."""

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
from tests.parallel.host import PAIRS, REWARDED, SCORED, own_code

pytestmark = pytest.mark.slow


def run_on_two_hosts(program, folder, config):
    """Returns the exit status and the output of each host."""
    (folder / "config.json").write_text(json.dumps(dataclasses.asdict(config)))
    variables = {
        "PYTHONPATH": str(Path(__file__).parents[2]),
        "JAX_NUM_CPU_DEVICES": "2",
        "JAX_COMPILATION_CACHE_DIR": str(folder / "xla"),
    }
    port = helpers.closed_port()
    logs = [folder / f"{rank}.log" for rank in (0, 1)]
    processes = []
    try:
        for rank, log in enumerate(logs):
            command = [sys.executable, "-m", "tests.parallel.host", program, str(rank), str(port)]
            with log.open("w") as output:
                processes.append(
                    subprocess.Popen(command, cwd=folder, env=os.environ | variables, stdout=output, stderr=output)
                )
        statuses = [process.wait(600) for process in processes]
    finally:
        for process in processes:
            process.kill()
    return statuses, [log.read_text() for log in logs]


@dataclasses.dataclass
class SeveralRuns:
    folder: Path
    statuses: list[int]
    outputs: list[str]

    def outcomes(self, name, field):
        """Returns the `status` or the `error` with which each host ended a run."""
        files = [self.folder / f"{name}.{rank}.json" for rank in (0, 1)]
        assert all(file.exists() for file in files), self.outputs
        return [json.loads(file.read_text())[field] for file in files]


@pytest.fixture(scope="module")
def one_layer(base_config):
    return updated(base_config, {"model.num_hidden_layers": 1, "validation.every": 0})


@pytest.fixture(scope="module")
def unbroken(one_layer, tmp_path_factory):
    return jaxlm.train(one_layer, {"run_dir": tmp_path_factory.mktemp("hosts") / "base"})


@pytest.fixture(scope="module")
def runs(one_layer, unbroken):
    folder = unbroken.parent
    prompts = [f"{number} {text[: number % 9]}" for number, text in enumerate(helpers.sentences(60))]
    helpers.write_records(folder / "pairs.jsonl", [{"prompt": x, "chosen": "fox", "rejected": "dog"} for x in prompts])
    helpers.write_records(folder / "chats.jsonl", [{"prompt": x, "completion": "fox"} for x in prompts])
    (folder / "chat.jinja").write_text(helpers.PLAIN_TEMPLATE)
    (folder / "scorer.py").write_text("def length(completions, **_):\n    return [len(str(x)) for x in completions]\n")
    return SeveralRuns(folder, *run_on_two_hosts("train_several_runs", folder, one_layer))


@pytest.mark.parametrize("name", ["different", "different_pauses"])
def test_hosts_that_differ_are_refused_before_anything_is_written(runs, name):
    assert runs.outcomes(name, "status") == [2, 2]
    assert all("differ" in error for error in runs.outcomes(name, "error"))
    assert not (runs.folder / name).exists()


def test_a_reward_that_fails_on_one_host_ends_both_after_a_save(runs):
    assert runs.outcomes("bad_reward", "status") == [2, 2]
    assert all("ZeroDivisionError" in error for error in runs.outcomes("bad_reward", "error"))
    assert RunFolder(runs.folder / "bad_reward").steps() == [2]


def test_an_outage_before_the_first_step_ends_both_hosts_with_75(runs):
    assert runs.outcomes("unreachable", "status") == [75, 75]


def test_own_code_runs_on_two_hosts_as_on_one_and_one_host_stops_both(runs, one_layer, tmp_path):
    assert runs.outcomes("own_code", "status") == [0, 0]
    run = runs.folder / "own_code"
    assert RunFolder(run).steps() == [3]
    alone = jaxlm.train(one_layer, {"run_dir": tmp_path / "alone"}, **own_code(stops=True))
    for key in ("train/loss", "val/holdout/objective", "logit"):
        assert logged(run, key) == pytest.approx(logged(alone, key), rel=1e-4)


@pytest.mark.parametrize(
    ("name", "settings", "metric"),
    [("pairs", PAIRS, "margin"), ("scored", SCORED, "length"), ("rewarded", REWARDED, "reward")],
    ids=["pairs", "scored", "rewarded"],
)
def test_packed_pairs_and_scored_answers_are_the_same_on_two_hosts(
    runs, one_layer, monkeypatch, name, settings, metric
):
    assert runs.outcomes(name, "status") == [0, 0]
    monkeypatch.chdir(runs.folder)
    alone = jaxlm.train(one_layer, settings | {"run_dir": f"{name}-alone"})
    for key in ("train/grad_norm", "train/loss", f"val/holdout/{metric}"):
        assert logged(runs.folder / name, key)
        assert logged(runs.folder / name, key) == pytest.approx(logged(alone, key), rel=1e-3)


def test_a_signal_to_one_host_makes_both_save_the_same_step(runs, one_layer, unbroken):
    assert runs.outcomes("signalled", "error") == ["SIGTERM", "SIGTERM"]
    run = runs.folder / "signalled"
    [step] = RunFolder(run).steps()
    assert step <= 1 + 2  # the signal came after step 1
    jaxlm.train(one_layer, {"run_dir": run})
    assert logged(run, "train/loss") == pytest.approx(logged(unbroken, "train/loss"), rel=1e-4)


def test_an_outage_on_one_host_makes_both_save_and_end_with_75(runs):
    assert runs.outcomes("adapter", "status") == [75, 75]
    assert ["server" in error for error in runs.outcomes("adapter", "error")] == [False, True]
    assert RunFolder(runs.folder / "adapter").steps() == [3]


def test_an_adapter_trains_on_a_run_that_only_the_leader_copies(runs, one_layer, unbroken, tmp_path):
    settings = {"init_from": unbroken, "adapter.kind": "lora", "train.stop_at": 3, "run_dir": tmp_path / "alone"}
    alone = jaxlm.train(one_layer, settings)
    assert logged(runs.folder / "adapter", "train/loss") == pytest.approx(logged(alone, "train/loss"), rel=1e-4)


def test_a_stalled_host_ends_the_other(runs):
    assert runs.statuses == [75, 75], runs.outputs
    assert "--parallel.timeout-seconds" in runs.outputs[0]


def test_several_hosts_cache_no_compiled_program(runs):
    """At the next start, host 0 alone would find it, and both would hang."""
    assert not list(runs.folder.glob("xla/*"))


def test_a_run_moves_to_two_hosts_loses_one_and_finishes_on_one(base_config, tmp_path):
    few = helpers.write_jsonl(tmp_path / "few.jsonl", helpers.sentences(2, seed=5))  # fewer rows than there are devices
    settings = {"data.validation": [str(few)], "validation.every": 2, "sample.every": 2, "sample.temperature": 0}
    config = updated(helpers.one_layer_deepseek(base_config), settings | {"checkpoint.every": 2, "train.steps": 8})
    unbroken = jaxlm.train(config, {"run_dir": tmp_path / "unbroken"})
    run = RunFolder(jaxlm.train(config, {"run_dir": tmp_path / "run", "train.stop_at": 2}))

    statuses, outputs = run_on_two_hosts("die_after_saving", tmp_path, config)
    assert statuses == [75, -9], outputs
    assert "step 3" in outputs[0]
    assert "step 3" not in outputs[1]  # only the leader logs
    assert run.steps()[-1] == 4
    jaxlm.train(config, {"run_dir": run.path})

    for key in ("train/loss", "train/grad_norm", "train/tokens", "val/few/loss"):
        assert logged(run.path, key) == pytest.approx(logged(unbroken, key), rel=1e-4)
    assert len(helpers.read_jsonl(run.metrics)) == 8 + 4
    assert helpers.read_jsonl(run.samples) == helpers.read_jsonl(unbroken / "samples.jsonl")
    ids = helpers.random_ids(2, 16)
    exported = jaxlm.export(run.path, tmp_path / "out")
    helpers.assert_close(jaxlm.load(exported)[0](ids), jaxlm.load(unbroken)[0](ids))


@pytest.mark.parametrize(("program", "rank"), [("fail_on_first_host", 0), ("fail_on_second_host", 1)])
def test_a_mistake_on_either_host_ends_both_with_2(base_config, tmp_path, program, rank):
    statuses, outputs = run_on_two_hosts(program, tmp_path, base_config)
    assert statuses == [2, 2], outputs
    assert f"Host {rank} " in outputs[1 - rank]
