"""Follows the steps: the progress bar, the throughput and the logged metrics."""

import contextlib
import logging
import math
import time
from collections.abc import Iterator, Mapping
from typing import Self

import rich.progress

from jaxlm.checkpoints.store import Progress
from jaxlm.console import console, duration
from jaxlm.errors import UserError
from jaxlm.parallel.devices import peak_memory
from jaxlm.training.plan import Plan
from jaxlm.training.records import Records

log = logging.getLogger(__name__)

_LONGEST_SILENCE = 30  # seconds, where there is no bar


class Monitor(contextlib.AbstractContextManager):
    def __init__(self, plan: Plan, records: Records, every: int, start: Progress, stop: int) -> None:
        self._plan, self._records, self._every, self._stop = plan, records, every, stop
        self._first = self._logged = start
        self._busy = self._logged_busy = 0.0  # seconds spent on steps, waiting for data included
        self._clock = self._spoke = time.perf_counter()
        self._bar = rich.progress.Progress(  # it redraws from a thread of its own, so it ticks inside a slow step
            rich.progress.SpinnerColumn(),
            rich.progress.TextColumn("{task.description}"),
            rich.progress.BarColumn(bar_width=None),
            rich.progress.MofNCompleteColumn(),
            rich.progress.TimeElapsedColumn(),
            rich.progress.TextColumn("{task.fields[status]}"),
            console=console,
            disable=not console.is_terminal,
            transient=True,
            refresh_per_second=4,
            redirect_stdout=False,
        )
        self._task = self._bar.add_task("train", total=stop, completed=start.step, status="")

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    @contextlib.contextmanager
    def paused(self, activity: str) -> Iterator[None]:
        """Shows another activity on the bar, and keeps its time out of the throughput."""
        self._bar.update(self._task, description=activity)
        yield
        self._bar.update(self._task, description="train")
        self._clock = time.perf_counter()

    def finished(self, progress: Progress, lr: float, metrics: Mapping[str, float]) -> None:
        """Takes a step's metrics, which is where the host waits for the device."""
        values = {f"train/{name}": float(value) for name, value in metrics.items()}
        if not all(map(math.isfinite, values.values())):
            raise UserError(
                f"Training diverged at step {progress.step}: loss {values['train/loss']}, gradient norm "
                f"{values['train/grad_norm']}. That state was not saved. Lower --optimizer.lr, with --allow-changes."
            )
        now = time.perf_counter()
        self._busy, self._clock = self._busy + now - self._clock, now
        speed = (progress.tokens - self._logged.tokens) / (self._busy - self._logged_busy)
        left = (self._stop - progress.step) * self._busy / (progress.step - self._first.step)
        status = f"loss {values['train/loss']:.4f}  {speed:,.0f} tokens/s  ETA {duration(left)}"
        self._bar.update(self._task, completed=progress.step, status=status)

        due = progress.step % self._every == 0 or progress.step in (1, self._stop)
        if due:
            values |= {
                "train/lr": lr,
                "train/tokens": progress.tokens,
                "perf/tokens_per_second": speed,
                "perf/mfu": speed * self._plan.flops_per_token / self._plan.peak_flops,
                "perf/peak_memory_gb": peak_memory(self._plan.mesh.local_devices[0]) / 1e9,
            }
            self._records.metrics(progress.step, values)
            self._logged, self._logged_busy = progress, self._busy
        if due or (self._bar.disable and now - self._spoke > _LONGEST_SILENCE):
            log.info("step %d/%d  %s", progress.step, self._stop, status, extra={"on_bar": not self._bar.disable})
            self._spoke = now
