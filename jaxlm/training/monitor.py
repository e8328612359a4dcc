"""Collects the results of steps as they finish: logs their metrics, measures throughput and detects divergence."""

import collections
import contextlib
import dataclasses
import logging
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from jaxlm.parallel.devices import peak_memory, used_memory
from jaxlm.parallel.hosts import CollectiveError
from jaxlm.reporting.records import Record, Records
from jaxlm.reporting.step_bar import StepBar
from jaxlm.runs.progress import Progress
from jaxlm.training.stage import ActiveStage

log = logging.getLogger(__name__)

HOST_METRICS = (
    "train/smoothed_loss", "train/lr", "train/tokens", "train/samples", "train/skipped_steps",
    "perf/tokens_per_second", "perf/mfu", "perf/step_seconds", "perf/data_wait_seconds",
    "perf/memory_gb", "perf/peak_memory_gb",
)  # fmt: skip
"""The names of the metrics that `Monitor.log_metrics` adds to those that the compiled step returns."""

_SMOOTHING = 0.95  # the decay of the loss's moving average


class Diverged(CollectiveError):
    """Training cannot go on, because the loss, the gradients or the weights are not finite."""


class _DispatchedStep(NamedTuple):
    progress: Progress
    lr: float
    metrics: Mapping[str, Any]
    """The device may still be computing these."""
    answers: Sequence[Record] = ()
    """The sampled answers that the step trains on."""


