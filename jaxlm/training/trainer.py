"""Takes the state through the stages: compiles each one's step, and runs the loop."""

import dataclasses
import functools
import logging
from collections.abc import Hashable, Sequence
from concurrent.futures import Future

import jax

from jaxlm.data.batch import Batch
from jaxlm.objectives.base import Objective
from jaxlm.optimizers.update import Optimizer, covers, flatten_state, unflatten_state
from jaxlm.parallel.hosts import fail_together
from jaxlm.parallel.memory import release_heap
from jaxlm.threads import in_background
from jaxlm.training.loop import Callbacks, Rollout, Step, run_steps
from jaxlm.training.monitor import Monitor
from jaxlm.training.out_of_memory import compile_to_fit, explain_out_of_memory, require_fit
from jaxlm.training.run import Run
from jaxlm.training.stage import ActiveStage
from jaxlm.training.step import TrainState, TrainStep, batch_shapes

log = logging.getLogger(__name__)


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
