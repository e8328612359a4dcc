"""Which devices to use, and at what precision.

How fast devices can multiply matrices at best, which is what MFU is set against.

How much memory a device has, and uses.
"""

import ctypes
import functools
import logging
import os
import re
import resource
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import psutil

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


# Dense 16-bit TFLOP/s with fp32 sums, from the makers' data sheets.
# The first name that is whole words of the device's kind counts.
_TFLOPS = {
    "T4": 65,
    "L4": 121,
    "A100": 312,
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "GH200": 989,
    "B200": 2250,
    "RTX 3090$": 71,  # a Ti or a laptop's card of the same number has another rate
    "RTX 4090$": 165,
    "RTX 5090$": 209.5,
    "TPU v5 lite": 197,
    "TPU v5e": 197,
    "TPU v6 lite": 918,
    "TPU v6e": 918,
}


def peak_flops(devices: list[Device], dtype: np.dtype) -> float:
    """FLOP/s of all the devices together: from the data sheet where known, otherwise of a large matmul, measured."""
    device = next(device for device in devices if device.process_index == jax.process_index())
    listed = [tflops for name, tflops in _TFLOPS.items() if re.search(rf"\b{name}\b", device.device_kind)]
    each = listed[0] * 1e12 if listed and dtype != jnp.float32 else _matmul_flops_once(device, dtype)
    # Virtual CPU devices share their host's cores.
    return each * (jax.process_count() if device.platform == "cpu" else len(devices))


def matmul_flops(device: Device, dtype: np.dtype) -> float:
    """FLOP/s of the fastest of a few large matmuls."""
    size = 1536 if device.platform == "cpu" else 8192
    matrix = jax.device_put(np.ones((size, size), dtype), device)
    precision = "highest" if dtype == jnp.float32 else None
    result = jnp.float32 if device.platform == "cpu" else dtype  # with a bf16 result, a CPU multiplies in fp32
    seconds = []
    for _ in range(6):
        start = time.perf_counter()
        jnp.matmul(matrix, matrix, precision=precision, preferred_element_type=result).block_until_ready()
        seconds.append(time.perf_counter() - start)
    return 2 * size**3 / min(seconds)


_matmul_flops_once = functools.cache(matmul_flops)


def free_memory(devices: list[Device]) -> int:
    """Bytes that one of these local devices can still allocate."""
    if devices[0].platform != "cpu":
        jax.device_put(0, devices[0]).block_until_ready()  # the pool is made for the first array
    if stats := devices[0].memory_stats():
        # A preallocated pool is what JAX has got. It is below the limit if another process holds part of the card.
        preallocated = os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE") not in ("false", "False", "0")
        pool = stats.get("pool_bytes") if preallocated else None
        return (pool or stats["bytes_limit"]) - stats["bytes_in_use"]
    headroom = [psutil.virtual_memory().available]
    headroom += [limit - psutil.Process().memory_info().rss for limit in _cgroup_limits()]
    return min(headroom) // len(devices)


def total_memory(device: Device) -> int:
    """Bytes that it has in all, free or not. A CPU's swap space counts."""
    stats = device.memory_stats()
    return stats["bytes_limit"] if stats else psutil.virtual_memory().total + psutil.swap_memory().total


def used_memory(device: Device) -> int:
    """Bytes in use now: on an accelerator its own, on a CPU the process's."""
    stats = device.memory_stats()
    return stats["bytes_in_use"] if stats else psutil.Process().memory_info().rss


def peak_memory(device: Device) -> int:
    """The most bytes in use so far: on an accelerator its own, on a CPU the process's."""
    if stats := device.memory_stats():
        return stats["peak_bytes_in_use"] + stats.get("peak_bytes_reserved", 0)  # a TPU reserves a program's scratch
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if psutil.MACOS else 1024)


def compiled_bytes(program: jax.stages.Compiled) -> int:
    """The most that a program holds on each device, by the compiler's account."""
    memory: Any = program.memory_analysis()
    arrays = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return arrays + memory.temp_size_in_bytes


def release_heap() -> None:
    """Has glibc give back what is free. After a compilation, it would hold on to hundreds of megabytes."""
    if trim := psutil.LINUX and getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _cgroup_limits() -> list[int]:
    """Memory limits that a container or Slurm has put on this process, which psutil does not see."""
    membership = Path("/proc/self/cgroup")
    files = []
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, group = line.split(":", 2)
        name = "memory.limit_in_bytes" if controllers else "memory.max"
        files += [Path(f"/sys/fs/cgroup/{controllers}{folder}", name) for folder in (group, *Path(group).parents)]
    limits = (file.read_text().strip() for file in files if file.exists())
    return [int(limit) for limit in limits if limit.isdigit()]
