"""NVIDIA's cards as XLA's compiler sees them.

This is the one file that uses private parts of JAX.
"""

from typing import Any, NamedTuple

from jax._src.cudnn import fused_attention_stablehlo
from jax.experimental import topologies

from jaxlm.errors import UserError

_CUDA_VERSION = "13.0.0"
_CUDNN_MAJOR = 9
_CUDNN_MINOR = 26


class Card(NamedTuple):
    """The figures are from NVIDIA's data sheets."""

    name: str
    capability: float
    multiprocessors: int
    clock_ghz: float
    memory_gib: float
    """The memory that the driver leaves for programs."""
    bandwidth_gb: int
    l2_cache_mib: int

    @property
    def memory_bytes(self) -> int:
        return int(self.memory_gib * 2**30)


class _Multiprocessor(NamedTuple):
    """The figures are from the CUDA programming guide's table of compute capabilities."""

    fp32_units: int
    shared_memory_kib: int
    threads: int
    blocks: int


CARDS = {
    "t4": Card("Tesla T4", 7.5, 40, 1.59, 14.7, 320, 4),
    "a100": Card("NVIDIA A100-SXM4-40GB", 8.0, 108, 1.41, 39.4, 1555, 40),
    "3090": Card("NVIDIA GeForce RTX 3090", 8.6, 82, 1.70, 23.6, 936, 6),
    "l4": Card("NVIDIA L4", 8.9, 58, 2.04, 22.0, 300, 48),
    "4090": Card("NVIDIA GeForce RTX 4090", 8.9, 128, 2.52, 23.6, 1008, 72),
    "h100": Card("NVIDIA H100 80GB HBM3", 9.0, 132, 1.98, 79.0, 3350, 50),
    "b200": Card("NVIDIA B200", 10.0, 148, 1.97, 178.0, 7700, 126),
    "5090": Card("NVIDIA GeForce RTX 5090", 12.0, 170, 2.41, 31.4, 1792, 96),
}
_MULTIPROCESSORS = {
    7.5: _Multiprocessor(64, 64, 1024, 16),
    8.0: _Multiprocessor(64, 164, 2048, 32),
    8.6: _Multiprocessor(128, 100, 1536, 16),
    8.9: _Multiprocessor(128, 100, 1536, 24),
    9.0: _Multiprocessor(128, 228, 2048, 32),
    10.0: _Multiprocessor(128, 228, 2048, 32),
    12.0: _Multiprocessor(128, 100, 1536, 24),
}


def find_card(target: str) -> Card:
    if target.lower() not in CARDS:
        raise UserError(f"--target {target} is not a known card. Use one of {', '.join(CARDS)}.")
    return CARDS[target.lower()]


def make_devices(card: Card, count: int) -> list[Any]:
    """Returns one host's devices to compile for, and patches JAX's fused attention to see this card from now on."""
    vars(fused_attention_stablehlo).update(cudnn_answers(card))
    fields = " ".join(f"{name}: {value}" for name, value in _device_info(card).items())
    target = f'platform_name: "CUDA" device_description_str: "{card.name}" '
    target += f"dnn_version_info {{ major: {_CUDNN_MAJOR} minor: {_CUDNN_MINOR} }} gpu_device_info {{ {fields} }}"
    try:
        return topologies.get_topology_desc("gpu", "cuda", target_config=target, topology=f"1x1x{count}").devices
    except RuntimeError as error:
        raise UserError(f"This JAX cannot compile for CUDA ({error}). Use make compile-gpu.") from error


def cudnn_answers(card: Card) -> dict[str, Any]:
    """Returns replacements for the functions by which JAX's fused attention asks the device what it is."""
    return {
        "check_cudnn_version": lambda: 10_000 * _CUDNN_MAJOR + 100 * _CUDNN_MINOR,
        "check_compute_capability": lambda least: card.capability >= float(least),
        "is_cuda_compute_capability_equal": lambda other: card.capability == float(other),
    }


def _device_info(card: Card) -> dict[str, object]:
    """The fields of XLA's GpuDeviceInfoProto."""
    major, minor = str(card.capability).split(".")
    features = "feature_extension: ACCELERATED_FEATURES" if card.capability >= 9 else ""
    multiprocessor = _MULTIPROCESSORS[card.capability]
    reserved_kib = 1 if card.capability >= 8 else 0
    return {
        "cuda_compute_capability": f"{{ major: {major} minor: {minor} {features} }}",
        "core_count": card.multiprocessors,
        "fpus_per_core": multiprocessor.fp32_units,
        "clock_rate_ghz": card.clock_ghz,
        "device_memory_size": card.memory_bytes,
        "memory_bandwidth": card.bandwidth_gb * 10**9,
        "l2_cache_size": card.l2_cache_mib << 20,
        "shared_memory_per_block": 48 << 10,
        "shared_memory_per_block_optin": (multiprocessor.shared_memory_kib - reserved_kib) << 10,
        "reserved_shared_memory_per_block": reserved_kib << 10,
        "shared_memory_per_core": multiprocessor.shared_memory_kib << 10,
        "max_blocks_per_multiprocessor": multiprocessor.blocks,
        "registers_per_block_limit": 1 << 16,
        "registers_per_core_limit": 1 << 16,
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "threads_per_core_limit": multiprocessor.threads,
        "thread_dim_limit_x": 1024,
        "thread_dim_limit_y": 1024,
        "thread_dim_limit_z": 64,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 2**16 - 1,
        "block_dim_limit_z": 2**16 - 1,
        "driver_version": f'"{_CUDA_VERSION}"',
        "runtime_version": f'"{_CUDA_VERSION}"',
        "compile_time_toolkit_version": f'"{_CUDA_VERSION}"',
        "dnn_version": f'"{_CUDNN_MAJOR}.{_CUDNN_MINOR}.0"',
    }
