"""Checks and measures jaxlm on a new GPU. The most valuable parts run first, and none needs a network."""

import contextlib
import datetime
import importlib.metadata
import multiprocessing
import os
import signal
import tempfile
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Literal

from benchmarks.gpu import kernels, real_run, speed
from benchmarks.gpu.job import Job
from benchmarks.processes import in_fresh_process
from jaxlm.config import load_config
from jaxlm.errors import UserError
from jaxlm.files import cache_root
from jaxlm.parallel.environment import configure_for_training

Part = Literal["kernels", "run", "speed", "peer", "sweeps"]

# Each part's function and weight. The parts that have yet to run share the remaining time by their weights.
_PARTS: dict[Part, tuple[Callable[[Job], None], float]] = {
    "kernels": (kernels.check_kernels, 3),
    "run": (real_run.train_kill_and_resume, 9),
    "speed": (speed.measure_step, 3),
    "peer": (speed.race_pytorch, 5),
    "sweeps": (speed.sweep_settings, 0.5),
}


def measure(
    parts: tuple[Part, ...] = tuple(_PARTS),
    minutes: float = 10,
    out: Path = Path("gpu_results.md"),
    text: Path | None = None,
    tokenizer: Path | None = None,
    config: str = "smollm2_135m",
    experts_config: str = "deepseek_v3_small",
    sweep_layers: int = 4,
    peers: tuple[str, ...] = ("compile",),
    allow_cpu: bool = False,
) -> None:
    """Runs each part in a process of its own. One that fails or runs out of time keeps its rows, and the rest go on.

    Args:
        parts: The parts to run. kernels checks each kernel against its reference. run trains, kills, resumes, exports
            and samples. speed measures tokens/s, MFU and memory. peer compares those with PyTorch. sweeps changes one
            setting at a time.
        minutes: The time for all the parts together.
        out: Each row is appended to this file as soon as it is known.
        text: A file to train on. The default is the text that comes with jaxlm.
        tokenizer: A tokenizer's folder or file. By default, one is trained on the text.
        config: A preset or a config file with a dense model.
        experts_config: A preset or a config file with a mixture of experts.
        sweep_layers: The depth of the sweeps' models. Compiling takes most of the time, and grows with the depth.
        peers: The ways to run transformers, as for `train`.
        allow_cpu: Go on with no GPU, to rehearse this command.
    """
    deadline = time.monotonic() + 60 * minutes
    if minutes <= 0:
        raise UserError(f"--minutes {minutes:g} leaves no time. Give more than 0.")
    for path in (text, tokenizer):
        if path and not path.exists():
            raise UserError(f"{path} does not exist. --text and --tokenizer take local paths.")
    configure_for_training()
    job = Job(
        out=out,
        dense=load_config(config),
        sparse=load_config(experts_config),
        config_name=config,
        text=str(text or "builtin"),
        tokenizer=str(tokenizer or "bpe"),
        sweep_layers=sweep_layers,
        peers=peers,
    )
    job.write(f"\n# {in_fresh_process(_describe_device, allow_cpu)}, {datetime.datetime.now():%Y-%m-%d %H:%M}")

    waiting = [name for name in _PARTS if name in parts]
    unfinished = []
    while waiting:
        total_weight = sum(_PARTS[name][1] for name in waiting)
        name = waiting.pop(0)
        part, weight = _PARTS[name]
        job.write(f"\n## {name}\n")
        began = time.monotonic()
        outcome = _run_within(part, job, (deadline - began) * weight / total_weight)
        job.write(f"\nThe part {name} {outcome} after {time.monotonic() - began:.0f} s.")
        if outcome != "ended":
            unfinished.append(name)
    if unfinished:
        raise UserError(f"Not every part ended; see {out}. Repeat those alone with --parts {' '.join(unfinished)}")


def _describe_device(allow_cpu: bool) -> str:
    import jax

    device = jax.devices()[0]
    if device.platform != "gpu" and not allow_cpu:
        raise UserError("JAX finds no GPU, so nothing is measured. Run make install, or rehearse with --allow-cpu.")
    return f"{device.device_kind}, jax {importlib.metadata.version('jax')}"


def _run_within(part: Callable[[Job], None], job: Job, seconds: float) -> str:
    with tempfile.TemporaryDirectory() as scratch:
        process = multiprocessing.get_context("spawn").Process(target=_run_in_own_group, args=(part, job, scratch))
        process.start()
        try:
            process.join(max(seconds, 0))
            if process.exitcode is None:
                return "ran out of time"
            return "ended" if process.exitcode == 0 else "failed"
        finally:  # any process that the part has started would hold GPU memory that the next part needs
            process.kill()
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid or 0, signal.SIGKILL)
            process.join()


def _run_in_own_group(part: Callable[[Job], None], job: Job, scratch: str) -> None:
    os.setpgid(0, 0)
    # PyTorch's compilation cache would otherwise go under TMPDIR, and be deleted before a repeat of this part.
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(cache_root() / "inductor"))
    os.environ["TMPDIR"] = scratch
    tempfile.tempdir = scratch
    try:
        part(job)
    except Exception as error:
        if not isinstance(error, UserError):
            traceback.print_exc()
        job.note(type(error).__name__, str(error).strip()[-2000:])
        raise SystemExit(1) from error
