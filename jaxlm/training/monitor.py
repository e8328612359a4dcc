"""Follows the steps as they finish: the throughput, the logged metrics and skipped steps."""

import contextlib
import dataclasses
import logging
import time
from collections.abc import Iterator

import jax

from jaxlm.parallel.devices import peak_memory, used_memory
from jaxlm.parallel.hosts import CollectiveError
from jaxlm.reporting.logs import StepBar
from jaxlm.reporting.records import Records
from jaxlm.runs.progress import Progress
from jaxlm.training.stage import ActiveStage
from jaxlm.training.step import Metrics

log = logging.getLogger(__name__)

HOST_METRICS = (
    "train/smoothed_loss", "train/lr", "train/tokens", "train/samples", "train/skipped_steps",
    "perf/tokens_per_second", "perf/mfu", "perf/step_seconds", "perf/data_wait_seconds",
    "perf/memory_gb", "perf/peak_memory_gb",
)  # fmt: skip
"""Logged beside the metrics that the step returns."""
_SMOOTHING = 0.95


class Diverged(CollectiveError):
    """Steps were not finite."""


class Monitor:
    def __init__(self, stage: ActiveStage, records: Records, start: Progress) -> None:
        self.progress = start
        """As of the last step that has finished."""
        self.bar = StepBar(start.step, stage.config.train.last_step)
        self._stage, self._records = stage, records
        self._in_flight: list[tuple[Progress, float, Metrics]] = []
        self._latest: tuple[float, Metrics] = (0, {})
        self._first = self._logged = start
        self._diverged = False
        self._busy = self._logged_busy = self._waited = 0.0  # seconds spent on steps, and of those on waiting for data
        self._clock = time.perf_counter()

    def add_step(self, progress: Progress, lr: float, metrics: Metrics) -> None:
        """Takes a step that has been started, and waits for the one before."""
        self._in_flight.append((progress, lr, metrics))
        self._wait(leave=1)

    @contextlib.contextmanager
    def paused(self, activity: str) -> Iterator[None]:
        """Waits for all steps, shows another activity on the bar, and keeps its time out of the throughput."""
        self._wait(leave=0)
        self.bar.show_activity(str(activity))
        yield
        self.bar.show_activity("train")
        self._clock = time.perf_counter()

    @contextlib.contextmanager
    def waiting_for_data(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self._waited += time.perf_counter() - began

    def check(self) -> None:
        if self._diverged:
            in_fp16 = self._stage.plan.precision == "fp16"
            raise Diverged(
                f"Training diverged: more than {self._stage.config.train.max_skipped_steps} steps in a row had a loss "
                "or a gradient that was not finite. They changed nothing, and the last good state is saved.\n"
                "--debug.nans finds the operation at fault. To go on, lower --optimizer.lr with --allow-changes, or "
                "use --branch-from with an earlier --step."
                + (" If the model's activations overflow fp16, --train.precision fp32 helps." if in_fp16 else "")
            )

    def log_metrics(self) -> None:
        """Records the last finished step, unless that has been done."""
        progress, plan, (lr, metrics) = self.progress, self._stage.plan, self._latest
        if steps := progress.step - self._logged.step:
            device, speed = plan.mesh.local_devices[0], self._speed()
            counts = (progress.smoothed_loss or float("nan"), lr, progress.tokens, progress.samples, progress.skipped)
            pace = (speed, speed * plan.flops_per_token / plan.peak_flops)
            seconds = ((self._busy - self._logged_busy) / steps, self._waited / steps)
            memory = (used_memory(device) / 1e9, peak_memory(device) / 1e9)
            values = {name: float(value) for name, value in jax.device_get(metrics).items() if "/" in name}
            values |= dict(zip(HOST_METRICS, (*counts, *pace, *seconds, *memory), strict=True))
            self._records.metrics(progress.step, values)
            self._logged, self._logged_busy, self._waited = progress, self._busy, 0.0

    def _wait(self, leave: int) -> None:
        while len(self._in_flight) > leave:
            self._finish_step(*self._in_flight[0])
            self._in_flight.pop(0)

    def _finish_step(self, progress: Progress, lr: float, metrics: Metrics) -> None:
        loss, config = float(metrics["train/loss"]), self._stage.config  # here the host waits for the device
        self.progress, self._latest = _tally(progress, self.progress, loss, metrics), (lr, metrics)
        if in_a_row := self.progress.skipped_in_a_row:
            self._diverged |= in_a_row > config.train.max_skipped_steps
            norm = float(metrics["train/grad_norm"])
            log.warning(
                "step %d  skipped: loss %.4g, gradient norm %.4g (%d in a row)", progress.step, loss, norm, in_a_row
            )

        now = time.perf_counter()
        self._busy, self._clock = self._busy + now - self._clock, now
        left = (config.train.last_step - progress.step) * self._busy / (progress.step - self._first.step)
        due = progress.step % config.log.every == 0 or progress.step in (1, self._stage.last_step)
        self.bar.show_step(self.progress, lr, metrics, self._speed(), left, due)
        if due:
            self.log_metrics()

    def _speed(self) -> float:
        return (self.progress.tokens - self._logged.tokens) / (self._busy - self._logged_busy)


def _tally(progress: Progress, before: Progress, loss: float, metrics: Metrics) -> Progress:
    """Adds what only a finished step tells. The smoothed loss is a moving average, corrected for its start."""
    finite, tokens = bool(metrics["finite"]), before.tokens + int(metrics["tokens"])
    smoothed, skipped = before.smoothed_loss, before.skipped + (not finite)
    if finite:
        weight = (1 - _SMOOTHING) / (1 - _SMOOTHING ** (progress.step - skipped))
        smoothed = loss if smoothed is None else smoothed + weight * (loss - smoothed)
    in_a_row = 0 if finite else before.skipped_in_a_row + 1
    return dataclasses.replace(
        progress, tokens=tokens, smoothed_loss=smoothed, skipped=skipped, skipped_in_a_row=in_a_row
    )
