"""Chooses the attention kernel. A fused kernel has to match the reference on this device before it is used."""

import functools
import logging
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlm.config import ModelConfig
from jaxlm.errors import UserError
from jaxlm.kernels import attention
from jaxlm.kernels.attention import DETERMINISTIC
from jaxlm.parallel.devices import Device, cuda_capability

log = logging.getLogger(__name__)

_SHORT_WINDOW = 8  # so that one position more or less shows
_TOLERANCE = 0.03  # of the largest value; bf16 rounding gives about 0.005, and a wrong mask about 1


def choose_attention(
    wanted: str,
    device: Device,
    dtype: np.dtype,
    model: ModelConfig,
    time: int,
    masked: bool,
    deterministic: bool = False,
) -> str:
    """The name of the kernel to train with. Under `auto` a failure falls back; a kernel asked for by name fails."""
    if wanted in ("reference", "blockwise"):
        return wanted
    if cuda_capability(device) is None:
        if wanted == "auto":
            return "blockwise"
        fault: str | None = f"it needs an NVIDIA GPU, and the device is a {device.device_kind}"
    elif dtype != jnp.bfloat16:
        fault = f"it needs bf16, and the precision is {dtype}"
    else:
        with jax.default_device(device):
            fault = self_check("cudnn", dtype, model, 256 + time % 2, masked, deterministic)
    if fault is None:
        log.info("cuDNN flash attention matches the reference in values and gradients.")
        return "cudnn"
    if wanted == "cudnn":
        raise UserError(f"kernels.attention is cudnn, but {fault}. Use auto or blockwise.")
    log.warning("Using blockwise attention in place of cuDNN's, because %s.", fault)
    return "blockwise"


def self_check(
    name: str, dtype: np.dtype, model: ModelConfig, time: int, masked: bool, deterministic: bool = False
) -> str | None:
    """Why an attention kernel cannot be trusted on heads of this shape, or None if it can."""
    random = np.random.default_rng(0)
    heads, kv_heads, width = model.num_attention_heads, model.kv_heads, model.head_size
    shapes = {"query": (heads, width), "key": (kv_heads, width), "value": (kv_heads, model.value_size)}
    segment_ids = np.stack([np.arange(time) // 50, np.arange(time) // 90]) if masked else None
    inputs = {label: random.normal(size=(2, time, *shape)).astype(dtype) for label, shape in shapes.items()}

    def check(*settings: object) -> str | None:
        return disagreement(
            lambda *qkv: attention.KERNELS[name](*qkv, *settings),
            lambda *qkv: attention.KERNELS["reference"](*qkv, *settings),
            inputs,
            DETERMINISTIC if deterministic else None,
        )

    slides = any(layer.window for layer in model.layers)
    return check(segment_ids, width**-0.5) or (check(segment_ids, width**-0.5, _SHORT_WINDOW) if slides else None)


def disagreement(
    kernel: Callable, reference: Callable, inputs: dict[str, np.ndarray], options: dict[str, Any] | None = None
) -> str | None:
    """How a kernel's output or a gradient differs from the reference's in fp32, or None if they match."""

    def results(function: Callable, arrays: Iterable[np.ndarray]) -> list[np.ndarray]:
        @functools.partial(jax.jit, compiler_options=options)
        def run(*arrays: jax.Array) -> tuple[jax.Array, ...]:
            out, pull = jax.vjp(function, *arrays)
            return out, *pull(np.random.default_rng(1).normal(size=out.shape).astype(out.dtype))

        return [np.asarray(x, np.float32) for x in run(*arrays)]

    try:
        found = results(kernel, inputs.values())
    except (RuntimeError, ValueError, TypeError) as error:
        return f"it failed to run ({str(error).strip().splitlines()[0]})"
    wanted = results(reference, (x.astype(np.float32) for x in inputs.values()))
    for label, actual, expected in zip(["output", *(f"{x} gradient" for x in inputs)], found, wanted, strict=True):
        gap = np.abs(actual - expected).max() / np.abs(expected).max()
        if not gap < _TOLERANCE:
            return f"its {label} is off by {gap:.2g} of the reference's largest value"
    return None
