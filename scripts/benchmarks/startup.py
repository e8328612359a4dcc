"""How long a user waits: for the first step of a new run, and for help."""

import os
import pickle
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import train
from benchmarks.processes import in_fresh_process, require_torch
from benchmarks.table import Row
from jaxlm.config import load_config, updated
from jaxlm.errors import UserError

_JAXLM = (sys.executable, "-m", "jaxlm")
_PEER = """
import pickle, sys
from benchmarks.train import transformers_work
work = transformers_work(*pickle.loads(bytes.fromhex(sys.argv[1])), "compile")
print("Starting at step 0.", file=sys.stderr, flush=True)
work.step()
print("step 1/1", file=sys.stderr, flush=True)
"""


def compare(
    config: str = "smollm2_135m", batch_size: int = 2, seq_len: int = 512, turns: int = 2, peer: bool = True
) -> list[Row]:
    """Starts `jaxlm train` and a script with `torch.compile` in turn, after one start of each that fills its caches.

    Args:
        config: A preset or a config file.
        batch_size: Rows in a step.
        seq_len: Tokens in a row.
        turns: Timed starts of each.
        peer: Whether to start that script.
    """
    require_torch()
    settings = updated(load_config(config), {"train.batch_size": batch_size, "data.seq_len": seq_len})
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        machine = in_fresh_process(train.prepare, settings, folder)
        (folder / "text.txt").write_text(" ".join(map(str, range(100_000))))
        flags = ["--config", config, "--train.batch-size", str(batch_size), "--data.seq-len", str(seq_len)]
        flags += ["--data.train", str(folder / "text.txt"), "--run-dir", str(folder / "run"), "--fresh"]
        commands = {
            "jaxlm": [*_JAXLM, "train", *flags],
            "transformers, compile": [sys.executable, "-c", _PEER, pickle.dumps((settings, folder, machine)).hex()],
        }
        commands = commands if peer else {"jaxlm": commands["jaxlm"]}
        marks: dict[str, list[tuple[float, float]]] = {name: [] for name in commands}
        for turn in range(1 + turns):
            for name in list(commands)[:: -1 if turn % 2 else 1]:
                marks[name].append(_first_step(commands[name]))
                print(f"Start {turn + 1} of {1 + turns}, {name}: {marks[name][-1][1]:.1f} s", file=sys.stderr)
    begun = {"jaxlm": [mark[0] for mark in marks["jaxlm"][1:]], "goal": [15.0]}
    done = {name: [mark[1] for mark in own[1:]] for name, own in marks.items()}
    rows = [
        Row("From command to the start of step 1, caches warm", "s", begun, {"goal": 1}),
        Row("From command to the end of step 1, caches warm", "s", done, {}),
    ]
    for words in (["--help"], ["train", "--help"]):
        figures = {"jaxlm": [_seconds([*_JAXLM, *words]) for _ in range(7)], "goal": [0.5]}
        rows.append(Row(f"`jaxlm {' '.join(words)}`", "s", figures, {"goal": 1}))
    return rows


def _first_step(command: list[str]) -> tuple[float, float]:
    """Seconds until the step starts, and until it has ended."""
    start, begun, said = time.perf_counter(), 0.0, []
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=variables) as process:
        for line in process.stderr or ():
            said.append(line)
            if line.startswith("Starting at step"):
                begun = time.perf_counter() - start
            if line.startswith("step 1/"):
                process.kill()
                return begun, time.perf_counter() - start
    raise UserError(f"A contender ended before its first step:\n{''.join(said[-10:])}")


def _seconds(command: list[str]) -> float:
    start = time.perf_counter()
    subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - start
