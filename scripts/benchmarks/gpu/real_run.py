"""Runs the commands that a user would type: train, resume after a kill, export and generate."""

import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.gpu.job import Job
from jaxlm.errors import UserError
from jaxlm.files import read_lines
from jaxlm.runs.folder import RunFolder

_SAVE_EVERY = 10
_REPEATED_STEPS = 2
_LOSS_TOLERANCE = 0.01  # a GPU adds in any order, unless the run is deterministic


def train_kill_and_resume(job: Job) -> None:
    folder = Path(tempfile.mkdtemp())
    run = RunFolder(folder / "run")
    log = folder / "log"
    settings = {"config": job.config_name, "run-dir": run.path, "parallel.device-count": 1}
    settings |= {"data.train": job.text, "data.tokenizer": job.tokenizer, "train.steps": 1000, "schedule.warmup": 20}
    settings |= {"log.every": 1, "checkpoint.every": _SAVE_EVERY, "validation.batches": 1, "sample.every": 0}
    train = ["train"]
    for name, value in settings.items():
        train += [f"--{name}", str(value)]

    began = time.monotonic()
    with _start(train, log) as process:
        _wait_until(lambda: bool(_logged_steps(run)), process, log)
        job.note("jaxlm train", f"step 1 ended {time.monotonic() - began:.0f} s after the command")
        _kill_between_checkpoints(process, run, log)
    for line in log.read_text().splitlines():
        if line.startswith(("Warning", "  dtype", "  kernels", "  step")):
            job.note("it says", " ".join(line.split()))
    before = _logged_steps(run)
    saved = run.steps()[-1]
    last = max(before)
    speed = statistics.median(record["perf/tokens_per_second"] for record in before.values())
    mfu = statistics.median(record["perf/mfu"] for record in before.values())
    job.note("its log", f"{speed:,.0f} tokens/s, {mfu:.1%} MFU, {before[last]['perf/peak_memory_gb']:.1f} GB at most")
    job.note("its loss", f"{before[1]['train/loss']:.3f} at step 1, {before[last]['train/loss']:.3f} at step {last}")

    _run([*train, "--train.stop-at", str(last)], log)
    after = _logged_steps(run)
    gap = max(abs(after[step]["train/loss"] - before[step]["train/loss"]) for step in range(saved + 1, last + 1))
    job.note("kill and resume", f"the losses of steps {saved + 1} to {last} differ by at most {gap:.2g}")
    if not gap <= _LOSS_TOLERANCE:  # a NaN fails too
        raise UserError(f"The resumed run does not repeat the killed one: their losses differ by {gap:.2g}.")

    _run(["export", str(run.path), str(folder / "export")], log)
    job.note("export", ", ".join(sorted(file.name for file in (folder / "export").iterdir())))
    output = _run(["generate", str(folder / "export"), "--prompt", "The", "--max-new-tokens", "16", "--json"], log)
    job.note("sample", json.dumps(json.loads(output)["text"]))


def _start(arguments: list[str], log: Path) -> subprocess.Popen[str]:
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with log.open("w") as stderr:
        command = [sys.executable, "-m", "jaxlm", *arguments]
        return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=stderr, text=True, env=variables)


def _run(arguments: list[str], log: Path) -> str:
    process = _start(arguments, log)
    output = process.communicate()[0]
    if process.returncode:
        raise _failure(process, log)
    return output


def _wait_until(condition: Callable[[], bool], process: subprocess.Popen[str], log: Path) -> None:
    while not condition():
        if process.poll() is not None:
            raise _failure(process, log)
        time.sleep(0.05)


def _kill_between_checkpoints(process: subprocess.Popen[str], run: RunFolder, log: Path) -> None:
    def has_unsaved_steps() -> bool:
        saved = run.steps()
        if not saved:
            return False
        return max(_logged_steps(run)) >= saved[-1] + _REPEATED_STEPS

    while True:
        _wait_until(has_unsaved_steps, process, log)
        process.send_signal(signal.SIGSTOP)  # otherwise, a save could end between the check and the kill
        if has_unsaved_steps():
            process.kill()
            return
        process.send_signal(signal.SIGCONT)


def _logged_steps(run: RunFolder) -> dict[int, dict[str, Any]]:
    return {record["step"]: record for record in read_lines(run.metrics) if "train/loss" in record}


def _failure(process: subprocess.Popen[str], log: Path) -> UserError:
    return UserError(f"{log.read_text()}\nThe command ended with status {process.returncode}.")
