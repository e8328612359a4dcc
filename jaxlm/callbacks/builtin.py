"""The callbacks that every run has, such as samples and saving. `every` makes a callback of a user's function."""

import contextlib
import dataclasses
import functools
import logging
import textwrap
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from numbers import Integral

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util

from jaxlm.callbacks.debugging import FindNan, Profile
from jaxlm.callbacks.validation import Validate
from jaxlm.config.sections import Sampling
from jaxlm.errors import UserError
from jaxlm.inference.answer_scores import spread_evenly
from jaxlm.inference.answering import answer_prompts
from jaxlm.inference.generation import Completion, Conversation, complete
from jaxlm.models.base import LanguageModel
from jaxlm.optimizers.update import flatten_state
from jaxlm.parallel.hosts import broadcast, is_leader
from jaxlm.runs.retention import find_best, read_progress_by_step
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
    if not isinstance(steps, Integral) or steps < 1 or not callable(function):
        raise UserError(f"jaxlm.every takes a number of steps from 1 and a function, not {steps!r} and {function!r}.")
    return _Every(steps, function)


class Sample:
    """Generates a few texts with the current model, and logs them."""

    name = "sample"

    def due(self, run: Run) -> bool:
        config = run.stage.config
        if config.data.task == "classification" or not config.sample.every:
            return False
        answers_validation = bool(run.stage.prompts) and not config.sample.prompts
        shows_start = answers_validation and config.validation.at_start and run.progress.before_first_step
        return (shows_start or run.is_time(config.sample.every)) and run.step > run.records.sampled

    def __call__(self, run: Run) -> None:
        config = run.stage.config.sample
        is_chat = run.stage.config.data.has_turns and bool(run.tokenizer.chat_template)
        sampling = Sampling(config.max_new_tokens, config.temperature, config.top_k, config.top_p, seed=run.step)
        # Samples are numbered through the whole run, so that a resume continues with the next prompt.
        first = (run.step - 1) // config.every * config.count
        numbers = range(first, first + config.count) if is_leader() else ()
        model = run.model  # every host takes part in gathering it

        def generate() -> list[Completion]:
            try:
                if not config.prompts and run.stage.prompts:
                    return _answer_validation_prompts(run, model, sampling, len(numbers))
                prompts = [self._choose_prompt(run, number) for number in numbers]
                if is_chat:
                    return [Conversation(model, run.tokenizer).reply(prompt, sampling) for prompt in prompts]
                return complete(model, run.tokenizer, prompts, sampling)
            except Exception as error:  # noqa: BLE001 - a failed sample must not end the run
                log.warning("step %d  sampling failed, and training goes on: %s", run.step, error)
                return []

        completions = run.interrupts.wait_for(generate)
        run.records.sampled = run.step
        if not completions:
            return
        run.records.samples(run.step, [(completion.prompt, completion.text) for completion in completions])
        separator = "\n" if is_chat else ""
        texts = [completion.prompt + separator + completion.text for completion in completions]
        quoted = [textwrap.indent(text, "  | ", lambda line: True) for text in texts]
        log.info("step %d  sample:\n%s", run.step, "\n\n".join(quoted))

    def _choose_prompt(self, run: Run, number: int) -> str:
        config = run.stage.config.sample
        if not config.prefix_tokens or run.stage.config.data.task != "text":
            prompts = config.prompts or ("The",)
            return prompts[number % len(prompts)]

        # The prompt is the start of the longest document in a row of the first validation set.
        tokenizer = run.tokenizer
        rows = next(iter(run.stage.validation.values())).rows
        row = rows[number % len(rows)][:-1]
        document = max(np.split(row, np.flatnonzero(row == tokenizer.end_id)), key=len)
        is_special = np.isin(document, [tokenizer.end_id, *tokenizer.opening])
        ids = document[~is_special][: config.prefix_tokens]
        return tokenizer.decode(ids.tolist()).strip("\ufffd")  # the cut may fall inside a character


def _answer_validation_prompts(run: Run, model: LanguageModel, sampling: Sampling, count: int) -> list[Completion]:
    """The prompts are the same every time, so that the answers show what training has changed."""
    prompts = spread_evenly(next(iter(run.stage.prompts.values())), count) if count else []
    completions = []
    for prompt, completion in answer_prompts(model, run.tokenizer, prompts, sampling):
        completions.append(dataclasses.replace(completion, prompt=prompt.question))
    return completions


