"""An H100 as XLA's compiler sees it, and what a program compiled for one consists of.

This is the one file that uses private parts of JAX.
"""

import collections
import re
from typing import Any

from jax._src.cudnn import fused_attention_stablehlo
from jax.experimental import topologies

from jaxlm.errors import UserError

MEMORY_BYTES = 79 * 2**30
_CUDA, _CUDNN = "13.0.0", (9, 12)

# The fields of XLA's GpuDeviceInfoProto, for an H100 SXM.
_DEVICE_INFO = {
    "cuda_compute_capability": "{ major: 9 minor: 0 feature_extension: ACCELERATED_FEATURES }",
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "device_memory_size": MEMORY_BYTES,
    "memory_bandwidth": 3_350_000_000_000,
    "l2_cache_size": 50 << 20,
    "device_interconnect_info": "{ active_links: 18 }",
    "shared_memory_per_block": 48 << 10,
    "shared_memory_per_block_optin": 227 << 10,
    "shared_memory_per_core": 228 << 10,
    "registers_per_block_limit": 1 << 16,
    "registers_per_core_limit": 1 << 16,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    **{f"thread_dim_limit_{axis}": limit for axis, limit in zip("xyz", (1024, 1024, 64), strict=True)},
    **{f"block_dim_limit_{axis}": (1 << bits) - 1 for axis, bits in zip("xyz", (31, 16, 16), strict=True)},
    **{f"{part}_version": f'"{_CUDA}"' for part in ("driver", "runtime", "compile_time_toolkit")},
    "dnn_version": '"{}.{}.0"'.format(*_CUDNN),
}

_INSTRUCTION = re.compile(r"(?m)^ +(?:ROOT )?%\S+ = (.*?) ([a-z][a-z-]*)\((.*)")
_COLLECTIVES = ("all-gather", "all-reduce", "reduce-scatter", "all-to-all", "collective-permute")


def describe_h100s(count: int) -> list[Any]:
    """Devices to compile for. From here on, JAX's fused attention believes that it runs on one."""
    vars(fused_attention_stablehlo).update(cudnn_answers())
    fields = " ".join(f"{name}: {value}" for name, value in _DEVICE_INFO.items())
    target = 'platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3" '
    target += f"dnn_version_info {{ major: {_CUDNN[0]} minor: {_CUDNN[1]} }} gpu_device_info {{ {fields} }}"
    try:
        return topologies.get_topology_desc("h100", "cuda", target_config=target, topology=f"1x1x{count}").devices
    except RuntimeError as error:
        raise UserError(f"This JAX cannot compile for CUDA ({error}). Use make compile-h100.") from error


def cudnn_answers() -> dict[str, Any]:
    """In place of the functions by which JAX's fused attention asks the device what it is."""
    return {
        "check_cudnn_version": lambda: 10_000 * _CUDNN[0] + 100 * _CUDNN[1],
        "check_compute_capability": lambda least: float(least) <= 9,
        "is_cuda_compute_capability_equal": "9.0".__eq__,
    }


def count_operations(hlo: str) -> tuple[collections.Counter[str], collections.Counter[str]]:
    """The kernels and the collectives that one run of an optimized program launches, by kind.

    A loop counts by its trips, and a conditional as its true branch, which is the usual one in jaxlm's step.
    """
    bodies = {
        "ENTRY" if entry else name: body
        for entry, name, body in re.findall(r"(?ms)^(ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", hlo)
    }
    kernels, collectives = collections.Counter[str](), collections.Counter[str]()

    def visit(name: str, runs: int) -> None:
        for result, opcode, rest in _INSTRUCTION.findall(bodies[name]):
            opcode = opcode.removesuffix("-start")
            callee = re.search(r"(?:body|calls|to_apply|true_computation)=%([\w.-]+)", rest)
            trips = re.search(r'"known_trip_count":\{"n":"(\d+)"', rest)
            if callee and opcode in ("while", "conditional", "call", "async"):
                visit(callee[1], runs * int(trips[1] if trips else 1))
            elif opcode in _COLLECTIVES:
                dtypes = sorted(set(re.findall(r"(\w+)\[", result)))
                collectives[f"{opcode} of {' and '.join(dtypes)}"] += runs
            elif "__cudnn$fmha" in rest:
                kernels["cuDNN attention"] += runs
            elif "__cublas" in rest or (callee and " dot(" in bodies[callee[1]]):
                kernels["matmul"] += runs
            elif opcode in ("fusion", "custom-call", "copy", "sort"):
                kernels["other"] += runs

    visit("ENTRY", 1)
    return kernels, collectives
