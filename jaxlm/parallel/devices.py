"""Which devices to use, and at what precision."""

import logging
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

import jax

from jaxlm.config import ModelConfig, ParallelConfig
from jaxlm.errors import UserError
from jaxlm.files import cache_root
from jaxlm.parallel.launchers import ONE_TPU_HOST

log = logging.getLogger(__name__)

Device = Any  # jax.Device, which is not a class to a type checker

DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
"""By precision."""

_CUDA_REMEDY = f"Run {shlex.quote(sys.executable)} -m pip install 'jax[cuda13]', or 'jax[cuda12]' before driver 580."
_TPU_REMEDY = f"On a TPU host, run {shlex.quote(sys.executable)} -m pip install 'jax[tpu]', which brings libtpu."
_CPU_INFO = Path("/proc/cpuinfo")


def select_devices(config: ParallelConfig) -> list[Device]:
    try:
        devices = jax.devices(None if config.device == "auto" else config.device)
    except RuntimeError as error:
        remedy = _CUDA_REMEDY if _nvidia_gpus() else "This machine shows no NVIDIA GPU; ask for cpu or auto."
        remedy = _TPU_REMEDY if config.device == "tpu" else remedy
        raise UserError(f"The device asked for is {config.device}, but JAX finds no such device. {remedy}") from error
    if devices[0].platform == "tpu" and len({device.process_index for device in devices}) > 1:
        raise UserError(ONE_TPU_HOST)
    if 0 < (cuda_capability(devices[0]) or 0) < 7.5:
        log.warning(
            "The %s is older than Turing (the T4), and NVIDIA's current libraries may refuse it.",
            devices[0].device_kind,
        )
    unused = _nvidia_gpus() if devices[0].platform == "cpu" else []
    if unused:
        asked = config.device == "cpu" or jax.config.jax_platforms == "cpu"  # type: ignore[attr-defined]
        cause = "the CPU was asked for." if asked else f"JAX does not see it. {_CUDA_REMEDY}"
        log.warning("Running on the CPU, although this machine has an %s: %s", unused[0], cause)
    if (config.device_count or 0) > len(devices):
        raise UserError(
            f"parallel.device_count is {config.device_count}, but JAX finds {len(devices)} {devices[0].platform} "
            f"device(s). Ask for {len(devices)} or fewer."
        )
    hosts = jax.process_count()
    each, left = divmod(config.device_count or len(devices), hosts)
    by_host = [[device for device in devices if device.process_index == rank] for rank in range(hosts)]
    if left or min(map(len, by_host)) < each:
        fitting = ", ".join(str(hosts * n) for n in range(1, min(map(len, by_host)) + 1))
        raise UserError(
            f"Each of the {hosts} hosts must give as many devices. Set --parallel.device-count to {fitting}."
        )
    return [device for own in by_host for device in own[:each]]


def make_default(kind: Literal["auto", "cpu", "gpu", "tpu"]) -> None:
    """Has this process use that kind of device, or fail. JAX prefers any accelerator to the CPU by itself."""
    if kind == "cpu":
        jax.config.update("jax_platforms", "cpu")  # so that not even a context is made on a GPU
    elif kind != "auto":
        select_devices(ParallelConfig(device=kind))


def cuda_capability(device: Device) -> float | None:
    """An NVIDIA GPU's compute capability, and None for any other device. AMD's are words, such as gfx942."""
    capability = str(device.compute_capability) if device.platform == "gpu" else ""
    return float(capability) if re.fullmatch(r"\d+\.\d+", capability) else None


def has_bf16(device: Device) -> bool:
    """Whether the device multiplies bf16 matrices in hardware."""
    if device.platform == "cpu":
        return _CPU_INFO.exists() and "avx512_bf16" in _CPU_INFO.read_text().split()
    capability = cuda_capability(device)
    return capability is None or capability >= 8


def accelerator_precision(with_bf16: bool, models: Iterable[ModelConfig]) -> str:
    """What `auto` means on a GPU or a TPU, for models that run together."""
    if with_bf16:
        return "bf16"
    return "fp32" if any(model.family.overflows_fp16 for model in models) else "fp16"


def compute_dtype(precision: str, device: Device) -> str:
    """The dtype of activations. A CPU without bf16 emulates it when asked, but a GPU before Ampere cannot."""
    if precision == "bf16" and not has_bf16(device):
        if device.platform != "cpu":
            raise UserError(f"The precision asked for is bf16, which the {device.device_kind} lacks. Use auto.")
        log.warning("This CPU lacks avx512_bf16, so bf16 may be slower than fp32.")
    return DTYPES[precision]


def enable_compilation_cache() -> None:
    """Keeps compiled programs between processes, unless the user has set up JAX's cache already."""
    if jax.config.jax_compilation_cache_dir is None:  # type: ignore[attr-defined]
        jax.config.update("jax_compilation_cache_dir", str(cache_root() / "xla"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)  # drawing weights takes many small ones


def _nvidia_gpus() -> list[str]:
    if shutil.which("nvidia-smi") is None:
        return []
    try:
        query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
        return subprocess.run(query, capture_output=True, text=True, timeout=10, check=True).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):
        return []