class Monitor:
    """Follows the steps of one stage. JAX runs a step asynchronously, and this is where the host waits for it."""

    def __init__(self, stage: ActiveStage, records: Records, start: Progress) -> None:
        self.progress = start
        """The progress after the last step that has finished on the device."""
        self.bar = StepBar(start.step, stage.config.train.last_step)
        self._stage = stage
        self._records = records
        self._first_step = start.step
        self._in_flight: collections.deque[_DispatchedStep] = collections.deque()
        self._last_finished = _DispatchedStep(start, lr=0, metrics={})
        self._last_logged = start
        self._has_diverged = False

        # These times leave out whatever happens in `paused`, such as validation and saving.
        self._timer_start = time.perf_counter()
        self._total_seconds = 0.0
        self._seconds_since_log = 0.0
        self._data_seconds_since_log = 0.0

    def add_step(self, progress: Progress, lr: float, metrics: Mapping[str, Any], answers: Sequence[Record]) -> None:
        """Registers a step that has just been dispatched, and waits for the step before it to finish.

        If the step trains on sampled answers, it is waited for as well, since the next answers need its weights.
        """
        self._in_flight.append(_DispatchedStep(progress, lr, metrics, answers))
        while len(self._in_flight) > (0 if answers else 1):
            self._finish_oldest_step()

    @contextlib.contextmanager
    def paused(self, activity: str) -> Iterator[None]:
        """Waits for all steps, shows `activity` on the bar, and keeps the block's time out of the throughput."""
        while self._in_flight:
            self._finish_oldest_step()
        self.bar.show_activity(str(activity))
        yield
        self.bar.show_activity("train")
        self._timer_start = time.perf_counter()

    @contextlib.contextmanager
    def waiting_for_data(self) -> Iterator[None]:
        """Counts the block's time towards `perf/data_wait_seconds`."""
        start = time.perf_counter()
        yield
        self._data_seconds_since_log += time.perf_counter() - start

    def raise_if_diverged(self) -> None:
        if not self._has_diverged:
            return
        message = (
            f"Training diverged: more than {self._stage.config.train.max_skipped_steps} steps in a row "
            "(train.max_skipped_steps) had a loss or a gradient that was not finite. "
            "Those steps were skipped, and the last good state is saved.\n"
            "--debug.nans finds the operation at fault. To continue, lower --optimizer.lr and add --allow-changes, or "
            "use --branch-from with an earlier --step."
        )
        if self._stage.plan.precision == "fp16":
            message += " If the model's activations overflow fp16, --train.precision fp32 helps."
        raise Diverged(message)

    def log_metrics(self) -> None:
        """Logs the metrics of the last finished step, unless they are logged already."""
        progress = self.progress
        steps = progress.step - self._last_logged.step
        if steps == 0:
            return
        plan = self._stage.plan
        device = plan.mesh.local_devices[0]
        tokens_per_second = self._tokens_per_second()
        step_metrics = jax.device_get(self._last_finished.metrics)
        values = {name: float(value) for name, value in step_metrics.items() if name not in ("finite", "tokens")}
        values |= {
            "train/smoothed_loss": progress.smoothed_loss or math.nan,
            "train/lr": self._last_finished.lr,
            "train/tokens": progress.tokens,
            "train/samples": progress.samples,
            "train/skipped_steps": progress.skipped,
            "perf/tokens_per_second": tokens_per_second,
            "perf/mfu": tokens_per_second * plan.flops_per_token / plan.peak_flops,
            "perf/step_seconds": self._seconds_since_log / steps,
            "perf/data_wait_seconds": self._data_seconds_since_log / steps,
            "perf/memory_gb": used_memory(device) / 1e9,
            "perf/peak_memory_gb": peak_memory(device) / 1e9,
        }
        self._records.answers(progress.step, self._last_finished.answers)
        self._records.metrics(progress.step, values)
        self._last_logged = progress
        self._seconds_since_log = 0.0
        self._data_seconds_since_log = 0.0

    def _finish_oldest_step(self) -> None:
        config = self._stage.config
        finished = self._in_flight[0]
        step = finished.progress.step
        loss = float(finished.metrics["train/loss"])  # here the host waits for the device
        self.progress = _add_results(finished, self.progress)
        self._last_finished = finished

        in_a_row = self.progress.skipped_in_a_row
        if in_a_row:
            norm = float(finished.metrics["train/grad_norm"])
            log.warning("step %d  skipped: loss %.4g, gradient norm %.4g (%d in a row)", step, loss, norm, in_a_row)
        if in_a_row > config.train.max_skipped_steps:
            self._has_diverged = True

        now = time.perf_counter()
        self._total_seconds += now - self._timer_start
        self._seconds_since_log += now - self._timer_start
        self._timer_start = now
        seconds_per_step = self._total_seconds / (step - self._first_step)
        seconds_left = (config.train.last_step - step) * seconds_per_step

        log_now = step % config.log.every == 0 or step in (1, self._stage.last_step)
        speed = self._tokens_per_second()
        self.bar.show_step(self.progress, finished.lr, finished.metrics, speed, seconds_left, log_now)
        if log_now:
            self.log_metrics()
        # This comes last. If logging fails on a full disk, `paused` fails in the same way, and no checkpoint is saved
        # for a step whose metrics are missing.
        self._in_flight.popleft()

    def _tokens_per_second(self) -> float:
        return (self.progress.tokens - self._last_logged.tokens) / self._seconds_since_log


def _add_results(finished: _DispatchedStep, before: Progress) -> Progress:
    """Returns the step's progress with what is known only once it has finished: tokens, loss and skipped steps."""
    tokens = before.tokens + int(finished.metrics["tokens"])
    smoothed_loss = before.smoothed_loss
    if bool(finished.metrics["finite"]):
        skipped = before.skipped
        skipped_in_a_row = 0
        loss = float(finished.metrics["train/loss"])
        smoothed_loss = _update_average(smoothed_loss, loss, count=finished.progress.step - skipped)
    else:
        skipped = before.skipped + 1
        skipped_in_a_row = before.skipped_in_a_row + 1
    return dataclasses.replace(
        finished.progress,
        tokens=tokens,
        smoothed_loss=smoothed_loss,
        skipped=skipped,
        skipped_in_a_row=skipped_in_a_row,
    )


def _update_average(average: float | None, value: float, count: int) -> float:
    """Adds the `count`-th value to an exponential moving average, with bias correction as in Adam."""
    if average is None:
        return value
    weight = (1 - _SMOOTHING) / (1 - _SMOOTHING**count)
    return average + weight * (value - average)
