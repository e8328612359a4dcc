"""Real processes, killed. `JAXLM_KILLS=30 pytest tests/training/test_kills.py` is the long form."""

import itertools
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import jaxlm
from jaxlm.runs.folder import RunFolder
from tests import helpers

pytestmark = pytest.mark.slow

KILLS = int(os.environ.get("JAXLM_KILLS", "3"))
# Each moment of a save is known by a hidden folder in checkpoints/.
MOMENTS = {
    "writing the arrays": ".*.partial?*",
    "starting": None,
    "about to rename the checkpoint": ".*.partial",
    "deleting the old checkpoint": ".*.expired",
}
OUTPUT = Path("output.txt")


@pytest.fixture
def start(config_file):
    """Returns a function that starts `jaxlm train` with more arguments. Its output goes to OUTPUT."""
    processes = []

    def start(*arguments):
        command = [sys.executable, "-m", "jaxlm", "train", "--config", config_file, *map(str, arguments)]
        with OUTPUT.open("w") as output:
            processes.append(subprocess.Popen(command, stderr=output))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.wait()


def wait_until(process, condition, interval=0.02):
    deadline = time.monotonic() + 300
    while not condition():
        assert process.poll() is None, OUTPUT.read_text()
        assert time.monotonic() < deadline, OUTPUT.read_text()
        time.sleep(interval)


def freeze_during_a_save(process, run, pattern):
    """Stops the process while checkpoints/ has an entry that matches the pattern, after it has saved once."""
    last_step = run.steps()[-1]
    wait_until(process, lambda: run.steps()[-1] > last_step)
    while True:
        wait_until(process, lambda: any(run.checkpoints.glob(pattern)), interval=0.001)
        process.send_signal(signal.SIGSTOP)
        os.waitpid(process.pid, os.WUNTRACED)
        if any(run.checkpoints.glob(pattern)):
            return
        process.send_signal(signal.SIGCONT)  # the moment had passed, so wait for the next save


def test_a_run_killed_while_it_saves_or_starts_ends_with_the_bits_of_an_unbroken_one(start, config_file):
    chance = random.Random(KILLS)
    settings = {"train.steps": 100_000, "checkpoint.keep": 1, "checkpoint.keep_best": 0}
    run = RunFolder(jaxlm.train(config_file, settings | {"train.stop_at": 2}))
    flags = ["--train.steps", 100_000, "--checkpoint.every", 2, "--checkpoint.keep", 1, "--checkpoint.keep-best", 0]

    for moment, pattern in itertools.islice(itertools.cycle(MOMENTS.items()), KILLS):
        last_step = run.steps()[-1]
        process = start(*flags)
        if pattern:
            freeze_during_a_save(process, run, pattern)
        else:  # while it sets up the folder, rewinds the logs and compiles
            wait_until(process, OUTPUT.read_text)
            time.sleep(chance.uniform(0, 2))
        process.kill()
        assert process.wait() == -signal.SIGKILL
        assert pattern is None or any(run.checkpoints.glob(pattern)), f"the kill did not come while {moment}"
        assert run.steps()[-1] >= last_step

    steps = run.steps()[-1] + 2
    settings["train.stop_at"] = steps
    jaxlm.train(config_file, settings)
    unbroken = jaxlm.train(config_file, settings | {"run_dir": "unbroken"})
    assert helpers.assert_same_run(run.path, unbroken) == list(range(1, steps + 1))
    assert [entry.name for entry in run.checkpoints.iterdir()] == [str(steps)]


def test_sigterm_in_a_real_compilation_exits_cleanly(start):
    process = start("--model.num-hidden-layers", 12, "--train.layers", "unroll")  # so that compiling takes a while
    wait_until(process, lambda: "Compiling" in OUTPUT.read_text())
    process.terminate()
    assert process.wait() == 128 + signal.SIGTERM
    assert Path("runs/small/metrics.jsonl").read_text() == ""
    assert "resume" in OUTPUT.read_text().splitlines()[-1]  # and no crash follows that line


def test_a_second_sigint_ends_the_process_without_saving():
    code = """if True:
        import os, signal, time
        from jaxlm.training.interrupts import Interrupts
        with Interrupts(60) as interrupts, interrupts.deferred():
            for word in ("survived", "survived again"):
                os.kill(os.getpid(), signal.SIGINT)
                time.sleep(0.01)
                print(word, flush=True)
    """
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (-signal.SIGINT, "survived\n")
