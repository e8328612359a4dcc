"""Chooses a kernel that suits the device and the model's shapes.

A fused kernel, such as cuDNN's attention, runs only on one kind of device. Before it is used, it has to pass a
self-check on that device, which compares its output and its gradients with those of the plain reference.
"""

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
"""The sizes and the dtype that a kernel has to support."""

# Relative to the reference's largest value. bf16 rounding gives an error of about 0.005, and a wrong mask about 1.
_TOLERANCE = 0.03
# A newer JAX that has moved or removed a kernel raises one of the last two.
_KERNEL_ERRORS = (RuntimeError, ValueError, TypeError, ImportError, AttributeError)


@dataclass(frozen=True, kw_only=True)
class Kernel(Generic[Shape]):
    """Describes where a kernel can run. The subclasses for attention and experts add its function and memory use."""

    platforms: tuple[str, ...] = ("cpu", "gpu", "tpu")
    """The platforms on which `auto` considers the kernel."""
    obstacle: Callable[[Device, Shape], str | None] = lambda device, shape: None
    """Returns why the kernel does not suit a device and a shape, such as "needs a TPU", or None if it does."""
    fused: bool = False
    """Whether the kernel is code for one kind of device, and so needs a self-check. Other kernels run anywhere."""


def choose_kernel(
    setting: str,
    wanted: str,
    kernels: Mapping[str, Kernel[Shape]],
    device: Device,
    shapes: Sequence[Shape],
    self_check: Callable[[str, Shape], str | None],
) -> str:
    """Returns the name of the kernel to use, where `wanted` is the user's value for `setting`.

    `auto` gives the first of `kernels` that works for all the shapes. A kernel that the user names is either used or
    refused, but its name also stands for its variants: `cudnn` may give `cudnn_mask`.
    """
    if wanted == "auto":
        candidates = [name for name, kernel in kernels.items() if device.platform in kernel.platforms]
    elif kernels[wanted].fused:
        candidates = [name for name in kernels if name.startswith(wanted)]
    else:
        return wanted

    rejections: dict[str, str] = {}  # by reason, so that a reason which several fused kernels share is given once
    any_check_failed = False
    for name in candidates:
        kernel = kernels[name]
        problem = _first_problem(functools.partial(kernel.obstacle, device), shapes)
        if kernel.fused and not problem:
            with jax.default_device(device):
                failure = _first_problem(functools.partial(self_check, name), shapes)
            if failure:
                problem = f"failed its self-check: {failure}"
                any_check_failed = True
        if problem:
            if kernel.fused:
                rejections.setdefault(problem, name)
            continue

        if any_check_failed:
            log.warning("Using %s for %s, because %s.", name, setting, _describe(rejections))
        elif rejections and not kernel.fused:
            log.info("Using %s for %s, because %s.", name, setting, _describe(rejections))
        return name
    raise UserError(f"{setting} is {wanted}, but {_describe(rejections)}. Set it to auto.")


def needs_ampere_and_16_bits(device: Device, dtype: str) -> str | None:
    """Returns why the fused kernels for NVIDIA GPUs cannot run on this device in this dtype, or None if they can."""
    if (cuda_capability(device) or 0) < 8:
        return f"needs an NVIDIA GPU from Ampere on, and the device is a {device.device_kind}"
    if dtype == "float32":
        return "needs bf16 or fp16, and the precision is fp32"
    return None


def needs_tpu_and_bf16(device: Device, dtype: str) -> str | None:
    """Returns why the fused kernels for TPUs cannot run on this device in this dtype, or None if they can."""
    if device.platform != "tpu":
        return f"needs a TPU, and the device is a {device.device_kind}"
    if dtype != "bfloat16":
        return f"needs bf16, and the precision is {dtype}"
    return None


def compile_error(kernel: Callable, inputs: Iterable[Any], options: dict[str, Any] | None = None) -> str | None:
    """Compiles a kernel's forward and backward passes without running them. Returns why that fails, or None."""

    def both_passes(*arrays: jax.Array) -> tuple[jax.Array, ...]:
        out, backward = jax.vjp(kernel, *arrays)
        return backward(out)

    try:
        jax.jit(both_passes, compiler_options=options).lower(*inputs).compile()
    except _KERNEL_ERRORS as error:
        return f"it does not compile ({_first_line(error)})"
    return None


def disagreement(
    kernel: Callable, reference: Callable, inputs: dict[str, np.ndarray], options: dict[str, Any] | None = None
) -> str | None:
    """Compares a kernel's output and gradients with those of the fp32 reference. Returns how they differ, or None."""

    def output_and_gradients(function: Callable, arrays: Iterable[np.ndarray]) -> list[np.ndarray]:
        def both_passes(*arrays: jax.Array) -> tuple[jax.Array, ...]:
            out, backward = jax.vjp(function, *arrays)
            d_out = np.random.default_rng(1).normal(size=out.shape).astype(out.dtype)
            return out, *backward(d_out)

        return [np.asarray(x, np.float32) for x in jax.jit(both_passes, compiler_options=options)(*arrays)]

    try:
        of_kernel = output_and_gradients(kernel, inputs.values())
    except _KERNEL_ERRORS as error:
        return f"it failed to run ({_first_line(error)})"
    of_reference = output_and_gradients(reference, [x.astype(np.float32) for x in inputs.values()])

    labels = ["output"] + [f"{name} gradient" for name in inputs]
    for label, actual, expected in zip(labels, of_kernel, of_reference, strict=True):
        relative_error = np.abs(actual - expected).max() / np.abs(expected).max()
        if np.isnan(relative_error) or relative_error >= _TOLERANCE:
            return f"its {label} is off by {relative_error:.2g} of the reference's largest value"
    return None


def _first_problem(find_problem: Callable[[Shape], str | None], shapes: Sequence[Shape]) -> str | None:
    for shape in dict.fromkeys(shapes):  # each distinct shape once, since a self-check compiles
        problem = find_problem(shape)
        if problem:
            return problem
    return None


def _describe(rejections: Mapping[str, str]) -> str:
    return "; ".join(f"{name} {problem}" for problem, name in rejections.items())


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
