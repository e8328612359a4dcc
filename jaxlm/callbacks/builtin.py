"""All of a run's callbacks, in their order.

Makes a callback of a user's function.

Scores the validation sets.

Shows what the model writes.

Saves a checkpoint: by steps, minutes or epochs, at the end, and when a step is among the best.
"""

import contextlib
import dataclasses
import logging
import numbers
import textwrap
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util

from jaxlm.callbacks.debugging import FindNan, Profile
from jaxlm.config import Config
from jaxlm.config.sections import Sampling
from jaxlm.data.batch import Batch
from jaxlm.errors import UserError
from jaxlm.inference.generation import Completion, Conversation, complete
from jaxlm.inference.scoring import Scoring, format_metrics, score
from jaxlm.models.weights import with_weights
from jaxlm.objectives.base import Objective
from jaxlm.objectives.distillation import Distillation
from jaxlm.optimizers.update import flatten_state
from jaxlm.parallel.hosts import broadcast, is_leader
from jaxlm.runs.retention import find_best, survey
from jaxlm.runs.store import CheckpointWriter
from jaxlm.training.monitor import Diverged
from jaxlm.training.run import Callback, Run
from jaxlm.training.step import TrainState
from jaxlm.training.trainer import Callbacks, Trainer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Every:
    steps: int
    function: Callable[[Run], object]

    def due(self, run: Run) -> bool:
        return run.step % self.steps == 0

    def __call__(self, run: Run) -> None:
        self.function(run)


def every(steps: int, function: Callable[[Run], object]) -> Callback:
    """A callback that calls `function(run)` after the steps `steps`, `2 * steps` and so on."""
    if not isinstance(steps, numbers.Integral) or steps < 1 or not callable(function):
        raise UserError(f"jaxlm.every takes a number of steps from 1 and a function, not {steps!r} and {function!r}.")
    return _Every(steps, function)


def choose_scoring(objective: Objective | None, config: Config) -> Scoring:
    """A user's objective that needs a rollout cannot score the rows as they are, so the cross-entropy stands in."""
    can_score = isinstance(objective, Distillation) or not getattr(objective, "rollout", None)
    return Scoring(objective if can_score else None, config.data.task == "preference")


@dataclass
class Validate:
    objective: Objective | None
    """None if it is the cross-entropy."""
    name: str = "validate"

    def due(self, run: Run) -> bool:
        config = run.stage.config.validation
        wanted = run.is_time(config.every) or (run.progress.untouched and config.at_start)
        return wanted and run.step > run.records.validated

    def __call__(self, run: Run) -> None:
        stage = run.stage
        model = with_weights(stage.plan.model, run.state.weights)
        size = stage.plan.micro_batch_size * stage.plan.mesh.size

        def batches(rows: list[Any]) -> Iterator[Batch]:
            for first in range(0, len(rows), size):
                run.interrupts.check()
                yield stage.corpus.pack(rows[first : first + size], size)

        def score_sets() -> dict[str, dict[str, float]]:
            scoring = choose_scoring(self.objective, stage.config)
            return {
                name: score(model, batches(rows), stage.plan.mesh, text_bytes, scoring)
                for name, (rows, text_bytes) in stage.validation.items()
            }

        values: dict[str, float] = {}
        for name, metrics in run.interrupts.wait_for(score_sets).items():
            log.info("step %d  validation on %s: %s", run.step, name, format_metrics(metrics))
            values |= {f"val/{name}/{metric}": value for metric, value in metrics.items()}
        run.log(values)
        run.records.validated = run.step


class Sample:
    name = "sample"

    def due(self, run: Run) -> bool:
        config = run.stage.config
        if config.data.task == "classification" or not config.sample.every:
            return False
        return run.is_time(config.sample.every) and run.step > run.records.sampled

    def __call__(self, run: Run) -> None:
        config = run.stage.config.sample
        chat = run.stage.config.data.has_turns and bool(run.tokenizer.chat_template)
        sampling = Sampling(config.max_new_tokens, config.temperature, config.top_k, config.top_p, seed=run.step)
        first = (run.step - 1) // config.every * config.count
        turns = range(first, first + config.count) if is_leader() else ()
        model = run.model

        def write() -> list[Completion]:
            try:
                prompts = [self._choose_prompt(run, turn) for turn in turns]
                if chat:
                    return [Conversation(model, run.tokenizer).reply(prompt, sampling) for prompt in prompts]
                return complete(model, run.tokenizer, prompts, sampling)
            except Exception as error:  # noqa: BLE001 - no sample is worth a run
                log.warning("step %d  sampling failed, and training goes on: %s", run.step, error)
                return []

        completions = run.interrupts.wait_for(write)
        run.records.sampled = run.step
        if completions:
            run.records.samples(run.step, [(one.prompt, one.text) for one in completions])
            gap = "\n" if chat else ""
            shown = (textwrap.indent(one.prompt + gap + one.text, "  | ", lambda line: True) for one in completions)
            log.info("step %d  sample:\n%s", run.step, "\n\n".join(shown))

    def _choose_prompt(self, run: Run, turn: int) -> str:
        config, tokenizer = run.stage.config.sample, run.tokenizer
        if not config.prefix_tokens or run.stage.config.data.task != "text":
            return config.prompts[turn % len(config.prompts)]
        spans = next(iter(run.stage.validation.values())).rows
        span = spans[turn % len(spans)][:-1]
        longest = max(np.split(span, np.flatnonzero(span == tokenizer.end_id)), key=len)  # a prefix is of one document
        ids = longest[~np.isin(longest, [tokenizer.end_id, *tokenizer.opening])][: config.prefix_tokens]
        return tokenizer.decode(ids.tolist()).strip("\ufffd")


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


@contextlib.contextmanager
def open_callbacks(
    run: Run, trainer: Trainer, writer: CheckpointWriter, own: Sequence[Callback]
) -> Iterator[Callbacks]:
    with Profile(run.folder.path / "profile", run.stage.config.debug.profile_steps, run.step) as profile:
        periodic: list[Callback] = [FindNan(trainer, run.progress), profile, Sample(), Validate(trainer.objective)]
        yield Callbacks(periodic, own, Save(run, writer))
