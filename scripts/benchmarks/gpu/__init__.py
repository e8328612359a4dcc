"""Everything to know of a new GPU, in parts, the most valuable first. None needs a network."""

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

# Each part, and its claim on the time that is left when it starts. What it does not use goes to the later ones.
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
        parts: kernels: each against its reference. run: `jaxlm train`, a kill, a resume, an export and a sample.
            speed: tokens/s, MFU and memory. peer: the same beside PyTorch. sweeps: one setting at a time.
        minutes: For all the parts together.
        out: Each row is appended to this file as soon as it is known.
        text: To train on. None: the source builtin.
        tokenizer: A folder or a file. None: one is trained on the text.
        config: A dense model.
        experts_config: A mixture of experts.
        sweep_layers: The depth of the sweeps' models. Compiling takes most of the time, and grows with it.
        peers: As for `train`.
        allow_cpu: Go on with no GPU, to rehearse this command.
    """
    deadline = time.monotonic() + 60 * minutes
    if minutes <= 0:
        raise UserError(f"--minutes {minutes:g} leaves no time. Give more than 0.")
    if missing := [path for path in (text, tokenizer) if path and not path.exists()]:
        raise UserError(f"{missing[0]} does not exist. --text and --tokenizer take local paths.")
    configure_for_training()
    models = load_config(config), load_config(experts_config)
    job = Job(out, *models, config, str(text or "builtin"), str(tokenizer or "bpe"), sweep_layers, peers)
    job.write(f"\n# {in_fresh_process(_describe_device, allow_cpu)}, {datetime.datetime.now():%Y-%m-%d %H:%M}")

    waiting, unfinished = [name for name in _PARTS if name in parts], []
    while waiting:
        claims = sum(_PARTS[name][1] for name in waiting)
        name = waiting.pop(0)
        part, claim = _PARTS[name]
        job.write(f"\n## {name}\n")
        began = time.monotonic()
        outcome = _run_within(part, job, (deadline - began) * claim / claims)
        job.write(f"\nThe part {name} {outcome} after {time.monotonic() - began:.0f} s.")
        unfinished += [] if outcome == "ended" else [name]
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
            return {None: "ran out of time", 0: "ended"}.get(process.exitcode, "failed")
        finally:  # whatever it has started would keep the GPU's memory from the next part
            process.kill()
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid or 0, signal.SIGKILL)
            process.join()


def _run_in_own_group(part: Callable[[Job], None], job: Job, scratch: str) -> None:
    os.setpgid(0, 0)
    # PyTorch's cache would go where TMPDIR says, and a repeat of the part should find it.
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(cache_root() / "inductor"))
    os.environ["TMPDIR"] = tempfile.tempdir = scratch
    try:
        part(job)
    except Exception as error:
        if not isinstance(error, UserError):
            traceback.print_exc()
        job.note(type(error).__name__, str(error).strip()[-2000:])
        raise SystemExit(1) from error
