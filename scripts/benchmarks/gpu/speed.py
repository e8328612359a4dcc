"""The step's speed: as jaxlm plans it, beside PyTorch's, and under other settings."""

import statistics
from typing import Any

from benchmarks import train
from benchmarks.gpu.job import Job
from benchmarks.table import table
from jaxlm.config import Config, updated
from jaxlm.errors import UserError


def measure_step(job: Job) -> None:
    from jaxlm.parallel.devices import peak_memory

    plan, speeds = train.time_steps(job.dense)
    speed, peak = statistics.median(speeds), peak_memory(plan.mesh.local_devices[0])
    rows, length = job.dense.train.batch_size, job.dense.data.seq_len
    how = f"micro-batch {plan.micro_batch_size}, {plan.precision}, {plan.model.execution.attention} attention"
    job.note(f"{job.dense.name}, {rows} x {length:,}", how)
    job.note("tokens/s", f"{speed:,.0f} ({min(speeds):,.0f} to {max(speeds):,.0f})")
    job.note("MFU", f"{speed * plan.flops_per_token / plan.peak_flops:.1%} of {plan.peak_flops / 1e12:.3g} TFLOP/s")
    job.note("peak memory", f"{peak / 1e9:.1f} GB; planned {plan.step_bytes / 1e9:.1f} GB")


def race_pytorch(job: Job) -> None:
    job.write(table(train.against(job.dense, job.peers, turns=2)))


def sweep_settings(job: Job) -> None:
    """Changes one setting at a time, on shallow models."""
    from jaxlm.launch.devices import plan_devices
    from jaxlm.runs.progress import Progress

    planned = plan_devices(updated(job.dense, {"parallel.device_count": 1}), Progress()).micro_batch_size
    smaller = [size for size in range(planned - 1, 0, -1) if job.dense.train.batch_size % size == 0][:2]
    dense = updated(job.dense, {"model.num_hidden_layers": job.sweep_layers, "train.micro_batch_size": planned})
    sparse = updated(job.sparse, {"model.num_hidden_layers": job.sweep_layers})
    packed = {"data.mask_documents": True}
    trials: list[tuple[Config, dict[str, Any]]] = [
        (dense, {}),
        *((dense, packed | {"kernels.attention": kernel}) for kernel in ("cudnn", "cudnn_mask")),
        *((sparse, {"kernels.experts": kernel}) for kernel in ("dense", "triton", "batched")),
        (dense, {"optimizer.kind": "muon"}),
        (dense, {"train.precision": "fp16"}),
        *((dense, {"train.micro_batch_size": size}) for size in smaller),
        *((dense, {"kernels.loss_chunk": chunk}) for chunk in (4096, 16384)),
        (dense, {"train.remat": "full"}),
        (dense, {"train.deterministic": True}),
    ]
    for config, change in trials:
        setting = ", ".join(f"{name} {value}" for name, value in change.items()) or "as planned"
        job.note(f"{config.name}, {job.sweep_layers} layers, {setting}", _describe_speed(updated(config, change)))


def _describe_speed(config: Config) -> str:
    try:
        return f"{statistics.median(train.time_steps(config)[1]):,.0f} tokens/s"
    except UserError as error:  # such as a kernel that this card lacks
        return str(error)
    except RuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return "does not fit in memory"
