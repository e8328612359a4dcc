"""The learning rate of each step."""

import functools
import logging
import math
from dataclasses import dataclass, field, replace

import jax
import numpy as np
import optax

from jaxlm.config import Config, ScheduleConfig

log = logging.getLogger(__name__)

_BLOCK = 4096


@dataclass(frozen=True)
class Schedule:
    config: ScheduleConfig
    peak: float
    steps: int
    start: int = 0
    """The steps of the run that come before this schedule."""
    rewarm: tuple[int, float] | None = field(default=None, repr=False, compare=False)
    """For a run that was extended: the steps done by then, and the rate from which it warms up again."""

    @property
    def warmup(self) -> int:
        steps = _steps(self.config.warmup, self.steps)
        return self.steps // 10 if self.config.warmup >= 1 and steps > self.steps / 2 else steps

    def __call__(self, done: int) -> float:
        """The rate of the update that follows `done` steps of the run. The last step of the warm-up has the peak."""
        if self.config.kind == "one_cycle":
            rate = self._one_cycle(done - self.start)
        else:
            block, offset = divmod(done - self.start, _BLOCK)
            rate = float(_compute_block(self, block)[offset])
        if self.rewarm is None or not self.start < self.rewarm[0] <= done:
            return rate
        since, lowest = self.rewarm
        share = (done - since + 1) / self.count_rewarm_steps(since)
        return rate if share >= 1 else min(rate, lowest + share * (rate - lowest))

    def count_rewarm_steps(self, done: int) -> int:
        """As many as the warm-up has or, without one, a tenth of what is left. At most half of what is left."""
        left = self.start + self.steps - done
        return max(min(self.warmup or min(left // 10, int(ScheduleConfig.warmup)), left // 2), 1)

    def after(self, old: "Schedule", done: int) -> "Schedule":
        """For a run that has followed `old` so far. Where a new length would make the rate jump, it warms up again."""
        is_extended = self.start == old.start < done < self.start + self.steps and self.steps != old.steps
        if is_extended and self(done) - old(done - 1) > self.peak / max(self.warmup, 10):
            return replace(self, rewarm=(done, old(done - 1)))
        return replace(self, rewarm=old.rewarm)

    def as_optax(self) -> optax.Schedule:
        """Of the steps since its start. optax's warm-up would begin at 0, and waste a step."""
        config, warmup = self.config, self.warmup
        held = max(warmup, self.steps - _steps(config.decay, self.steps)) if config.kind == "wsd" else warmup
        length = max(self.steps - held, 1)
        rise = optax.linear_schedule(self.peak / max(warmup, 1), self.peak, max(warmup - 1, 1))
        if config.kind == "constant":
            fall = optax.constant_schedule(self.peak)
        elif config.kind == "cosine" or (config.kind == "wsd" and config.shape == "cosine"):
            fall = optax.cosine_decay_schedule(self.peak, length, config.final_ratio)
        else:
            fall = optax.linear_schedule(self.peak, self.peak * config.final_ratio, length)
        return optax.join_schedules([rise, fall], [held])

    def next_rate(self, done: int) -> float:
        """The same, but past the end it stays where the schedule has led."""
        return self(min(done, self.start + self.steps - (self.config.kind == "one_cycle")))

    def announce(self) -> None:
        if self.config.kind != "one_cycle" and self.warmup != _steps(self.config.warmup, self.steps):
            outcome = f"shrinks to {self.warmup}" if self.warmup else "is left out"
            log.info("The warm-up of %d steps %s, to fit a schedule of %d.", self.config.warmup, outcome, self.steps)

    def _one_cycle(self, done: int) -> float:
        """torch's, whose corners lie between steps. optax's has others."""
        config = self.config
        first, top = self.peak / config.div_factor, config.pct_start * self.steps - 1
        corners = [(0.0, first), (top, self.peak)]
        corners += [(2 * top, first)] if config.three_phase else []
        corners.append((self.steps - 1, first / config.final_div_factor))
        index = next((index for index in range(1, len(corners)) if done <= corners[index][0]), len(corners) - 1)
        (start, old), (end, new) = corners[index - 1 : index + 1]
        return _between(old, new, (done - start) / (end - start), config.shape != "linear") if end != start else new


@functools.lru_cache(maxsize=8)
def _compute_block(schedule: Schedule, block: int) -> np.ndarray:
    """Many rates at once, since asking the device for each would make the host wait for the running step."""
    with jax.enable_x64():
        return np.asarray(schedule.as_optax()(np.arange(block * _BLOCK, (block + 1) * _BLOCK, dtype=np.float64)))


def schedule_of(config: Config, stage: int, rewarm: tuple[int, float] | None = None) -> Schedule:
    """Neighbouring stages share one schedule, unless its settings or the rate differ, or the optimizer is reset."""
    stages = config.in_each_stage()
    settings = [(one.schedule, one.optimizer.lr) for one in stages]
    breaks = [
        index
        for index in range(1, len(stages))
        if settings[index] != settings[index - 1] or config.stages[index].reset_optimizer
    ]
    first = max((index for index in breaks if index <= stage), default=0)
    end = min((index for index in breaks if index > stage), default=len(stages))
    return Schedule(*settings[stage], sum(config.lengths[first:end]), sum(config.lengths[:first]), rewarm)


def _steps(span: float, whole: int) -> int:
    return round(span * whole if span < 1 else span)


def _between(old: float, new: float, part: float, cosine: bool) -> float:
    return new + (old - new) * ((1 + math.cos(math.pi * part)) / 2 if cosine else 1 - part)
