"""Takes the state through the stages: compiles each one's step, and runs the loop.

The training loop.
"""

import dataclasses
import functools
import logging
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import Future
from typing import NamedTuple, Protocol

import jax
import numpy as np

from jaxlm.data.batch import Batch
from jaxlm.errors import UserError
from jaxlm.objectives.base import Objective
from jaxlm.optimizers.update import Optimizer, covers, flatten_state, unflatten_state
from jaxlm.parallel.devices import release_heap
from jaxlm.parallel.hosts import CollectiveError, fail_together, gather, is_multihost
from jaxlm.threads import in_background
from jaxlm.training.interrupts import Interrupted
from jaxlm.training.monitor import Monitor
from jaxlm.training.out_of_memory import compile_to_fit, explain_out_of_memory, require_fit
from jaxlm.training.run import Callback, Run
from jaxlm.training.stage import ActiveStage
from jaxlm.training.step import Metrics, TrainState, TrainStep, batch_shapes

log = logging.getLogger(__name__)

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


class Trainer:
    def __init__(self, stages: Sequence[ActiveStage], objective: Objective | None, optimizer: Optimizer | None) -> None:
        self.stages, self.objective = stages, objective
        self.rollout: Rollout | None = getattr(objective, "rollout", None)
        self._compiling: dict[tuple[TrainStep, Hashable], Future[jax.stages.Compiled]] = {}
        self._fitted: dict[tuple[int, Hashable], Step] = {}
        self.steps: dict[int, TrainStep] = {}
        """By stage. Those that differ only in their data and their rate share one."""
        shared: dict[Hashable, TrainStep] = {}
        for stage in stages:
            config = stage.config
            key = (stage.plan, dataclasses.replace(config.optimizer, lr=1), config.router, config.log.layer_norms)
            if key not in shared:
                shared[key] = TrainStep(config, stage.plan, objective, optimizer)
            self.steps[stage.index] = shared[key]

    def start_compiling(self, stage: ActiveStage) -> None:
        if not self.rollout:  # only a rollout knows the shapes of its batches
            self._compile(self.steps[stage.index], batch_shapes(stage.config, stage.plan.model))

    def step_for(self, run: Run, batch: Batch) -> Step:
        """The compiled step for batches of this shape. If it has to step down to fit, the run's plan follows."""
        key = (run.stage.index, _signature(batch))
        if key in self._fitted:
            return self._fitted[key]

        def wait_for_compiler(step: TrainStep) -> jax.stages.Compiled:
            compiling = self._compile(step, batch)
            if not compiling.done():
                log.info("Compiling the step.")
            return run.interrupts.wait_for(compiling.result)

        step, program = compile_to_fit(self.steps[run.stage.index], wait_for_compiler)
        self.steps[run.stage.index] = step
        run.stage = dataclasses.replace(run.stage, plan=step.plan)
        require_fit(step.plan, program)
        self._fitted[key] = program
        return program

    def train(self, run: Run, callbacks: Callbacks) -> None:
        if run.progress.callbacks_waiting:
            run.waiting = [callback for callback in callbacks.own if callback.due(run)]
        step_for = functools.partial(self.step_for, run)
        for stage in self.stages:
            if run.stopping or (stage.index > run.progress.stage and run.step >= stage.last_step):
                break
            run.stage, run.monitor = stage, Monitor(stage, run.records, run.progress)
            with explain_out_of_memory(lambda: run.stage), run.monitor.bar:
                with run.monitor.paused("compile"):
                    self._enter(run)
                with stage.open_batches(run.progress) as batches:
                    run_steps(run, step_for, fail_together(batches), self.rollout, callbacks)
            run.progress = run.monitor.progress
            if stage is not self.stages[-1]:
                run.progress = stage.note_places(run.progress)

    def _enter(self, run: Run) -> None:
        stage, progress = run.stage, run.progress
        stage.read_on(progress)
        if run.is_over:  # only its last validation is left
            return
        count = self.stages[-1].index + 1
        which = f", stage {stage.index + 1} of {count}" if count > 1 else ""
        verb = "Resuming" if run.step > stage.start else "Training"
        log.info("%s %s%s\n%s", verb, run.folder.path, which, stage.description)
        stage.schedule.announce()
        if stage.index > progress.stage:
            run.state = self._carry_over(run.state, stage, progress.optimizer)
        if not self.rollout:
            self.step_for(run, batch_shapes(stage.config, stage.plan.model))
        log.info("Starting at step %d.", run.step)

    def _compile(self, step: TrainStep, batch: Batch) -> Future[jax.stages.Compiled]:
        """Traces here, where a fault in the user's code shows at once, and compiles in the background."""
        key = (step, _signature(batch))
        if key not in self._compiling:
            self._compiling[key] = in_background(functools.partial(compile_step, step.lower(batch)))
        return self._compiling[key]

    def _carry_over(self, state: TrainState, stage: ActiveStage, last_optimizer: str | None) -> TrainState:
        step, leaves = self.steps[stage.index], flatten_state(state.optimizer)
        if not stage.reset_optimizer and stage.optimizer == last_optimizer and covers(leaves, step.shapes.optimizer):
            return step.make_state(state.weights, unflatten_state(leaves, step.shapes.optimizer), state.loss_scale)
        log.info("The optimizer starts from zero moments.")
        for leaf in leaves.values():  # first, to make room
            leaf.delete()
        return step.make_state(state.weights, None, state.loss_scale)


def compile_step(lowered: jax.stages.Lowered) -> jax.stages.Compiled:
    step = lowered.compile()
    release_heap()
    return step


def _signature(batch: Batch) -> Hashable:
    arrays, structure = jax.tree.flatten(batch)
    return structure, tuple((x.shape, jax.dtypes.canonicalize_dtype(x.dtype)) for x in arrays)
