"""The learning rate of each step."""

import logging
import math
from dataclasses import dataclass
from typing import Self

from jaxlm.config import OptimizerConfig

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Schedule:
    """A linear rise that reaches the peak on the last warm-up step, then torch's `CosineAnnealingLR`."""

    peak: float
    final: float
    warmup: int
    steps: int

    @classmethod
    def fitted(cls, config: OptimizerConfig, steps: int) -> Self:
        warmup = config.warmup_steps
        if warmup > steps / 2:
            warmup = steps // 10
            log.info("Warm-up shrinks from %d to %d steps, to fit a run of %d.", config.warmup_steps, warmup, steps)
        return cls(config.lr, config.lr * config.final_lr_ratio, warmup, steps)

    def __call__(self, done: int) -> float:
        """The rate of the update that follows `done` updates."""
        if done < self.warmup:
            return self.peak * (done + 1) / self.warmup
        decayed = (done - self.warmup) / (self.steps - self.warmup)
        return self.final + (self.peak - self.final) * (1 + math.cos(math.pi * decayed)) / 2
