"""Selects the devices for a run, and reports their precisions, their peak speed and their memory."""

import ctypes
import functools
import logging
import os
import re
import resource
import shlex
import subprocess
import sys
import time
from collections.abc import Sequence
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

Device = Any  # stands for jax.Device, which a type checker does not accept as a type

DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
"""The dtype for each value of `train.precision`."""

_PIP_INSTALL = f"{shlex.quote(sys.executable)} -m pip install"
_CUDA_REMEDY = f"Run {_PIP_INSTALL} 'jax[cuda13]', or 'jax[cuda12]' if the driver is older than 580."
_TPU_REMEDY = f"On a TPU host, run {_PIP_INSTALL} 'jax[tpu]', which installs libtpu."
_CPU_INFO = Path("/proc/cpuinfo")

# Dense 16-bit TFLOP/s with fp32 accumulation, from the makers' data sheets. Each key is a regular expression that must
# match whole words of `device_kind`. The first match counts.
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
    "RTX 3090$": 71,  # the $ leaves out the Ti and the laptop models, whose rates differ
    "RTX 4090$": 165,
    "RTX 5090$": 209.5,
    "TPU v5 lite": 197,
    "TPU v5e": 197,
    "TPU v6 lite": 918,
    "TPU v6e": 918,
}


# Selecting devices


def select_devices(config: ParallelConfig) -> list[Device]:
    """Returns the devices of all hosts that `parallel.device` and `parallel.device_count` ask for, host by host."""
    devices = _find_devices(config.device)
    first = devices[0]
    if first.platform == "tpu" and len({device.process_index for device in devices}) > 1:
        raise UserError(ONE_TPU_HOST)
    capability = cuda_capability(first)
    if capability is not None and capability < 7.5:
        log.warning(
            "The %s is older than Turing (the T4), and NVIDIA's current libraries may refuse it.", first.device_kind
        )
    if first.platform == "cpu":
        _warn_if_gpu_is_unused(config.device)

    count = config.device_count or len(devices)
    if count > len(devices):
        raise UserError(
            f"parallel.device_count is {count}, but JAX finds {len(devices)} {first.platform} device(s). "
            f"Ask for {len(devices)} or fewer."
        )
    return _take_evenly_from_hosts(devices, count)


def make_default(kind: Literal["auto", "cpu", "gpu", "tpu"]) -> None:
    """Makes this process compute on that kind of device, or raises if there is none."""
    if kind == "cpu":
        jax.config.update("jax_platforms", "cpu")  # JAX then does not even create a CUDA context
    elif kind != "auto":
        select_devices(ParallelConfig(device=kind))  # only checks: JAX prefers any accelerator to the CPU anyway


def enable_compilation_cache() -> None:
    """Caches compiled programs on disk for later processes, unless the user has set up JAX's cache already."""
    if jax.config.jax_compilation_cache_dir is None:  # type: ignore[attr-defined]
        jax.config.update("jax_compilation_cache_dir", str(cache_root() / "xla"))
        # JAX's default leaves out small programs, but initialising the weights compiles many of those.
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


def _find_devices(kind: str) -> list[Device]:
    try:
        return jax.devices(None if kind == "auto" else kind)
    except RuntimeError as error:
        if kind == "tpu":
            remedy = _TPU_REMEDY
        elif _nvidia_gpus():
            remedy = _CUDA_REMEDY
        else:
            remedy = "This machine shows no NVIDIA GPU. Ask for cpu or auto."
        raise UserError(f"The device asked for is {kind}, but JAX finds no such device. {remedy}") from error


def _take_evenly_from_hosts(devices: list[Device], count: int) -> list[Device]:
    host_count = jax.process_count()
    by_host: list[list[Device]] = [[] for _ in range(host_count)]
    for device in devices:
        by_host[device.process_index].append(device)
    most_per_host = min(len(local) for local in by_host)
    possible_counts = [host_count * per_host for per_host in range(1, most_per_host + 1)]
    if count not in possible_counts:
        raise UserError(
            f"{count} devices cannot be taken in equal numbers from the {host_count} hosts. "
            f"Set --parallel.device-count to one of: {', '.join(map(str, possible_counts))}."
        )
    selected = []
    for local in by_host:
        selected += local[: count // host_count]
    return selected


def _warn_if_gpu_is_unused(kind_asked_for: str) -> None:
    gpus = _nvidia_gpus()
    if not gpus:
        return
    if kind_asked_for == "cpu" or jax.config.jax_platforms == "cpu":  # type: ignore[attr-defined]
        cause = "the CPU was asked for."
    else:
        cause = f"JAX does not see it. {_CUDA_REMEDY}"
    log.warning("Running on the CPU, although this machine has an %s: %s", gpus[0], cause)


def _nvidia_gpus() -> list[str]:
    """Returns the names of the GPUs that nvidia-smi lists, whether or not JAX can use them."""
    query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
    try:
        return subprocess.run(query, capture_output=True, text=True, timeout=10, check=True).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):
        return []


# Precision


def cuda_capability(device: Device) -> float | None:
    """Returns an NVIDIA GPU's compute capability, such as 8.0, and None for any other device."""
    if device.platform != "gpu":
        return None
    capability = str(device.compute_capability)
    return float(capability) if re.fullmatch(r"\d+\.\d+", capability) else None  # AMD's is a name, such as gfx942


def has_bf16(device: Device) -> bool:
    """Returns whether the device multiplies bf16 matrices in hardware."""
    if device.platform == "cpu":
        return _CPU_INFO.exists() and "avx512_bf16" in _CPU_INFO.read_text().split()
    capability = cuda_capability(device)
    return capability is None or capability >= 8


