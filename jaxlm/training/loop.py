"""The training loop."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

import jax
import numpy as np

from jaxlm.data.batch import Batch
from jaxlm.errors import UserError
from jaxlm.parallel.hosts import CollectiveError, gather, is_multihost
from jaxlm.training.interrupts import Interrupted
from jaxlm.training.run import Callback, Run
from jaxlm.training.step import Metrics, TrainState

Step = Callable[[TrainState, Batch, np.float32], tuple[TrainState, Metrics]]
Rollout = Callable[[Run, Batch], Batch]


class Saver(Callback, Protocol):
    overdue: bool
    """Clocks differ, so the loop sets this from what all hosts say to `is_late`."""

    def is_late(self, run: Run) -> bool: ...


class Callbacks(NamedTuple):
    periodic: Sequence[Callback]
    own: Sequence[Callback]
    """The user's. They come after validation, so that they know its result."""
    save: Saver
    """It comes last, so that it knows whether the step is among the best."""


def run_steps(
    run: Run, step_for: Callable[[Batch], Step], batches: Iterator[Batch], rollout: Rollout | None, callbacks: Callbacks
) -> None:
    """Trains to the stage's last step.

    The host stays one step ahead: it dispatches a step, and only then waits for the metrics of the one before.
    """
    monitor, save = run.monitor, callbacks.save
    while True:
        try:
            _call_back(run, callbacks)
            monitor.check()
            if run.is_over:
                return
            save.overdue = run.interrupts.poll(save.is_late(run))
            with run.interrupts.deferred(False), monitor.waiting_for_data():
                batch = next(batches)
            if rollout:
                batch = _roll_out(rollout, run, batch)
            batch = run.stage.place(batch, run.step)
            step = step_for(batch)
        except (Exception, KeyboardInterrupt) as error:  # whatever went wrong between steps, the state is whole
            if isinstance(error, CollectiveError | Interrupted) or not is_multihost():  # a save takes every host
                _call(save, run)
            raise
        lr = run.stage.schedule(run.step)
        run.state, metrics = step(run.state, batch, np.float32(lr))
        run.progress = run.stage.advance(run.progress)
        monitor.add_step(run.progress, lr, metrics)
        run.waiting = [callback for callback in callbacks.own if callback.due(run)]


def _call_back(run: Run, callbacks: Callbacks) -> None:
    def call_those_due(candidates: Sequence[Callback]) -> None:
        for callback in candidates:
            if callback.due(run):
                _call(callback, run)

    call_those_due(callbacks.periodic)
    if run.waiting:
        for callback in run.waiting:
            _call(callback, run)
        run.waiting = []
        run.stopping = any(gather(run.stopping))
        if run.stopping:  # this has become the last step
            run.monitor.log_metrics()
            call_those_due(callbacks.periodic)
    call_those_due([callbacks.save])


def _call(callback: Callback, run: Run) -> None:
    with run.monitor.paused(getattr(callback, "name", "callback")):
        run.progress = run.monitor.progress
        callback(run)
    run.forget_model()  # it may have been changed, and the next callback may need the room


def _roll_out(rollout: Rollout, run: Run, rows: Batch) -> Batch:
    batch, count = rollout(run, rows), len(rows.tokens)
    run.forget_model()
    is_batch = isinstance(batch, Batch) and batch.weights is not None
    lengths = {len(x) if np.ndim(x) else 0 for x in jax.tree.leaves(batch)} if is_batch else {0}
    if len(lengths) > 1 or 0 in lengths or lengths.pop() % count:
        raise UserError(
            f"rollout must return a jaxlm.Batch with weights, in which all arrays have {count} rows, or one multiple."
        )
    return jax.device_get(batch)
