"""The training loop. `Trainer.train` goes through the stages of a run, and `Trainer._run_steps` is the loop of one."""

import contextlib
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
from jaxlm.objectives.base import Objective, Rollout, RolloutResult
from jaxlm.optimizers.update import Optimizer, flatten_state, has_all_arrays, unflatten_state
from jaxlm.parallel.devices import release_heap
from jaxlm.parallel.hosts import CollectiveError, fail_together, gather, is_multihost
from jaxlm.runs.progress import Progress
from jaxlm.threads import in_background
from jaxlm.training.interrupts import Interrupted
from jaxlm.training.monitor import Monitor
from jaxlm.training.out_of_memory import compile_to_fit, explain_out_of_memory, require_enough_memory
from jaxlm.training.reference_scores import ReferenceScores
from jaxlm.training.run import Callback, Run
from jaxlm.training.stage import ActiveStage
from jaxlm.training.step import Metrics, TrainState, TrainStep, batch_shapes, zeros_like

log = logging.getLogger(__name__)

CompiledStep = Callable[[TrainState, Batch, np.float32], tuple[TrainState, Metrics]]


class Saver(Callback, Protocol):
    """The callback that saves checkpoints.

    The hosts' clocks differ, so no host may decide alone that a timed save is due. The loop asks `is_overdue_here`
    on each host, and sets `overdue` on all of them if any has said yes.
    """

    overdue: bool

    def is_overdue_here(self, run: Run) -> bool: ...


class Callbacks(NamedTuple):
    """Everything that runs between two steps, in the order in which it runs."""

    periodic: Sequence[Callback]
    """The built-in callbacks, such as sampling and validation."""
    user: Sequence[Callback]
    """The user's callbacks. They run after validation, so that they can read its result."""
    save: Saver
    """Saving runs last, so that it knows whether this step is among the best."""


