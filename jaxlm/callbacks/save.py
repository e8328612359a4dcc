"""Saves a checkpoint: by steps, minutes or epochs, at the end, and when a step is among the best."""

import dataclasses
import logging
import time

import jax
import jax.numpy as jnp
from flax import traverse_util

from jaxlm.optimizers.update import flatten_state
from jaxlm.parallel.hosts import broadcast, is_leader
from jaxlm.runs.retention import find_best, survey
from jaxlm.runs.store import CheckpointWriter
from jaxlm.training.monitor import Diverged
from jaxlm.training.run import Run
from jaxlm.training.step import TrainState

log = logging.getLogger(__name__)


class Save:
    name = "save"

    def __init__(self, run: Run, writer: CheckpointWriter) -> None:
        self._writer = writer
        self._saved_step, self._saved_at = run.step, time.monotonic()
        self._before = run.progress
        self.overdue = False

    def is_late(self, run: Run) -> bool:
        late = 0 < 60 * run.stage.config.checkpoint.every_minutes <= time.monotonic() - self._saved_at
        if late:  # it is said once
            self._saved_at = time.monotonic()
        return late and is_leader()

    def due(self, run: Run) -> bool:
        self._writer.check()
        config = run.stage.config.checkpoint
        before, position = run.stage.position(self._before), run.stage.position(run.progress)
        self._before = run.progress
        epoch = config.every_epochs and config.every_epochs * run.stage.corpus.epoch_rows()
        return run.step > self._saved_step and (
            run.is_time(config.every)
            or self.overdue
            or (epoch > 0 and position // epoch > before // epoch)
            or (run.logged_step == run.step and self._is_among_the_best(run))
        )

    def __call__(self, run: Run) -> None:
        if run.step <= self._saved_step:
            return
        self._saved_step, self._saved_at = run.step, time.monotonic()
        state, config = run.state, run.stage.config.checkpoint
        if not _is_usable(state._replace(base={})):
            raise Diverged(
                f"Training diverged: the weights of step {run.step} are not finite, and were not saved. "
                "Lower --optimizer.lr, with --allow-changes."
            )
        if not (config.best_metric or "val/").startswith("val/"):
            run.monitor.log_metrics()
        log.info("step %d  saving", run.step)
        optimizer = traverse_util.unflatten_dict(flatten_state(state.optimizer))
        items = {"params": state.params, "buffers": state.buffers, "optimizer": optimizer}
        progress = dataclasses.replace(
            run.stage.note_places(run.progress),
            callbacks_waiting=bool(run.waiting),
            metrics=run.records.values_at(run.step),
            loss_scale=jax.tree.map(lambda number: number.item(), state.loss_scale),
        )
        self._writer.save(progress, items, config)

    def _is_among_the_best(self, run: Run) -> bool:
        self._writer.wait()
        saved = {**survey(run.folder), run.step: run.progress} if is_leader() else {}
        return bool(broadcast(run.step in find_best(run.folder, run.stage.config.checkpoint, saved)))


@jax.jit
def _is_usable(state: TrainState) -> jax.Array:
    """A mask, or the best loss so far, may be infinite. A parameter or a moment may not, and nothing may be NaN."""
    shapes = {param.shape for param in state.params.values()}
    leaves = [x for x in jax.tree.leaves(state) if jnp.issubdtype(x.dtype, jnp.floating)]
    return jnp.stack([(jnp.isfinite(x) if x.shape in shapes else ~jnp.isnan(x)).all() for x in leaves]).all()
