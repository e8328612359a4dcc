"""Each fast path against its reference, in values and gradients."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from benchmarks.gpu.job import Job
from jaxlm.errors import UserError

Findings = Iterator[tuple[str, str | None]]
"""What was checked, and its fault if it has one."""


def check_kernels(job: Job) -> None:
    import jax

    from jaxlm.parallel.devices import compute_dtype, cuda_capability

    device = jax.devices()[0]
    dtype = compute_dtype("bf16" if device.platform == "cpu" else "auto", device)
    fused = cuda_capability(device) is not None and dtype != np.float32
    faults = 0
    for findings in (_check_attention(job, dtype, fused), _check_loss(dtype), _check_experts(dtype)):
        for subject, fault in findings:
            job.note(f"{subject} in {dtype}", fault or "matches its reference")
            faults += fault is not None
    if faults:
        raise UserError(
            f"{faults} check(s) failed on the {device.device_kind}. The speed of such a path means nothing."
        )


def _check_attention(job: Job, dtype: np.dtype, fused: bool) -> Findings:
    from jaxlm.launch.plan.kernels import self_check

    dense, sparse = job.dense.model, job.sparse.model
    if fused:
        yield "cuDNN's attention", self_check("cudnn", dtype, dense, 256, masked=False)
        yield "cuDNN's attention with documents and an odd length", self_check("cudnn", dtype, dense, 257, masked=True)
        yield f"cuDNN's attention for {sparse.model_type}", self_check("cudnn", dtype, sparse, 256, masked=False)
    yield "blockwise attention with documents", self_check("blockwise", dtype, dense, 256, masked=True)


def _check_loss(dtype: np.dtype) -> Findings:
    from jaxlm.kernels import cross_entropy
    from jaxlm.launch.plan.kernels import disagreement

    random = np.random.default_rng(0)
    rest: dict[str, Any] = {"targets": random.integers(1000, size=512), "weights": np.ones(512, np.float32)}
    chunked = functools.partial(cross_entropy.chunked, **rest, chunk=128)
    for subject, spread in {"the loss": 0.1, "the loss with overflowing odds": 3}.items():
        inputs = {"input": random.normal(size=(512, 64)), "head": random.normal(0, spread, (1000, 64))}
        narrow = {name: value.astype(dtype) for name, value in inputs.items()}
        yield subject, disagreement(chunked, functools.partial(cross_entropy.reference, **rest), narrow)


def _check_experts(dtype: np.dtype) -> Findings:
    import jax.numpy as jnp

    from jaxlm.launch.plan.kernels import disagreement
    from jaxlm.models.moe import Experts
    from jaxlm.models.weights import weights_of, with_weights

    random = np.random.default_rng(0)
    chosen, shares = random.random((256, 4)).argsort(1)[:, :2], random.random((256, 2), np.float32)
    shapes = weights_of(Experts(4, 64, 96))
    inputs = {"input": random.normal(size=(256, 64))} | {x: random.normal(0, 0.1, shapes[x].shape) for x in shapes}
    narrow = {name: value.astype(dtype) for name, value in inputs.items()}

    def run(kernel: str, x: Any, *matrices: Any) -> Any:
        layer = with_weights(Experts(4, 64, 96), dict(zip(shapes, matrices, strict=True)))
        return layer(x, jnp.asarray(chosen), jnp.asarray(shares), kernel)

    for kernel in ("dense", "batched"):
        fault = disagreement(functools.partial(run, kernel), functools.partial(run, "reference"), narrow)
        yield f"{kernel} experts", fault
