"""Which devices to use, at what precision, and what they can do."""

import ctypes
import functools
import logging
import shutil
import subprocess
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import psutil

from jaxlm.config import ParallelConfig
from jaxlm.errors import UserError
from jaxlm.files import cache_root

log = logging.getLogger(__name__)

Device = Any  # jax.Device, which is not a class to a type checker

# Dense bf16 TFLOP/s from NVIDIA's data sheets. The first name found in the device's kind counts.
_BF16_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312}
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


def free_memory(devices: list[Device]) -> int:
    """Bytes that one of these local devices can still allocate."""
    if stats := devices[0].memory_stats():
        return stats["bytes_limit"] - stats["bytes_in_use"]
    headroom = [psutil.virtual_memory().available]
    headroom += [limit - psutil.Process().memory_info().rss for limit in _cgroup_limits()]
    return min(headroom) // len(devices)


def used_memory(device: Device) -> int:
    """Bytes in use now: on an accelerator its own, on a CPU the process's."""
    return stats["bytes_in_use"] if (stats := device.memory_stats()) else psutil.Process().memory_info().rss


def peak_memory(device: Device) -> int:
    """The most bytes in use so far: on an accelerator its own, on a CPU the process's."""
    if stats := device.memory_stats():
        return stats["peak_bytes_in_use"]
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if psutil.MACOS else 1024)


def release_heap() -> None:
    """Has glibc give back what is free. After a compilation, it would hold on to hundreds of megabytes."""
    if psutil.LINUX and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def peak_flops(devices: list[Device], dtype: np.dtype) -> float:
    """FLOP/s of all the devices together: from the data sheet where known, otherwise of a large matmul, measured."""
    device = next(device for device in devices if device.process_index == jax.process_index())
    listed = [tflops for name, tflops in _BF16_TFLOPS.items() if name in device.device_kind and dtype == jnp.bfloat16]
    each = listed[0] * 1e12 if listed else _matmul_flops_once(device, dtype)
    # Virtual CPU devices share their host's cores.
    return each * (jax.process_count() if device.platform == "cpu" else len(devices))


def matmul_flops(device: Device, dtype: np.dtype) -> float:
    """FLOP/s of the fastest of a few large matmuls."""
    size = 1536 if device.platform == "cpu" else 8192
    matrix = jax.device_put(np.ones((size, size), dtype), device)
    seconds = []
    for _ in range(6):
        start = time.perf_counter()
        jnp.matmul(matrix, matrix, precision="highest" if dtype == jnp.float32 else None).block_until_ready()
        seconds.append(time.perf_counter() - start)
    return 2 * size**3 / min(seconds)


_matmul_flops_once = functools.cache(matmul_flops)


def _cgroup_limits() -> list[int]:
    """Memory limits that a container or Slurm has put on this process, which psutil does not see."""
    membership = Path("/proc/self/cgroup")
    files = []
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, group = line.split(":", 2)
        name = "memory.limit_in_bytes" if controllers else "memory.max"
        files += [Path(f"/sys/fs/cgroup/{controllers}{folder}", name) for folder in (group, *Path(group).parents)]
    return [int(text) for file in files if file.exists() and (text := file.read_text().strip()).isdigit()]


def _nvidia_gpus() -> list[str]:
    if shutil.which("nvidia-smi") is None:
        return []
    try:
        query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
        return subprocess.run(query, capture_output=True, text=True, timeout=10, check=True).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):
        return []
