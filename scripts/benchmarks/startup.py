"""How long a user waits: for the first step of a new run, for the compiler, and for help."""

import os
import pickle
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks import train
from benchmarks.processes import in_fresh_process, require_torch
from benchmarks.table import Row
from jaxlm.config import Config, load_config, updated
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


class _FirstStep(NamedTuple):
    """The seconds from the command to the start of its first step, and to the end of that step."""

    start: float
    end: float


def compare(
    config: str = "smollm2_135m", batch_size: int = 2, seq_len: int = 512, turns: int = 2, peer: bool = True
) -> list[Row]:
    """Starts `jaxlm train` and a script with `torch.compile` in turn, after one start of each that fills its caches.

    Args:
        config: A preset or a config file.
        batch_size: The rows in a step.
        seq_len: The tokens in a row.
        turns: How many starts of each are timed.
        peer: Whether to start the PyTorch script too.
    """
    require_torch()
    settings = updated(load_config(config), {"train.batch_size": batch_size, "data.seq_len": seq_len})
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        machine = in_fresh_process(train.prepare, settings, folder)
        (folder / "text.txt").write_text(" ".join(map(str, range(100_000))))
        flags = ["--config", config, "--train.batch-size", str(batch_size), "--data.seq-len", str(seq_len)]
        flags += ["--data.train", str(folder / "text.txt"), "--run-dir", str(folder / "run"), "--fresh"]
        commands = {"jaxlm": [*_JAXLM, "train", *flags]}
        if peer:
            arguments = pickle.dumps((settings, folder, machine)).hex()
            commands["transformers, compile"] = [sys.executable, "-c", _PEER, arguments]
        starts, ends = _time_first_steps(commands, turns)
    to_start = {"jaxlm": starts["jaxlm"], "goal": [15.0]}
    rows = [
        Row("From command to the start of step 1, caches warm", "s", to_start, {"goal": 1}),
        Row("From command to the end of step 1, caches warm", "s", ends, {}),
    ]
    for words in (["--help"], ["train", "--help"]):
        figures = {"jaxlm": [_seconds([*_JAXLM, *words]) for _ in range(7)], "goal": [0.5]}
        rows.append(Row(f"`jaxlm {' '.join(words)}`", "s", figures, {"goal": 1}))
    return rows


def compare_depths(config: str = "smollm2_135m", depths: tuple[int, ...] = (4, 30, 60), turns: int = 3) -> list[Row]:
    """Times the tracing and compiling of a step of 2 x 512 tokens, with scanned and with unrolled layers.

    Args:
        config: A preset or a config file.
        depths: The numbers of layers to try.
        turns: How often each step is compiled, in a fresh process with no cache.
    """
    settings = updated(load_config(config), {"train.batch_size": 2, "data.seq_len": 512})
    rows = []
    for depth in depths:
        figures: dict[str, list[float]] = {"scan": [], "unroll": []}
        for _ in range(turns):
            for layers, seconds in figures.items():
                trial = updated(settings, {"model.num_hidden_layers": depth, "train.layers": layers})
                seconds.append(in_fresh_process(_time_compiling, trial))
        rows.append(Row(f"Compiling {depth} layers", "s", figures, {}))
    return rows


def _time_compiling(config: Config) -> float:
    from jaxlm.launch.devices import plan_devices
    from jaxlm.runs.progress import Progress
    from jaxlm.training.step import TrainStep

    step = TrainStep(config, plan_devices(config, Progress()))
    start = time.perf_counter()
    step.lower().compile()
    return time.perf_counter() - start


def _time_first_steps(
    commands: dict[str, list[str]], turns: int
) -> tuple[dict[str, list[float]], dict[str, list[float]]]:
    """Returns each command's seconds to the start of its first step, and those to the end of that step."""
    starts: dict[str, list[float]] = {name: [] for name in commands}
    ends: dict[str, list[float]] = {name: [] for name in commands}
    order = list(commands)
    for turn in range(1 + turns):
        for name in order:
            step = _time_first_step(commands[name])
            print(f"Start {turn + 1} of {1 + turns}, {name}: {step.end:.1f} s", file=sys.stderr)
            if turn > 0:  # the first turn fills the caches
                starts[name].append(step.start)
                ends[name].append(step.end)
        order.reverse()
    return starts, ends


def _time_first_step(command: list[str]) -> _FirstStep:
    launched = time.perf_counter()
    start = 0.0
    output = []
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=variables) as process:
        for line in process.stderr or ():
            output.append(line)
            if line.startswith("Starting at step"):
                start = time.perf_counter() - launched
            if line.startswith("step 1/"):
                process.kill()
                return _FirstStep(start, end=time.perf_counter() - launched)
    raise UserError(f"A contender ended before its first step:\n{''.join(output[-10:])}")


def _seconds(command: list[str]) -> float:
    start = time.perf_counter()
    subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - start
