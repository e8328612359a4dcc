"""Takes the state through the phases: compiles the step, and runs the loop for each."""

import contextlib
import dataclasses
import difflib
import logging
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

import jax
import numpy as np

from jaxlm.config import Config
from jaxlm.data.batch import Batch
from jaxlm.data.tasks import empty_batch
from jaxlm.errors import UserError
from jaxlm.inference.scoring import totals
from jaxlm.launch.build import first_state, shapes_of
from jaxlm.launch.device_plan import Plan
from jaxlm.launch.plan import Phase
from jaxlm.launch.resolve import Start
from jaxlm.parallel.hosts import is_multihost
from jaxlm.parallel.memory import release_heap
from jaxlm.reporting.records import Records
from jaxlm.runs.store import CheckpointWriter
from jaxlm.threads import in_background
from jaxlm.training.debug import FindNan, Profile, explain_out_of_memory
from jaxlm.training.interrupts import Interrupts
from jaxlm.training.loop import Step, run_steps
from jaxlm.training.monitor import HOST_METRICS, Monitor
from jaxlm.training.periodic import Action, Sample, Save, Validate
from jaxlm.training.step import TrainState, initial_state, make_step, state_shapes
from jaxlm.training.summary import summary

log = logging.getLogger(__name__)


class Trainer:
    def __init__(self, start: Start, phases: Sequence[Phase], interrupts: Interrupts) -> None:
        """Reads and checks, and writes nothing."""
        self._start, self._phases, self._interrupts = start, phases, interrupts
        self._jitted: dict[object, Any] = {}
        self._compiled: dict[object, Future[Step]] = {}
        self._check_best_metric()
        phase, position = phases[0], phases[0].position(start.progress)
        phase.corpus.batch(position + phase.local_rows.start, position + phase.local_rows.stop, phase.end)
        _ = phase.plan.peak_flops  # on a CPU it is timed, so it comes before the work that would compete with it
        if start.progress.step < phase.last_step and not is_multihost():  # hosts have to compile in one order
            self._compile(phase)  # while the weights are read or drawn
        with explain_out_of_memory(phase):
            self._state = first_state(start, phase)

    def run(self, records: Records, writer: CheckpointWriter) -> None:
        start, progress = self._start, self._start.progress
        profile = Profile(start.run.path / "profile", start.config.debug.profile_steps, progress.step)
        with profile:
            for phase in self._phases:
                if phase.index > progress.stage and progress.step >= phase.last_step:
                    break
                with contextlib.ExitStack() as stack:
                    stack.enter_context(explain_out_of_memory(phase))
                    monitor = stack.enter_context(Monitor(phase, records, progress))
                    with monitor.paused("compile"):
                        step = self._enter(phase, monitor)
                    position, batch_size = phase.position(progress), phase.config.train.batch_size
                    end = min(phase.end, position + (phase.last_step - progress.step) * batch_size)
                    actions: list[Action] = [FindNan(phase, progress), profile]
                    actions += [kind(phase, records, self._interrupts) for kind in (Sample, Validate)]
                    self._state = run_steps(
                        step,
                        self._state,
                        phase,
                        batches=stack.enter_context(phase.corpus.batches(position, end, batch_size, phase.local_rows)),
                        monitor=monitor,
                        actions=actions,
                        save=Save(phase, start.run, writer, records, monitor.log_metrics, progress.step, position),
                        interrupts=self._interrupts,
                    )
                progress = monitor.progress

    def _enter(self, phase: Phase, monitor: Monitor) -> Step:
        progress, stages = monitor.progress, len(self._start.config.stages)
        if progress.step >= phase.last_step:  # only its last validation is left
            return self._jit(phase)
        stage = f", stage {phase.index + 1} of {stages}" if stages else ""
        verb = "Resuming" if progress.step > phase.start else "Training"
        log.info("%s %s%s\n%s", verb, self._start.run.path, stage, summary(phase, phase.last_step - progress.step))
        phase.schedule.announce()
        if progress.samples and not phase.position(progress):
            log.info("This data, or this way to cut it into rows, is new to the run, so it is read from its start.")
        other_kind = progress.optimizer not in (None, phase.config.optimizer.kind)
        if other_kind or (phase.reset_optimizer and phase.index > progress.stage):
            log.info("The optimizer starts from zero moments.")
            jax.tree.map(lambda moment: moment.delete(), self._state.optimizer)  # first, to make room
            self._state = initial_state(shapes_of(phase), self._state.weights)
        if not (compiling := self._compile(phase)).done():
            log.info("Compiling the step.")
        step = self._interrupts.wait_for(compiling.result)
        log.info("Starting at step %d.", progress.step)
        return step

    def _compile(self, phase: Phase) -> Future[Step]:
        if (jitted := self._jit(phase)) not in self._compiled:
            self._compiled[jitted] = in_background(lambda: compiled(jitted, phase.config, phase.plan))
        return self._compiled[jitted]

    def _jit(self, phase: Phase) -> Any:
        config, plan = phase.config, phase.plan
        key = (id(plan), dataclasses.replace(config.optimizer, lr=1), config.router, config.log.layer_norms)
        if key not in self._jitted:
            self._jitted[key] = step_of(config, plan)
        return self._jitted[key]

    def _check_best_metric(self) -> None:
        if (metric := self._start.config.checkpoint.best_metric) is None:
            return
        known = list(HOST_METRICS)
        for phase in self._phases:
            model, batch = phase.plan.model, arguments_of(phase.config, phase.plan)[1]
            scored = list(jax.eval_shape(totals, model, batch)[0])
            scored += [] if "accuracy" in scored else ["perplexity", "bits_per_byte"]
            known += [f"val/{name}/{kind}" for name in phase.validation for kind in scored]
            if metric not in known:
                metrics = jax.eval_shape(self._jit(phase), *arguments_of(phase.config, phase.plan))[1]
                known += [name for name in metrics if "/" in name]
        if metric not in known and self._phases[0].index == 0:  # an earlier stage may have logged it
            similar = ", ".join(difflib.get_close_matches(metric, known, cutoff=0))
            raise UserError(f"checkpoint.best_metric {metric} is not logged by this run. The closest are {similar}.")


def step_of(config: Config, plan: Plan) -> Any:
    options = {"layer_norms": config.log.layer_norms, "deterministic": config.train.deterministic}
    return make_step(plan.model, config.optimizer, config.router, plan.mesh, plan.micro_batch_size, **options)


def compiled(jitted: Any, config: Config, plan: Plan) -> Step:
    step = jitted.lower(*arguments_of(config, plan)).compile()
    release_heap()
    return step


def arguments_of(config: Config, plan: Plan) -> tuple[TrainState, Batch, Any]:
    """The step's, as shapes."""
    row = empty_batch(config.data, config.model.causal, prompted=config.adapter.kind == "prompt")
    row = row.seeded(0, 0) if config.model.dropout else row
    batch = jax.tree.map(lambda x: jax.ShapeDtypeStruct((config.train.batch_size, *x.shape[1:]), x.dtype), row)
    return state_shapes(plan.model, plan.mesh, config.optimizer.kind), batch, np.float32(0)