def accelerator_precision(device: Device, with_bf16: bool, models: Sequence[ModelConfig]) -> str:
    """Returns the precision that `auto` means on a GPU or a TPU. All of these models must be able to run in it."""
    if with_bf16 and not any(model.family.suffers_in_bf16 for model in models):
        return "bf16"
    if device.platform != "gpu" or any(model.family.overflows_fp16 for model in models):
        return "fp32"
    return "fp16"


def compute_dtype(precision: str, device: Device) -> str:
    """Returns the dtype of the activations. A CPU without bf16 can emulate it, but a GPU before Ampere cannot."""
    if precision == "bf16" and not has_bf16(device):
        if device.platform != "cpu":
            raise UserError(f"The precision asked for is bf16, which the {device.device_kind} lacks. Use auto.")
        log.warning("This CPU lacks avx512_bf16, so bf16 may be slower than fp32.")
    return DTYPES[precision]


# Peak speed


def peak_flops(devices: list[Device], dtype: np.dtype) -> float:
    """Returns the peak FLOP/s of these devices together, for the MFU: from the data sheet if known, else measured."""
    device = next(device for device in devices if device.process_index == jax.process_index())
    listed = [tflops for name, tflops in _TFLOPS.items() if re.search(rf"\b{name}\b", device.device_kind)]
    per_device = listed[0] * 1e12 if listed and dtype != jnp.float32 else _matmul_flops_once(device, dtype)
    if device.platform == "cpu":  # a host's virtual CPU devices all share the same cores
        return per_device * jax.process_count()
    return per_device * len(devices)


def matmul_flops(device: Device, dtype: np.dtype) -> float:
    """Times a few large matmuls on the device, and returns the FLOP/s of the fastest."""
    size = 1536 if device.platform == "cpu" else 8192
    matrix = jax.device_put(np.ones((size, size), dtype), device)
    precision = "highest" if dtype == jnp.float32 else None
    # Asked for a bf16 result, XLA would multiply in fp32 on a CPU.
    result_dtype = jnp.float32 if device.platform == "cpu" else dtype
    seconds = []
    for _ in range(6):
        start = time.perf_counter()
        jnp.matmul(matrix, matrix, precision=precision, preferred_element_type=result_dtype).block_until_ready()
        seconds.append(time.perf_counter() - start)
    return 2 * size**3 / min(seconds)


_matmul_flops_once = functools.cache(matmul_flops)


# Memory. A CPU device has no `memory_stats()`, so its figures are those of the machine and of this process.


def free_memory(devices: list[Device]) -> int:
    """Returns how many bytes each of these local devices can still allocate."""
    device = devices[0]
    if device.platform != "cpu":
        jax.device_put(0, device).block_until_ready()  # JAX creates its memory pool for the first array
    stats = device.memory_stats()
    if stats:
        capacity = stats["bytes_limit"]
        is_preallocated = os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE") not in ("false", "False", "0")
        if is_preallocated and stats.get("pool_bytes"):
            capacity = stats["pool_bytes"]  # this is below the limit if another process holds part of the GPU
        return capacity - stats["bytes_in_use"]

    available = psutil.virtual_memory().available
    for limit in _cgroup_limits():
        available = min(available, limit - psutil.Process().memory_info().rss)
    return available // len(devices)


def total_memory(device: Device) -> int:
    """Returns the device's whole memory in bytes, free or not. For a CPU, that includes the swap space."""
    stats = device.memory_stats()
    if stats:
        return stats["bytes_limit"]
    return psutil.virtual_memory().total + psutil.swap_memory().total


def used_memory(device: Device) -> int:
    """Returns how many bytes are in use now."""
    stats = device.memory_stats()
    if stats:
        return stats["bytes_in_use"]
    return psutil.Process().memory_info().rss


def peak_memory(device: Device) -> int:
    """Returns the largest number of bytes that has been in use so far."""
    stats = device.memory_stats()
    if stats:
        # A TPU counts a program's scratch memory as reserved, and not as in use.
        return stats["peak_bytes_in_use"] + stats.get("peak_bytes_reserved", 0)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if psutil.MACOS else peak * 1024  # Linux reports it in KiB


def compiled_bytes(program: jax.stages.Compiled) -> int:
    """Returns the peak memory of a compiled program on each device, according to the compiler."""
    memory: Any = program.memory_analysis()
    inputs_and_outputs = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return inputs_and_outputs + memory.temp_size_in_bytes


def release_heap() -> None:
    """Makes glibc return freed memory to the system. After a compilation, it would keep hundreds of megabytes."""
    if not psutil.LINUX:
        return
    libc = ctypes.CDLL(None)
    if hasattr(libc, "malloc_trim"):  # musl has none
        libc.malloc_trim(0)


def _cgroup_limits() -> list[int]:
    """Returns the memory limits that a container or Slurm has put on this process. psutil does not see these."""
    membership = Path("/proc/self/cgroup")
    if not membership.exists():
        return []
    limits = []
    for line in membership.read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        name = "memory.limit_in_bytes" if controllers else "memory.max"  # cgroup v1, or else v2
        for folder in (group, *Path(group).parents):  # the limit of a parent group applies too
            file = Path(f"/sys/fs/cgroup/{controllers}{folder}", name)
            limit = file.read_text().strip() if file.exists() else ""
            if limit.isdigit():  # a group without a limit has "max"
                limits.append(int(limit))
    return limits
