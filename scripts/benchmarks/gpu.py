"""Everything to know of a new GPU: whether the kernels are right, which settings are fastest, and the lead."""

import os
import statistics
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks import train
from benchmarks.processes import in_fresh_process
from benchmarks.table import Row
from jaxlm.config import Config, load_config, updated
from jaxlm.errors import UserError
from jaxlm.files import cache_root


def compare(
    config: str = "smollm2_135m",
    experts_config: str = "deepseek_v3_small",
    sweep_layers: int = 4,
    peers: tuple[str, ...] = ("compile",),
    allow_cpu: bool = False,
) -> list[Row]:
    """Checks the kernels, sweeps one setting at a time on a shallow model, and runs the best at full depth.

    Args:
        config: A dense model.
        experts_config: A mixture of experts.
        sweep_layers: The depth of the sweep's models. Compiling takes most of the time, and grows with it.
        peers: As for `train`. With none, PyTorch is not needed.
        allow_cpu: Go on with no GPU, to try this command itself.
    """
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(cache_root() / "xla"))  # each sweep repeats the last's best
    dense, sparse = load_config(config), load_config(experts_config)
    print(in_fresh_process(_check_kernels, dense, sparse, allow_cpu))
    rows: list[Row] = []

    def sweep(base: Config, setting: str, values: list[Any]) -> Config:
        """The config with the fastest of these values."""
        speeds = {}
        for value in values:
            print(f"{setting} {value}", file=sys.stderr)
            shallow = updated(base, {setting: value, "model.num_hidden_layers": sweep_layers})
            try:
                speeds[value] = train.against(shallow, peers=(), turns=2)[0].figures["jaxlm"]
            except RuntimeError as error:
                if "RESOURCE_EXHAUSTED" not in str(error):
                    raise
                print("It does not fit in memory.", file=sys.stderr)
        if not (ranked := sorted(speeds, key=lambda value: -statistics.median(speeds[value]))):
            raise UserError(f"{base.name} does not fit in memory with any {setting}. Give a smaller config.")
        figures = {f"{setting} {value}": speeds[value] for value in ranked}
        rows.append(Row(f"{base.name}, {sweep_layers} layers", "tokens/s", figures, {}))
        return updated(base, {setting: ranked[0]})

    best = sweep(dense, "train.micro_batch_size", in_fresh_process(_largest_micro_batches, dense))
    best = sweep(best, "kernels.loss_chunk", [4096, 16384])
    best = sweep(best, "train.remat", ["none", "full"])
    sweep(sparse, "kernels.experts", ["batched", "loop"])
    return rows + train.against(best, peers, turns=3)


def _largest_micro_batches(config: Config) -> list[int]:
    """The one that jaxlm would choose at full depth, and two smaller."""
    from jaxlm.checkpoints.progress import Progress
    from jaxlm.training.plan import make_plan

    largest = make_plan(updated(config, {"parallel.device_count": 1}), Progress()).micro_batch_size
    return [size for size in range(largest, 0, -1) if config.train.batch_size % size == 0][:3]


def _check_kernels(dense: Config, sparse: Config, allow_cpu: bool) -> str:
    import jax

    from jaxlm.kernels import cross_entropy, grouped_matmul
    from jaxlm.kernels.selection import disagreement, self_check
    from jaxlm.parallel.devices import compute_dtype

    device, random = jax.devices()[0], np.random.default_rng(0)
    if device.platform != "gpu" and not allow_cpu:
        raise UserError("JAX finds no GPU, so nothing is measured. Install a CUDA extra: pip install 'jaxlm[cuda13]'.")
    dtype, faults = compute_dtype("auto", device), {}
    for model, masked in ((dense.model, False), (dense.model, True), (sparse.model, False)):
        for name in ["blockwise"] if dtype == np.float32 else ["blockwise", "cudnn"]:
            label = f"{name} attention, {model.model_type}{', with documents' if masked else ''}"
            faults[label] = self_check(name, dtype, model, 256, masked)

    targets, weights = jax.numpy.asarray(random.integers(1000, size=512)), jax.numpy.ones(512)
    faults["chunked loss"] = disagreement(
        lambda x, head: cross_entropy.chunked(x, head, targets, weights, 128),
        lambda x, head: cross_entropy.reference(x, head, targets, weights),
        {"input": random.normal(size=(512, 64)).astype(dtype), "head": random.normal(0, 0.1, (1000, 64)).astype(dtype)},
    )
    layout = grouped_matmul.tiling(jax.numpy.asarray(random.integers(4, size=(256, 2))), 4, 128)

    def experts(name: str) -> Callable[..., Any]:
        kernel = grouped_matmul.KERNELS[name]
        return lambda x, matrices: grouped_matmul.combine(
            kernel(grouped_matmul.dispatch(x, layout), matrices, layout), jax.numpy.ones((256, 2)), layout
        )

    inputs = {"input": random.normal(size=(256, 64)), "matrix": random.normal(size=(4, 96, 64))}
    for name in ("batched", "loop"):
        narrow = {key: value.astype(dtype) for key, value in inputs.items()}
        faults[f"{name} experts"] = disagreement(experts(name), experts("reference"), narrow)

    report = "\n".join(f"  {label}: {fault or 'matches its reference'}" for label, fault in faults.items())
    if any(faults.values()):
        raise UserError(f"A kernel is wrong on the {device.device_kind}, so its speed means nothing.\n{report}")
    return f"Kernels on the {device.device_kind}, in {dtype}, values and gradients:\n{report}\n"
