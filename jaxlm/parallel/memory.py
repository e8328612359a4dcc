"""How much memory a device has, and uses."""

import ctypes
import os
import resource
from pathlib import Path
from typing import Any

import jax
import psutil

from jaxlm.parallel.devices import Device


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
