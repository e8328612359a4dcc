"""What `train.precision auto` means for a run."""

import logging

from jaxlm.checkpoints.progress import Progress
from jaxlm.config import Config
from jaxlm.parallel.devices import Device, has_bf16
from jaxlm.parallel.hosts import gather

log = logging.getLogger(__name__)

CPU_BF16_WIDTH = 512
"""A narrow model spends its time outside the matmuls, where bf16 adds casts. `benchmark.py precision` shows where."""


def choose_precision(config: Config, progress: Progress, device: Device) -> str:
    """fp32 or bf16: the one that is set, or else the one that the run has had so far, or else the faster."""
    native = all(gather(int(has_bf16(device))))  # every host takes part, whatever its settings
    if config.train.precision != "auto":
        return config.train.precision
    on_cpu = device.platform == "cpu"
    faster = "bf16" if native and (not on_cpu or config.model.hidden_size >= CPU_BF16_WIDTH) else "fp32"
    so_far = progress.precision
    if so_far is None and on_cpu and not progress.untouched:  # jaxlm 0.1 kept no record, and took fp32 on every CPU
        so_far = "fp32"
    if so_far in (None, faster):
        return faster
    if so_far == "bf16" and not native and not on_cpu:
        log.warning("The run has been in bf16, which the %s lacks, so it goes on in fp32.", device.device_kind)
        return "fp32"
    log.info("The run goes on in %s, as it began. A new one here would take --train.precision %s.", so_far, faster)
    return so_far
