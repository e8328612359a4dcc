"""Compares the values and gradients of each fast kernel with those of its reference."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from benchmarks.gpu.job import Job
from jaxlm.errors import UserError

Findings = Iterator[tuple[str, str | None]]
"""Pairs of what was checked and what is wrong with it. The second is None if the check passed."""


def check_kernels(job: Job) -> None:
    import jax

    from jaxlm.parallel.devices import has_bf16

    device = jax.devices()[0]
    dtype = "bfloat16" if has_bf16(device) else "float16"
    faults = 0
    for findings in (_check_attention(job, device, dtype), _check_loss(dtype), _check_experts(job, device, dtype)):
        for subject, fault in findings:
            job.note(subject, fault or "matches its reference")
            if fault is not None:
                faults += 1
    if faults:
        raise UserError(f"{faults} check(s) failed on the {device.device_kind}. Ignore the speed of those kernels.")


def _check_attention(job: Job, device: Any, dtype: str) -> Findings:
    from jaxlm.kernels.attention import KERNELS, self_check
    from jaxlm.models.execution import Workload, attention_shape

    time = job.dense.data.seq_len
    plain = attention_shape(job.dense.model, Workload(time, masked=False), dtype)
    latent = attention_shape(job.sparse.model, Workload(time, masked=False), dtype)
    packed = plain._replace(masked=True)
    cases = [
        ("cudnn", "whole rows", plain),
        ("cudnn", "documents and an odd length", packed._replace(time=time + 1)),
        ("cudnn", job.sparse.model.model_type, latent),
        ("cudnn_mask", "documents and heads of 128", packed._replace(qk=128, v=128)),
        ("triton", "documents and an odd length", packed._replace(time=time + 1)),
        ("triton", "shared prompts and heads of 128", packed._replace(qk=128, v=128, branched=True)),
        ("triton", "a window and heads of 256", plain._replace(qk=256, v=256, window=time // 4)),
        ("blockwise", "documents", packed._replace(time=256)),
    ]
    for name, case, shape in cases:
        subject = f"{name} attention in {dtype}, {case}"
        obstacle = KERNELS[name].obstacle(device, shape)
        if obstacle:
            job.note(subject, f"not checked, as it {obstacle}")
        else:
            yield subject, self_check(name, shape)


def _check_loss(dtype: str) -> Findings:
    """The loss has separate code for fp16, so that is checked even on a card that has bf16."""
    from jaxlm.kernels import cross_entropy
    from jaxlm.kernels.choice import disagreement

    random = np.random.default_rng(0)
    rest: dict[str, Any] = {"targets": random.integers(1000, size=512), "weights": np.ones(512, np.float32)}
    chunked = functools.partial(cross_entropy.chunked, **rest, chunk=128)
    reference = functools.partial(cross_entropy.reference, **rest)
    for narrow in dict.fromkeys([dtype, "float16"]):
        for case, spread in {"small logits": 0.1, "large logits": 3}.items():
            hidden = random.normal(size=(512, 64))
            head = random.normal(0, spread, (1000, 64))
            inputs = {"input": hidden.astype(narrow), "head": head.astype(narrow)}
            yield f"the loss in {narrow}, {case}", disagreement(chunked, reference, inputs)


def _check_experts(job: Job, device: Any, dtype: str) -> Findings:
    import jax.numpy as jnp

    from jaxlm.kernels.choice import disagreement
    from jaxlm.kernels.grouped_matmul import KERNELS, Shape
    from jaxlm.models.moe import Experts
    from jaxlm.models.weights import weights_of, with_weights

    shape = Shape(experts=4, per_token=2, width=128, inner=256, dtype=dtype)
    random = np.random.default_rng(0)
    chosen = random.random((256, shape.experts)).argsort(1)[:, : shape.per_token]
    shares = random.random(chosen.shape, np.float32)
    layer = Experts(shape.experts, shape.width, shape.inner)
    matrices = {name: random.normal(0, 0.1, like.shape).astype(dtype) for name, like in weights_of(layer).items()}
    inputs = {"input": random.normal(size=(256, shape.width)).astype(dtype)} | matrices

    def run(kernel: str, x: Any, *values: Any) -> Any:
        filled = with_weights(layer, dict(zip(matrices, values, strict=True)))
        return filled(x, jnp.asarray(chosen), jnp.asarray(shares), kernel)

    for name, kernel in KERNELS.items():
        if "gpu" not in kernel.platforms:
            continue
        subject = f"{name} experts in {dtype}"
        obstacle = kernel.obstacle(device, shape)
        if obstacle:
            job.note(subject, f"not checked, as it {obstacle}")
        else:
            yield subject, disagreement(functools.partial(run, name), functools.partial(run, "reference"), inputs)