class Trainer:
    """Compiles the step of each stage, and trains a `Run` through the stages."""

    def __init__(self, stages: Sequence[ActiveStage], objective: Objective, optimizer: Optimizer | None) -> None:
        self.stages = stages
        self.rollout = objective.rollout
        """If set, it replaces each batch before the step, for example with samples from the model."""
        self._has_known_shapes = objective.has_known_shapes
        function = objective.reference_function
        self.reference_scores = ReferenceScores(function) if function else None
        self.steps = _make_steps(stages, objective, optimizer)
        """The step of each stage, by the stage's index."""
        self._compilations: dict[tuple[TrainStep, Hashable], Future[jax.stages.Compiled]] = {}
        self._ready_steps: dict[tuple[int, Hashable], CompiledStep] = {}  # compiled, and checked against the memory

    def train(self, run: Run, callbacks: Callbacks) -> None:
        """Trains until the last stage ends, `train.stop_at` is reached, or a callback stops the run."""
        if run.progress.callbacks_waiting:  # the last invocation was interrupted before these had returned
            run.pending_callbacks = [callback for callback in callbacks.user if callback.due(run)]
        for stage in self.stages:
            is_new_stage = stage.index > run.progress.stage
            if run.stopping or (is_new_stage and run.step >= stage.last_step):
                break
            run.stage = stage
            run.monitor = Monitor(stage, run.records, run.progress)
            with explain_out_of_memory(lambda: run.stage), run.monitor.bar:
                with run.monitor.paused("compile"):
                    self._begin_stage(run)
                with stage.open_batches(run.progress) as batches:
                    self._run_steps(run, fail_together(batches), callbacks)
            run.progress = run.monitor.progress
            if stage is not self.stages[-1]:
                run.progress = stage.record_bookmarks(run.progress)

    def _run_steps(self, run: Run, batches: Iterator[Batch], callbacks: Callbacks) -> None:
        """Trains to the last step of the current stage.

        The host stays one step ahead of the device: it dispatches a step, and only then waits for the metrics of the
        step before. So the device is not idle while the host logs and fetches the next batch.
        """
        while True:
            with _save_on_failure(run, callbacks.save):
                _run_callbacks(run, callbacks)
                run.monitor.raise_if_diverged()
                if run.is_over:
                    return
                # One exchange between the hosts settles both a Ctrl-C and whether a timed save is due.
                callbacks.save.overdue = run.interrupts.poll(wants_save=callbacks.save.is_overdue_here(run))
                batch, rollout_metrics, answers = self._next_batch(run, batches)
                if not self._is_ready(run, batch):
                    with run.monitor.paused("compile"):
                        self.step_for(run, batch)
                step = self.step_for(run, batch)

            lr = run.stage.schedule(run.step)
            run.state, metrics = step(run.state, batch, np.float32(lr))
            run.progress = run.stage.advance(run.progress)
            run.monitor.add_step(run.progress, lr, {**metrics, **rollout_metrics}, answers)
            run.pending_callbacks = [callback for callback in callbacks.user if callback.due(run)]

    def _next_batch(self, run: Run, batches: Iterator[Batch]) -> RolloutResult:
        with run.interrupts.immediate(), run.monitor.waiting_for_data():  # Ctrl-C must end a stuck download
            batch = next(batches)
        return self.prepare_batch(run, batch, self.rollout)

    def prepare_batch(self, run: Run, batch: Batch, rollout: Rollout | None) -> RolloutResult:
        """Turns the rows that this host has read for the next step into the step's argument, the result's `batch`."""
        # Stack again after a save, so that DPO's reference scores keep to one compiled program and its rounding.
        run.state = run.state.stacked_as(self.steps[run.stage.index].stacks)
        result = apply_rollout(rollout, run, batch) if rollout else RolloutResult(batch)
        batch = result.batch
        if self.reference_scores:
            batch = self.reference_scores.for_training(run, batch)
        return result._replace(batch=run.stage.place(batch, run.step))

    def _preview_batch(self, stage: ActiveStage, progress: Progress) -> Batch:
        """Returns a batch with the shapes of the next one. If batches are packed, those depend on its records."""
        batch = batch_shapes(stage.config, stage.plan.model)
        if stage.packer:
            batch = zeros_like(batch) if self.rollout else stage.next_batch(progress)
        if self.reference_scores:
            batch = batch._replace(extras=batch.weights)
        return stage.place(batch, progress.step) if stage.packer else batch

    def _begin_stage(self, run: Run) -> None:
        """Seeks in the data, logs the stage's description, prepares the optimizer's state and compiles the step."""
        stage = run.stage
        stage.restore_bookmarks(run.progress)
        if run.is_over:  # only the last validation is left to do
            return

        verb = "Resuming" if run.step > stage.start_step else "Training"
        heading = f"{verb} {run.folder.path}"
        stage_count = self.stages[-1].index + 1
        if stage_count > 1:
            heading += f", stage {stage.index + 1} of {stage_count}"
        log.info("%s\n%s", heading, stage.description)
        stage.schedule.announce()

        if stage.index > run.progress.stage:
            run.state = self._state_for_new_stage(run.state.unstacked(), stage, run.progress.optimizer)
        self.compile_for_next_batch(run)
        log.info("Starting at step %d.", run.step)

    def compile_for_next_batch(self, run: Run) -> None:
        if self._has_known_shapes:
            self.step_for(run, self._preview_batch(run.stage, run.progress))

    def _state_for_new_stage(self, state: TrainState, stage: ActiveStage, previous_optimizer: str | None) -> TrainState:
        """Keeps the weights. The optimizer's state is kept too, unless the stage resets it or needs a different one."""
        step = self.steps[stage.index]
        moments = flatten_state(state.optimizer)
        keeps_optimizer = stage.optimizer == previous_optimizer and not stage.reset_optimizer
        if keeps_optimizer and has_all_arrays(moments, step.shapes.optimizer):
            return step.make_state(state.weights, unflatten_state(moments, step.shapes.optimizer), state.loss_scale)
        log.info("The optimizer starts from zero moments.")
        for moment in moments.values():
            moment.delete()  # frees the memory before the new moments are allocated
        return step.make_state(state.weights, None, state.loss_scale)

    def start_compiling(self, stage: ActiveStage, progress: Progress) -> None:
        """Starts compiling the stage's step in the background, so that it overlaps with loading the weights."""
        if self._has_known_shapes:
            self._compile_in_background(self.steps[stage.index], self._preview_batch(stage, progress))

    def step_for(self, run: Run, batch: Batch) -> CompiledStep:
        """Returns the compiled step for the current stage and the shapes of this batch, and compiles it if needed.

        If the step fits the memory only with a smaller plan, `run.stage.plan` becomes that plan.
        """
        key = (run.stage.index, _shape_key(batch))
        if key in self._ready_steps:
            return self._ready_steps[key]

        def compile_and_wait(step: TrainStep) -> jax.stages.Compiled:
            compilation = self._compile_in_background(step, batch)
            if not compilation.done():
                log.info("Compiling the step.")
            return run.interrupts.wait_for(compilation.result)

        step, program = compile_to_fit(self.steps[run.stage.index], compile_and_wait)
        if step is not self.steps[run.stage.index]:  # a resume would take the new plan for batches of every shape
            self._ready_steps.clear()
        self.steps[run.stage.index] = step
        run.stage = dataclasses.replace(run.stage, plan=step.plan)
        require_enough_memory(step.plan, program)
        self._ready_steps[key] = functools.partial(_take_step, step, program)
        return self._ready_steps[key]

    def _is_ready(self, run: Run, batch: Batch) -> bool:
        return (run.stage.index, _shape_key(batch)) in self._ready_steps

    def _compile_in_background(self, step: TrainStep, batch: Batch) -> Future[jax.stages.Compiled]:
        key = (step, _shape_key(batch))
        if key not in self._compilations:
            lowered = step.lower(batch)  # traced in this thread, so that an error in the user's code shows at once
            self._compilations[key] = in_background(functools.partial(compile_step, lowered))
        return self._compilations[key]


