"""How fast devices can multiply matrices at best, which is what MFU is set against."""

import functools
import re
import time

import jax
import jax.numpy as jnp
import numpy as np

from jaxlm.parallel.devices import Device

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
