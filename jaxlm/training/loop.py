"""The training loop."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from jaxlm.data.batch import Batch
from jaxlm.launch.plan import Phase
from jaxlm.parallel.hosts import CollectiveError, is_multihost
from jaxlm.training.interrupts import Interrupted, Interrupts
from jaxlm.training.monitor import Monitor
from jaxlm.training.periodic import Action, Save
from jaxlm.training.step import TrainState

Step = Callable[[TrainState, Batch, Any], tuple[TrainState, dict[str, Any]]]


def run_steps(
    step: Step,
    state: TrainState,
    phase: Phase,
    *,
    batches: Iterator[Batch],
    monitor: Monitor,
    actions: Sequence[Action],
    save: Save,
    interrupts: Interrupts,
) -> TrainState:
    """Trains to the phase's last step.

    The host stays one step ahead: it dispatches a step, and only then waits for the metrics of the one before.
    """
    progress = monitor.progress
    while True:
        try:
            for action in (*actions, save):  # saving comes last, so that it knows the step's validation loss
                if action.due(progress):
                    with monitor.paused(action.name):
                        action(state, monitor.progress)
            monitor.check()
            if progress.step >= phase.last_step:
                return state
            save.overdue = interrupts.poll(save.is_late())
            with interrupts.deferred(False), monitor.waiting_for_data():
                batch = next(batches)
        except (Exception, KeyboardInterrupt) as error:  # whatever went wrong between steps, the state is whole
            if isinstance(error, CollectiveError | Interrupted) or not is_multihost():  # a save takes every host
                with monitor.paused(save.name):
                    save(state, monitor.progress)
            raise
        lr = phase.schedule(progress.step)
        state, metrics = step(state, phase.placed(batch, progress.step), np.float32(lr))
        progress = phase.advanced(progress)
        monitor.dispatched(progress, lr, metrics)
