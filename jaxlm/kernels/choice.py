"""Chooses a kernel from a table of records. One that only a device can confirm has to match the reference there."""

import functools
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import jax
import numpy as np

from jaxlm.errors import UserError
from jaxlm.parallel.devices import Device, cuda_capability

log = logging.getLogger(__name__)

Shape = TypeVar("Shape")
"""The sizes and the dtype that a kernel is needed for."""

_TOLERANCE = 0.03  # of the largest value; bf16 rounding gives about 0.005, and a wrong mask about 1
_KERNEL_ERRORS = (RuntimeError, ValueError, TypeError, ImportError, AttributeError)  # the last two: a newer JAX


@dataclass(frozen=True, kw_only=True)
class Kernel(Generic[Shape]):
    """Where a kernel applies. Attention and experts each add the kernel's call and its memory to this record."""

    platforms: tuple[str, ...] = ("cpu", "gpu", "tpu")
    """Where `auto` considers it."""
    obstacle: Callable[[Device, Shape], str | None] = lambda device, shape: None
    """Why it does not suit this device and these sizes, or None if it does."""
    fused: bool = False
    """A fused kernel is code for one kind of device, and has to pass a self-check. The others run anywhere."""


def choose_kernel(
    setting: str,
    wanted: str,
    kernels: Mapping[str, Kernel[Shape]],
    device: Device,
    shapes: Sequence[Shape],
    self_check: Callable[[str, Shape], str | None],
) -> str:
    """Under `auto`, the first kernel in the table that applies to all the shapes.

    One that is asked for by name is used or refused. A name also stands for its variants, as `cudnn` does for
    `cudnn_mask`.
    """
    if wanted == "auto":
        names = [name for name, kernel in kernels.items() if device.platform in kernel.platforms]
    elif kernels[wanted].fused:
        names = [name for name in kernels if name.startswith(wanted)]
    else:
        return wanted

    def first_fault(find: Callable[[Shape], str | None]) -> str | None:
        return next(filter(None, map(find, dict.fromkeys(shapes))), None)

    faults: dict[str, str] = {}  # of the fused kernels, each with the first kernel that has it
    level = logging.INFO
    for name in names:
        kernel = kernels[name]
        fault = first_fault(functools.partial(kernel.obstacle, device))
        if kernel.fused and not fault:
            with jax.default_device(device):
                if mismatch := first_fault(functools.partial(self_check, name)):
                    fault, level = f"failed its self-check: {mismatch}", logging.WARNING
        if not fault:
            if faults and (not kernel.fused or level == logging.WARNING):
                log.log(level, "Using %s for %s, because %s.", name, setting, _list_faults(faults))
            return name
        if kernel.fused:
            faults.setdefault(fault, name)
    raise UserError(f"{setting} is {wanted}, but {_list_faults(faults)}. Use auto.")


def needs_ampere_and_16_bits(device: Device, dtype: str) -> str | None:
    """The obstacle that the fused kernels for NVIDIA's cards share."""
    if (cuda_capability(device) or 0) < 8:
        return f"needs an NVIDIA GPU from Ampere on, and the device is a {device.device_kind}"
    if dtype == "float32":
        return "needs bf16 or fp16, and the precision is fp32"
    return None


def needs_tpu_and_bf16(device: Device, dtype: str) -> str | None:
    if device.platform != "tpu":
        return f"needs a TPU, and the device is a {device.device_kind}"
    if dtype != "bfloat16":
        return f"needs bf16, and the precision is {dtype}"
    return None


def compile_error(kernel: Callable, inputs: Iterable[Any], options: dict[str, Any] | None = None) -> str | None:
    """Why the kernel and its gradients do not compile for these shapes, or None if they do. Nothing runs."""

    def both_passes(*arrays: jax.Array) -> tuple[jax.Array, ...]:
        out, pull = jax.vjp(kernel, *arrays)
        return pull(out)

    try:
        jax.jit(both_passes, compiler_options=options).lower(*inputs).compile()
    except _KERNEL_ERRORS as error:
        return f"it does not compile ({_first_line(error)})"
    return None


def disagreement(
    kernel: Callable, reference: Callable, inputs: dict[str, np.ndarray], options: dict[str, Any] | None = None
) -> str | None:
    """How a kernel's output or a gradient differs from the reference's in fp32, or None if they match."""

    def results(function: Callable, arrays: Iterable[np.ndarray]) -> list[np.ndarray]:
        def run(*arrays: jax.Array) -> tuple[jax.Array, ...]:
            out, pull = jax.vjp(function, *arrays)
            return out, *pull(np.random.default_rng(1).normal(size=out.shape).astype(out.dtype))

        return [np.asarray(x, np.float32) for x in jax.jit(run, compiler_options=options)(*arrays)]

    try:
        found = results(kernel, inputs.values())
    except _KERNEL_ERRORS as error:
        return f"it failed to run ({_first_line(error)})"
    wanted = results(reference, (x.astype(np.float32) for x in inputs.values()))
    for label, actual, expected in zip(["output", *(f"{x} gradient" for x in inputs)], found, wanted, strict=True):
        gap = np.abs(actual - expected).max() / np.abs(expected).max()
        if not gap < _TOLERANCE:
            return f"its {label} is off by {gap:.2g} of the reference's largest value"
    return None


def _list_faults(faults: Mapping[str, str]) -> str:
    return "; ".join(f"{name} {fault}" for fault, name in faults.items())


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