def compile_step(lowered: jax.stages.Lowered) -> jax.stages.Compiled:
    """Compiles a traced step, and returns the compiler's scratch memory to the operating system."""
    program = lowered.compile()
    release_heap()
    return program


def _take_step(
    step: TrainStep, program: jax.stages.Compiled, state: TrainState, batch: Batch, lr: np.float32
) -> tuple[TrainState, Metrics]:
    """Runs the compiled `program` of `step`. If it has stepped down to save memory, the state has other stacks."""
    return program(state.stacked_as(step.stacks), batch, lr)


def _make_steps(
    stages: Sequence[ActiveStage], objective: Objective, optimizer: Optimizer | None
) -> dict[int, TrainStep]:
    """Builds each stage's step. Stages that differ only in their data or their learning rate share one."""
    by_key: dict[Hashable, TrainStep] = {}
    by_stage = {}
    for stage in stages:
        config = stage.config
        optimizer_without_lr = dataclasses.replace(config.optimizer, lr=1)
        key = (stage.plan, optimizer_without_lr, config.router, config.log.layer_norms)
        if key not in by_key:
            by_key[key] = TrainStep(config, stage.plan, objective, optimizer)
        by_stage[stage.index] = by_key[key]
    return by_stage


def _shape_key(batch: Batch) -> Hashable:
    """Returns a key that is equal for all batches that one compiled program accepts."""
    arrays, structure = jax.tree.flatten(batch)
    return structure, tuple((array.shape, jax.dtypes.canonicalize_dtype(array.dtype)) for array in arrays)


@contextlib.contextmanager
def _save_on_failure(run: Run, save: Saver) -> Iterator[None]:
    """Saves a checkpoint if the block raises. Between steps the state is consistent, whatever has gone wrong."""
    try:
        yield
    except (Exception, KeyboardInterrupt) as error:
        # All hosts take part in a save, so it is possible only if all of them have this error.
        if not is_multihost() or isinstance(error, CollectiveError | Interrupted):
            _call(save, run)
        raise


def _run_callbacks(run: Run, callbacks: Callbacks) -> None:
    _call_if_due(callbacks.periodic, run)
    if run.pending_callbacks:
        for callback in run.pending_callbacks:
            _call(callback, run)
        run.pending_callbacks = []
        run.stopping = any(gather(run.stopping))  # `run.stop()` on one host stops all of them
        if run.stopping:  # this has become the last step, so it is logged and validated
            run.monitor.log_metrics()
            _call_if_due(callbacks.periodic, run)
    _call_if_due([callbacks.save], run)


def _call_if_due(callbacks: Sequence[Callback], run: Run) -> None:
    for callback in callbacks:
        if callback.due(run):
            _call(callback, run)


def _call(callback: Callback, run: Run) -> None:
    with run.monitor.paused(getattr(callback, "name", "callback")):
        run.progress = run.monitor.progress  # this includes the results of the step that has just finished
        callback(run)
    run.forget_model()  # the callback may have changed its copy of the model, and the next may need the memory


def apply_rollout(rollout: Rollout, run: Run, rows: Batch) -> RolloutResult:
    result = rollout(run, rows)
    run.forget_model()
    if isinstance(result, RolloutResult):
        return result
    row_count = len(rows.tokens)
    if not _is_valid_rollout(result, row_count):
        raise UserError(
            "rollout must return a jaxlm.Batch with weights. All its arrays must have the same number of rows: "
            f"{row_count}, or a multiple of {row_count}."
        )
    return RolloutResult(jax.device_get(result))


def _is_valid_rollout(batch: object, row_count: int) -> bool:
    if not isinstance(batch, Batch) or batch.weights is None:
        return False
    arrays = jax.tree.leaves(batch)
    if any(np.ndim(array) == 0 for array in arrays):
        return False
    length = len(arrays[0])
    if any(len(array) != length for array in arrays):
        return False
    return length > 0 and length % row_count == 0
