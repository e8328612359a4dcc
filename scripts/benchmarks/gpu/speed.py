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
    speed = statistics.median(speeds)
    peak = peak_memory(plan.mesh.local_devices[0])
    how = f"micro-batch {plan.micro_batch_size}, {plan.precision}, {plan.model.execution.attention} attention"
    job.note(f"{job.dense.name}, {job.dense.train.batch_size} x {job.dense.data.seq_len:,}", how)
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
    trials: list[tuple[Config, dict[str, Any]]] = [
        (dense, {}),
        (dense, {"kernels.attention": "triton"}),
        (dense, {"data.mask_documents": True, "kernels.attention": "triton"}),
        (dense, {"data.mask_documents": True, "kernels.attention": "cudnn"}),
        (dense, {"data.mask_documents": True, "kernels.attention": "cudnn_mask"}),
        (sparse, {"kernels.experts": "dense"}),
        (sparse, {"kernels.experts": "triton"}),
        (sparse, {"kernels.experts": "batched"}),
        (dense, {"optimizer.kind": "muon"}),
        (dense, {"train.precision": "fp16"}),
        *((dense, {"train.micro_batch_size": size}) for size in smaller),
        (dense, {"kernels.loss_chunk": 4096}),
        (dense, {"kernels.loss_chunk": 16384}),
        (dense, {"train.remat": "full"}),
        (dense, {"train.deterministic": True}),
    ]
    for config, change in trials:
        setting = ", ".join(f"{name} {value}" for name, value in change.items()) or "as planned"
        job.note(f"{config.name}, {job.sweep_layers} layers, {setting}", _describe_speed(updated(config, change)))


def _describe_speed(config: Config) -> str:
    try:
        _, speeds = train.time_steps(config)
    except UserError as error:  # such as a kernel that this card lacks
        return str(error)
    except RuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return "does not fit in memory"
    return f"{statistics.median(speeds):,.0f} tokens/s"
