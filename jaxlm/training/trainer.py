"""Takes the state through the stages: compiles each one's step, and runs the loop."""

import dataclasses
import logging
from collections.abc import Hashable, Sequence
from concurrent.futures import Future

import jax

from jaxlm.objectives.base import Objective
from jaxlm.optimizers.update import Optimizer, covers, flatten_state, unflatten_state
from jaxlm.parallel.hosts import fail_together
from jaxlm.parallel.memory import release_heap
from jaxlm.threads import in_background
from jaxlm.training.loop import Callbacks, Rollout, Step, run_steps
from jaxlm.training.monitor import Monitor
from jaxlm.training.out_of_memory import explain_out_of_memory
from jaxlm.training.run import Run
from jaxlm.training.stage import ActiveStage
from jaxlm.training.step import TrainState, TrainStep

log = logging.getLogger(__name__)


class Trainer:
    def __init__(self, stages: Sequence[ActiveStage], objective: Objective | None, optimizer: Optimizer | None) -> None:
        self.stages, self.objective = stages, objective
        self.rollout: Rollout | None = getattr(objective, "rollout", None)
        self._compiled: dict[TrainStep, Future[Step]] = {}
        self.steps: dict[int, TrainStep] = {}
        """By stage. Those that differ only in their data and their rate share one."""
        shared: dict[Hashable, TrainStep] = {}
        for stage in stages:
            config = stage.config
            key = (stage.plan, dataclasses.replace(config.optimizer, lr=1), config.router, config.log.layer_norms)
            if key not in shared:
                shared[key] = TrainStep(config, stage.plan, objective, optimizer)
            self.steps[stage.index] = shared[key]

    def compile(self, stage: ActiveStage) -> Future[Step]:
        """Traces here, where a fault in the user's code shows at once, and compiles in the background."""
        step = self.steps[stage.index]
        if step not in self._compiled:
            lowered = None if self.rollout else step.lower()  # only a rollout knows the shapes of its batches
            self._compiled[step] = in_background(lambda: compile_step(lowered) if lowered else step.jitted)
        return self._compiled[step]

    def train(self, run: Run, callbacks: Callbacks) -> None:
        if run.progress.callbacks_waiting:
            run.waiting = [callback for callback in callbacks.own if callback.due(run)]
        for stage in self.stages:
            if run.stopping or (stage.index > run.progress.stage and run.step >= stage.last_step):
                break
            run.stage, run.monitor = stage, Monitor(stage, run.records, run.progress)
            with explain_out_of_memory(stage), run.monitor.bar:
                with run.monitor.paused("compile"):
                    step = self._enter(run)
                with stage.open_batches(run.progress) as batches:
                    run_steps(run, step, fail_together(batches), self.rollout, callbacks)
            run.progress = run.monitor.progress

    def _enter(self, run: Run) -> Step:
        stage, progress = run.stage, run.progress
        if run.is_over:  # only its last validation is left
            return self.steps[stage.index].jitted
        count = self.stages[-1].index + 1
        which = f", stage {stage.index + 1} of {count}" if count > 1 else ""
        verb = "Resuming" if run.step > stage.start else "Training"
        log.info("%s %s%s\n%s", verb, run.folder.path, which, stage.description)
        stage.schedule.announce()
        if progress.samples and not any(stage.corpus.counts(stage.position(progress))):
            log.info("This data, or this way to cut it into rows, is new to the run, so it is read from its start.")
        if stage.index > progress.stage:
            run.state = self._carry_over(run.state, stage, progress.optimizer)
        compiling = self.compile(stage)
        if not compiling.done():
            log.info("Compiling the step.")
        step = run.interrupts.wait_for(compiling.result)
        log.info("Starting at step %d.", run.step)
        return step

    def _carry_over(self, state: TrainState, stage: ActiveStage, last_optimizer: str | None) -> TrainState:
        step, leaves = self.steps[stage.index], flatten_state(state.optimizer)
        if not stage.reset_optimizer and stage.optimizer == last_optimizer and covers(leaves, step.shapes.optimizer):
            return step.make_state(state.weights, unflatten_state(leaves, step.shapes.optimizer))
        log.info("The optimizer starts from zero moments.")
        for leaf in leaves.values():  # first, to make room
            leaf.delete()
        return step.make_state(state.weights)


def compile_step(lowered: jax.stages.Lowered) -> Step:
    step = lowered.compile()
    release_heap()
    return step
