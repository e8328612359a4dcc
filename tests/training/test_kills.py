"""Real processes, killed. `JAXLM_KILLS=30 pytest -s tests/training/test_kills.py` is the long form."""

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

KILLS = int(os.environ.get("JAXLM_KILLS", "3"))
pytestmark = pytest.mark.slow

# Dies within its second save, once the arrays are written and before the step has its name.
DIES_IN_A_SAVE = """
import os
from jaxlm.cli import launch
from jaxlm.runs import store

real = [store.write_checksums]
store.write_checksums = lambda folder: real.pop()(folder) if real else os.kill(os.getpid(), 9)
launch()
"""


@pytest.fixture
def start(config_file):
    processes = []

    def start(*arguments, program=("-m", "jaxlm")):
        command = [sys.executable, *program, "train", "--config", config_file, *map(str, arguments)]
        processes.append(subprocess.Popen(command, stderr=subprocess.PIPE, text=True))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.communicate()


def read_until(process, text):
    assert any(text in line for line in process.stderr), f"it ended without saying {text!r}"


def test_a_run_killed_at_random_moments_ends_with_the_bits_of_an_unbroken_one(start, config_file):
    steps, chance, during_saves = 15 * KILLS, random.Random(KILLS), 0
    run = RunFolder(Path("runs/small"))
    flags = ["--train.steps", steps, "--checkpoint.every", 2, "--checkpoint.keep", 1, "--checkpoint.keep-best", 0]
    process = start(*flags, program=("-c", DIES_IN_A_SAVE))
    assert process.wait() == -signal.SIGKILL
    assert sorted(entry.name for entry in run.checkpoints.iterdir()) == [".4.partial", "2"]
    for kill in range(KILLS):
        process, had = start(*flags), run.steps()
        if kill % 5 == 2:  # while it sets up the folder, rewinds the logs and compiles
            read_until(process, "Reading the data")
            time.sleep(chance.uniform(0, 2))
        else:
            for _ in range(chance.randint(2, 4)):
                read_until(process, "saving")
            time.sleep(chance.uniform(0, 0.15))
        process.kill()
        assert process.wait() == -signal.SIGKILL
        during_saves += any(run.checkpoints.glob(".[0-9]*"))
        assert run.steps()[-1:] >= had[-1:]
    print(f"{during_saves} of {KILLS} kills came during a save, and the last left step {run.steps()[-1]} of {steps}.")

    jaxlm.train(config_file, {"train.steps": steps, "checkpoint": {"keep": 1, "keep_best": 0}})
    unbroken = jaxlm.train(config_file, {"train.steps": steps, "run_dir": "unbroken"})
    assert helpers.assert_same_run(run.path, unbroken) == list(range(1, steps + 1))
    assert [entry.name for entry in run.checkpoints.iterdir()] == [str(steps)]


def test_sigterm_in_a_real_compilation_exits_cleanly(start):
    process = start("--model.num-hidden-layers", 40)
    read_until(process, "MFU basis")
    time.sleep(1)
    process.terminate()
    rest = process.stderr.read()
    assert process.wait() == 128 + signal.SIGTERM
    assert "Starting at step" not in rest
    assert rest.endswith("Interrupted. Run the same command to resume.\n")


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