class Save:
    """Saves a checkpoint: by steps, minutes or epochs, at the end, and when a step's score is among the best."""

    name = "save"

    def __init__(self, run: Run, writer: CheckpointWriter) -> None:
        self._writer = writer
        self._saved_step = run.step
        self._saved_at = time.monotonic()
        self._previous_progress = run.progress
        self.overdue = False

    def is_overdue_here(self, run: Run) -> bool:
        """Whether `checkpoint.every_minutes` have passed by the leader's clock. It is true once for each interval."""
        interval = 60 * run.stage.config.checkpoint.every_minutes
        if not interval or time.monotonic() - self._saved_at < interval:
            return False
        self._saved_at = time.monotonic()
        return is_leader()

    def due(self, run: Run) -> bool:
        self._writer.check()
        config = run.stage.config.checkpoint
        previous_position = run.stage.position(self._previous_progress)
        self._previous_progress = run.progress
        if run.step <= self._saved_step:
            return False
        if run.is_time(config.every) or self.overdue:
            return True
        if config.every_epochs:
            interval = config.every_epochs * run.stage.corpus.epoch_rows()
            if interval and run.stage.position(run.progress) // interval > previous_position // interval:
                return True
        return run.logged_step == run.step and self._is_among_the_best(run)

    def __call__(self, run: Run) -> None:
        if run.step <= self._saved_step:
            return
        self._saved_step = run.step
        self._saved_at = time.monotonic()
        run.state = run.state.unstacked()
        state = run.state
        config = run.stage.config.checkpoint
        if not _is_usable(state._replace(frozen={})):
            raise Diverged(
                f"Training diverged: the weights of step {run.step} are not finite, and were not saved. "
                "Lower --optimizer.lr, with --allow-changes."
            )
        if config.best_metric and not config.best_metric.startswith("val/"):
            run.monitor.log_metrics()  # the checkpoint is ranked by a training metric of this very step
        log.info("step %d  saving", run.step)
        optimizer = traverse_util.unflatten_dict(flatten_state(state.optimizer))
        items = {"params": state.params, "buffers": state.buffers, "optimizer": optimizer}
        progress = dataclasses.replace(
            run.stage.record_bookmarks(run.progress),
            callbacks_waiting=bool(run.pending_callbacks),
            metrics=run.records.values_at(run.step),
            loss_scale=jax.tree.map(lambda number: number.item(), state.loss_scale),
        )
        self._writer.save(progress, items, config)

    def _is_among_the_best(self, run: Run) -> bool:
        self._writer.wait()
        saved = {**read_progress_by_step(run.folder), run.step: run.progress} if is_leader() else {}
        return bool(broadcast(run.step in find_best(run.folder, run.stage.config.checkpoint, saved)))


def _is_usable(state: TrainState) -> bool:
    """Whether the parameters and their moments are finite, and nothing else is NaN.

    A user's model or optimizer may hold an infinity on purpose, such as a mask or the best loss so far. So only arrays
    with the shape of a parameter have to be finite.
    """
    parameter_shapes = {param.shape for param in state.params.values()}
    for array in jax.tree.leaves(state):
        if not jnp.issubdtype(array.dtype, jnp.floating):
            continue
        if not _has_usable_values(array, may_be_infinite=array.shape not in parameter_shapes):
            return False
    return True


@functools.partial(jax.jit, static_argnames="may_be_infinite")
def _has_usable_values(array: jax.Array, may_be_infinite: bool) -> jax.Array:
    """Checks one array. A program that checked all of them at once would take seconds to compile."""
    return (~jnp.isnan(array) if may_be_infinite else jnp.isfinite(array)).all()


@contextlib.contextmanager
def open_callbacks(
    run: Run, validate: Validate, trainer: Trainer, writer: CheckpointWriter, user_callbacks: Sequence[Callback]
) -> Iterator[Callbacks]:
    """Yields all of a run's callbacks, in the order in which they are called."""
    with Profile(run.folder.path / "profile", run.stage.config.debug.profile_steps, run.step) as profile:
        periodic: list[Callback] = [FindNan(trainer, run.progress), profile, Sample(), validate]
        yield Callbacks(periodic, user_callbacks, Save(run, writer))
