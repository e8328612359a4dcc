"""The learning rate of each step."""

import logging
import math
from dataclasses import dataclass

from jaxlm.config.run import Config
from jaxlm.config.sections import ScheduleConfig

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Schedule:
    config: ScheduleConfig
    peak: float
    steps: int
    start: int = 0
    """The steps of the run that come before this schedule."""

    @property
    def warmup(self) -> int:
        steps = _steps(self.config.warmup, self.steps)
        return self.steps // 10 if self.config.warmup >= 1 and steps > self.steps / 2 else steps

    def __call__(self, done: int) -> float:
        """The rate of the update that follows `done` steps of the run. The last step of the warm-up has the peak."""
        config, done = self.config, done - self.start
        if config.kind == "one_cycle":
            return self._one_cycle(done)
        if done < self.warmup:
            return self.peak * (done + 1) / self.warmup
        held = max(self.warmup, self.steps - _steps(config.decay, self.steps)) if config.kind == "wsd" else self.warmup
        if config.kind == "constant" or done <= held:
            return self.peak
        cosine = config.kind == "cosine" or (config.kind == "wsd" and config.shape == "cosine")
        return _between(self.peak, self.peak * config.final_ratio, (done - held) / (self.steps - held), cosine)

    def next_rate(self, done: int) -> float:
        """The same, but past the end it stays where the schedule has led."""
        return self(min(done, self.start + self.steps - (self.config.kind == "one_cycle")))

    def announce(self) -> None:
        if self.config.kind != "one_cycle" and self.warmup != _steps(self.config.warmup, self.steps):
            outcome = f"shrinks to {self.warmup}" if self.warmup else "is left out"
            log.info("The warm-up of %d steps %s, to fit a schedule of %d.", self.config.warmup, outcome, self.steps)

    def _one_cycle(self, done: int) -> float:
        config = self.config
        first, top = self.peak / config.div_factor, config.pct_start * self.steps - 1
        corners = [(0.0, first), (top, self.peak)]
        corners += [(2 * top, first)] if config.three_phase else []
        corners.append((self.steps - 1, first / config.final_div_factor))
        index = next((index for index in range(1, len(corners)) if done <= corners[index][0]), len(corners) - 1)
        (start, old), (end, new) = corners[index - 1 : index + 1]
        return _between(old, new, (done - start) / (end - start), config.shape != "linear") if end != start else new


def schedule_of(config: Config, stage: int) -> Schedule:
    """Neighbouring stages share one schedule, unless its settings or the rate differ, or the optimizer is reset."""
    stages = [config.in_stage(index) for index in range(len(config.all_stages))]
    settings = [(one.schedule, one.optimizer.lr) for one in stages]
    breaks = [
        index
        for index in range(1, len(stages))
        if settings[index] != settings[index - 1] or config.stages[index].reset_optimizer
    ]
    first = max((index for index in breaks if index <= stage), default=0)
    end = min((index for index in breaks if index > stage), default=len(stages))
    return Schedule(*settings[stage], sum(config.lengths[first:end]), sum(config.lengths[:first]))


def _steps(span: float, whole: int) -> int:
    return round(span * whole if span < 1 else span)


def _between(old: float, new: float, part: float, cosine: bool) -> float:
    return new + (old - new) * ((1 + math.cos(math.pi * part)) / 2 if cosine else 1 - part)
