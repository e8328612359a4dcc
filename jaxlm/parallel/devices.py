"""Which devices to use, and at what precision."""

import logging
import shutil
import subprocess
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlm.config import ParallelConfig
from jaxlm.errors import UserError
from jaxlm.files import cache_root

log = logging.getLogger(__name__)

Device = Any  # jax.Device, which is not a class to a type checker

_CUDA_REMEDY = "Install a CUDA extra: pip install 'jaxlm[cuda13]', or 'jaxlm[cuda12]' for drivers before 580."


def select_devices(config: ParallelConfig) -> list[Device]:
    try:
        devices = jax.devices(None if config.device == "auto" else config.device)
    except RuntimeError as error:
        remedy = _CUDA_REMEDY if _nvidia_gpus() else "This machine shows no NVIDIA GPU; use --parallel.device cpu."
        raise UserError(f"parallel.device is {config.device}, but JAX finds no such device. {remedy}") from error
    if devices[0].platform == "cpu" and (unused := _nvidia_gpus()):
        cause = "parallel.device is cpu." if config.device == "cpu" else f"JAX does not see it. {_CUDA_REMEDY}"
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


def compute_dtype(precision: str, device: Device) -> np.dtype:
    """The dtype of activations. A CPU emulates bf16 when asked, but a GPU before Ampere cannot compile it."""
    native = device.platform == "tpu" or (device.platform == "gpu" and float(device.compute_capability) >= 8)
    if precision == "bf16" and not native:
        if device.platform != "cpu":
            raise UserError(f"train.precision is bf16, which the {device.device_kind} lacks. Use fp32 or auto.")
        log.warning("bf16 on a CPU is emulated, and slower than fp32.")
    return np.dtype(jnp.bfloat16 if precision == "bf16" or (precision == "auto" and native) else jnp.float32)


def enable_compilation_cache() -> None:
    """Keeps compiled programs between processes, unless the user has set up JAX's cache already."""
    if jax.config.jax_compilation_cache_dir is None:  # type: ignore[attr-defined]
        jax.config.update("jax_compilation_cache_dir", str(cache_root() / "xla"))


def _nvidia_gpus() -> list[str]:
    if shutil.which("nvidia-smi") is None:
        return []
    try:
        query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
        return subprocess.run(query, capture_output=True, text=True, timeout=10, check=True).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):
        return []
