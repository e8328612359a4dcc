"""The training loop."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from jaxlm.checkpoints.store import Progress
from jaxlm.data.batch import Batch
from jaxlm.errors import UserError
from jaxlm.training.actions import Action, Save
from jaxlm.training.interrupts import Interrupted
from jaxlm.training.monitor import Monitor
from jaxlm.training.step import TrainState


def run_steps(
    step: Callable[[TrainState, Batch, Any], tuple[TrainState, dict[str, Any]]],
    state: TrainState,
    progress: Progress,
    stop: int,
    *,
    batches: Iterator[Batch],
    schedule: Callable[[int], float],
    monitor: Monitor,
    actions: Sequence[Action],
    save: Save,
    check_interrupts: Callable[[], None],
) -> None:
    """Trains until `stop` steps are done.

    The host stays one step ahead: it dispatches a step, and only then waits for the metrics of the one before.
    """
    in_flight: list[tuple[Progress, float, dict[str, Any]]] = []

    def wait(leave: int = 0) -> None:
        while len(in_flight) > leave:
            monitor.finished(*in_flight.pop(0))

    while progress.step < stop:
        try:
            check_interrupts()
            batch = next(batches)
        except (UserError, Interrupted):  # the state is whole, so keep it
            wait()
            save(state, progress)
            raise
        lr = schedule(progress.step)
        state, metrics = step(state, batch, np.float32(lr))
        progress = dataclasses.replace(
            progress,
            step=progress.step + 1,
            position=progress.position + int(batch.weights.any(axis=1).sum()),
            tokens=progress.tokens + int(np.count_nonzero(batch.weights)),
        )
        in_flight.append((progress, lr, metrics))
        wait(leave=1)

        # Saving comes last, so that whatever is due at a saved step has been recorded.
        for action in (*actions, save):
            if action.due(progress.step, last=progress.step == stop):
                wait()
                with monitor.paused(action.name):
                    action(state, progress)
