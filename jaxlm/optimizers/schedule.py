"""Learning-rate schedules. They run on the host, which passes each step's rate to the training step."""

import functools
import logging
import math
from dataclasses import dataclass, field, replace

import jax
import numpy as np
import optax

from jaxlm.config import Config, ScheduleConfig

log = logging.getLogger(__name__)

_BLOCK_STEPS = 4096


@dataclass(frozen=True)
class Schedule:
    """A learning-rate schedule. `schedule(done)` is the rate of the update that follows `done` steps of the run."""

    config: ScheduleConfig
    peak: float
    steps: int
    start: int = 0
    """The number of steps that the run takes before this schedule begins."""
    rewarm: tuple[int, float] | None = field(default=None, repr=False, compare=False)
    """If the run was extended and warms up again: the step at which it does so, and the rate that it starts from."""

    @property
    def warmup(self) -> int:
        """The number of warm-up steps. The last of them has the peak rate.

        If a warm-up that is given in steps would take more than half of the schedule, it is shortened to 10% of it.
        """
        steps = _as_steps(self.config.warmup, self.steps)
        is_given_in_steps = self.config.warmup >= 1
        if is_given_in_steps and steps > self.steps / 2:
            return self.steps // 10
        return steps

    def __call__(self, done: int) -> float:
        if self.config.kind == "one_cycle":
            rate = self._one_cycle(done - self.start)
        else:
            block, offset = divmod(done - self.start, _BLOCK_STEPS)
            rate = float(_compute_block(self, block)[offset])
        return self._limit_while_rewarming(rate, done)

    def next_rate(self, done: int) -> float:
        """Returns the rate after `done` steps. Beyond the end of the schedule, that stays at its final value."""
        last = self.start + self.steps
        if self.config.kind == "one_cycle":  # it reaches its final value one step earlier
            last -= 1
        return self(min(done, last))

    def after(self, old: "Schedule", done: int) -> "Schedule":
        """Returns this schedule for a run that has followed `old` for `done` steps.

        When a finished cosine run is extended, for example, the rate would jump from its final value back toward the
        peak. The returned schedule warms up again instead.
        """
        is_under_way = self.start == old.start and self.start < done < self.start + self.steps
        if is_under_way and self.steps != old.steps:
            last_rate = old(done - 1)
            largest_rise = self.peak / max(self.warmup, 10)
            if self(done) - last_rate > largest_rise:
                return replace(self, rewarm=(done, last_rate))
        return replace(self, rewarm=old.rewarm)

    def count_rewarm_steps(self, done: int) -> int:
        """Returns the length of a second warm-up that begins after `done` steps.

        It is as long as the first warm-up. If there was none, it takes 10% of the remaining steps, up to the default
        warm-up. It never takes more than half of the remaining steps.
        """
        remaining = self.start + self.steps - done
        steps = self.warmup
        if steps == 0:
            steps = min(remaining // 10, int(ScheduleConfig.warmup))
        return max(min(steps, remaining // 2), 1)

    def announce(self) -> None:
        """Tells the user if the warm-up was shortened."""
        if self.config.kind == "one_cycle" or self.warmup == _as_steps(self.config.warmup, self.steps):
            return
        message = "The warm-up takes %d steps in place of schedule.warmup's %d, because the schedule has only %d."
        log.info(message, self.warmup, self.config.warmup, self.steps)

    def as_optax(self) -> optax.Schedule:
        """Returns the warm-up and the decay as an optax schedule of the steps since `start`."""
        config = self.config
        decay_start = self.warmup
        if config.kind == "wsd":
            decay_start = max(self.warmup, self.steps - _as_steps(config.decay, self.steps))
        decay_steps = max(self.steps - decay_start, 1)

        # optax's own warm-up begins at 0, which would waste a step.
        warmup = optax.linear_schedule(self.peak / max(self.warmup, 1), self.peak, max(self.warmup - 1, 1))
        if config.kind == "constant":
            decay = optax.constant_schedule(self.peak)
        elif config.kind == "cosine" or (config.kind == "wsd" and config.shape == "cosine"):
            decay = optax.cosine_decay_schedule(self.peak, decay_steps, config.final_ratio)
        else:
            decay = optax.linear_schedule(self.peak, self.peak * config.final_ratio, decay_steps)
        return optax.join_schedules([warmup, decay], [decay_start])

    def _limit_while_rewarming(self, rate: float, done: int) -> float:
        if self.rewarm is None:
            return rate
        rewarm_start, start_rate = self.rewarm
        if not self.start < rewarm_start <= done:
            return rate
        fraction = (done - rewarm_start + 1) / self.count_rewarm_steps(rewarm_start)
        if fraction >= 1:
            return rate
        return min(rate, start_rate + fraction * (rate - start_rate))

    def _one_cycle(self, step: int) -> float:
        """Returns the rate of PyTorch's `OneCycleLR`. Its phases may end between two steps, unlike those of optax."""
        config = self.config
        initial_rate = self.peak / config.div_factor
        peak_step = config.pct_start * self.steps - 1
        corners = [(0.0, initial_rate), (peak_step, self.peak)]  # (step, rate)
        if config.three_phase:
            corners.append((2 * peak_step, initial_rate))
        corners.append((self.steps - 1, initial_rate / config.final_div_factor))

        phase = 0
        while phase < len(corners) - 2 and step > corners[phase + 1][0]:
            phase += 1
        start, start_rate = corners[phase]
        end, end_rate = corners[phase + 1]
        if end == start:
            return end_rate
        fraction = (step - start) / (end - start)
        remaining = 1 - fraction if config.shape == "linear" else (1 + math.cos(math.pi * fraction)) / 2
        return end_rate + (start_rate - end_rate) * remaining


def schedule_of(config: Config, stage: int, rewarm: tuple[int, float] | None = None) -> Schedule:
    """Returns the schedule that a stage follows.

    Consecutive stages share one schedule. A new one begins at a stage that changes the schedule's settings or the
    learning rate, or that resets the optimizer.
    """
    stages = config.in_each_stage()
    settings = [(stage_config.schedule, stage_config.optimizer.lr) for stage_config in stages]
    boundaries = []
    for index in range(1, len(stages)):
        if settings[index] != settings[index - 1] or config.stages[index].reset_optimizer:
            boundaries.append(index)
    first = max((index for index in boundaries if index <= stage), default=0)
    end = min((index for index in boundaries if index > stage), default=len(stages))
    schedule_config, peak = settings[stage]
    steps = sum(config.lengths[first:end])
    return Schedule(schedule_config, peak, steps, start=sum(config.lengths[:first]), rewarm=rewarm)


@functools.lru_cache(maxsize=8)
def _compute_block(schedule: Schedule, block: int) -> np.ndarray:
    """Computes the rates of many steps at once.

    optax computes on the device. Asking it for each step's rate would make the host wait for the running step.
    """
    steps = np.arange(block * _BLOCK_STEPS, (block + 1) * _BLOCK_STEPS, dtype=np.float64)
    with jax.enable_x64():
        return np.asarray(schedule.as_optax()(steps))


def _as_steps(length: float, total_steps: int) -> int:
    """Converts a setting to steps. A value below 1 is a fraction of `total_steps`."""
    return round(length * total_steps if length < 1 else length)
