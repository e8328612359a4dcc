"""What happens between steps: validation, samples and checkpoints."""

import dataclasses
import logging
import textwrap
import time
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from jaxlm.config.sampling import Sampling
from jaxlm.data.batch import Batch
from jaxlm.inference.generation import Completion, Conversation, complete
from jaxlm.inference.scoring import format_metrics, score
from jaxlm.launch.plan import Phase
from jaxlm.models.adapters import build_model
from jaxlm.models.weights import with_weights
from jaxlm.parallel.hosts import broadcast, is_leader
from jaxlm.parallel.mesh import on_one_device
from jaxlm.reporting.records import Records
from jaxlm.runs.folder import RunFolder
from jaxlm.runs.progress import Progress
from jaxlm.runs.retention import best
from jaxlm.runs.store import CheckpointWriter
from jaxlm.training.interrupts import Interrupts
from jaxlm.training.monitor import Diverged
from jaxlm.training.step import TrainState

log = logging.getLogger(__name__)


class Action(Protocol):
    name: str

    def due(self, progress: Progress) -> bool: ...

    def __call__(self, state: TrainState, progress: Progress) -> None: ...


def _on_beat(phase: Phase, step: int, every: int) -> bool:
    return step > phase.start and (step == phase.last_step or (every > 0 and step % every == 0))


@dataclasses.dataclass
class Validate:
    phase: Phase
    records: Records
    interrupts: Interrupts
    name: str = "validate"

    def due(self, progress: Progress) -> bool:
        step, config = progress.step, self.phase.config.validation
        wanted = _on_beat(self.phase, step, config.every) or (progress.untouched and config.at_start)
        return wanted and step > self.records.validated

    def __call__(self, state: TrainState, progress: Progress) -> None:
        model, mesh = with_weights(self.phase.plan.model, state.weights), self.phase.plan.mesh
        sets = self.phase.validation
        scores = self.interrupts.wait_for(
            lambda: {name: score(model, self._batches(rows), mesh, size) for name, (rows, size) in sets.items()}
        )
        values = {f"val/{name}/{metric}": x for name, metrics in scores.items() for metric, x in metrics.items()}
        for name, metrics in scores.items():
            log.info("step %d  validation on %s: %s", progress.step, name, format_metrics(metrics))
        self.records.metrics(progress.step, values)
        self.records.validated = progress.step

    def _batches(self, spans: list[Any]) -> Iterator[Batch]:
        rows = self.phase.plan.micro_batch_size * self.phase.plan.mesh.size
        for first in range(0, len(spans), rows):
            self.interrupts.check()
            yield self.phase.corpus.pack(spans[first : first + rows], rows)


@dataclasses.dataclass
class Sample:
    phase: Phase
    records: Records
    interrupts: Interrupts
    name: str = "sample"

    def due(self, progress: Progress) -> bool:
        every, generates = self.phase.config.sample.every, self.phase.config.data.task != "classification"
        return (
            generates
            and every > 0
            and _on_beat(self.phase, progress.step, every)
            and progress.step > self.records.sampled
        )

    def __call__(self, state: TrainState, progress: Progress) -> None:
        config, model, tokenizer = self.phase.config.sample, self.phase.plan.model, self.phase.corpus.tokenizer
        sampling = Sampling(config.max_new_tokens, config.temperature, config.top_k, config.top_p, seed=progress.step)
        # The self-check vouches for a fused kernel on training's shapes alone.
        execution = dataclasses.replace(model.execution, attention="blockwise")
        if self.phase.plan.mesh.local_devices[0].platform == "cpu":  # it decodes ten times slower in bf16
            execution = dataclasses.replace(execution, dtype="float32")
        portable = build_model(model.config, execution, self.phase.config.adapter)
        first = (progress.step - 1) // config.every * config.count
        weights, chat = on_one_device(state.weights, self.phase.plan.mesh), self.phase.config.data.task == "chat"

        def write() -> list[Completion]:
            try:
                prompts = [self._prompt(turn) for turn in range(first, first + config.count)] if is_leader() else []
                filled = with_weights(portable, weights)
                if chat:
                    return [Conversation(filled, tokenizer).reply(prompt, sampling) for prompt in prompts]
                return complete(filled, tokenizer, prompts, sampling)
            except Exception as error:  # noqa: BLE001 - no sample is worth a run
                log.warning("step %d  sampling failed, and training goes on: %s", progress.step, error)
                return []

        completions, self.records.sampled = self.interrupts.wait_for(write), progress.step
        if completions:
            self.records.samples(progress.step, [(one.prompt, one.text) for one in completions])
            gap = "\n" if chat else ""
            shown = (textwrap.indent(one.prompt + gap + one.text, "  | ", lambda line: True) for one in completions)
            log.info("step %d  sample:\n%s", progress.step, "\n\n".join(shown))

    def _prompt(self, turn: int) -> str:
        config, tokenizer = self.phase.config.sample, self.phase.corpus.tokenizer
        if not config.prefix_tokens or self.phase.config.data.task != "text":
            return config.prompts[turn % len(config.prompts)]
        spans = next(iter(self.phase.validation.values())).rows
        span = spans[turn % len(spans)][:-1]
        longest = max(np.split(span, np.flatnonzero(span == tokenizer.end_id)), key=len)  # a prefix is of one document
        ids = longest[~np.isin(longest, [tokenizer.end_id, *tokenizer.opening])][: config.prefix_tokens]
        return tokenizer.decode(ids.tolist()).strip("\ufffd")


@dataclasses.dataclass
class Save:
    phase: Phase
    run: RunFolder
    writer: CheckpointWriter
    records: Records
    log_metrics: Callable[[], None]
    saved_step: int
    position: int
    name: str = "save"

    def __post_init__(self) -> None:
        self.saved_at = time.monotonic()
        self.overdue = False
        """Clocks differ, so the loop sets this from what all hosts say to `is_late`."""

    def is_late(self) -> bool:
        late = 0 < 60 * self.phase.config.checkpoint.every_minutes <= time.monotonic() - self.saved_at
        if late:  # it is said once
            self.saved_at = time.monotonic()
        return late and is_leader()

    def due(self, progress: Progress) -> bool:
        self.writer.check()
        config, before, self.position = self.phase.config.checkpoint, self.position, self.phase.position(progress)
        epoch = config.every_epochs and config.every_epochs * self.phase.corpus.epoch_rows()
        return progress.step > self.saved_step and (
            _on_beat(self.phase, progress.step, config.every)
            or self.overdue
            or (epoch > 0 and self.position // epoch > before // epoch)
            or (self.records.validated == progress.step and self._among_the_best(progress.step))
        )

    def __call__(self, state: TrainState, progress: Progress) -> None:
        if progress.step <= self.saved_step:
            return
        self.saved_step, self.saved_at = progress.step, time.monotonic()
        if not _all_finite(state._replace(frozen={})):
            raise Diverged(
                f"Training diverged: the weights of step {progress.step} are not finite, and were not saved. "
                "Lower --optimizer.lr, with --allow-changes."
            )
        config = self.phase.config.checkpoint
        if not (config.best_metric or "val/").startswith("val/"):
            self.log_metrics()
        log.info("step %d  saving", progress.step)
        items = {"params": state.params, "buffers": state.buffers, "optimizer": state.optimizer._asdict()}
        # While steps are being skipped, an older checkpoint may be the only way back.
        self.writer.save(progress, items, keep=None if progress.skipped_in_a_row else config)

    def _among_the_best(self, step: int) -> bool:
        self.writer.wait()
        return bool(
            broadcast(is_leader() and step in best(self.run, self.phase.config.checkpoint, [*self.run.steps(), step]))
        )


@jax.jit
def _all_finite(state: TrainState) -> jax.Array:
    return jnp.stack([jnp.isfinite(array).all() for array in jax.tree.leaves(state)]).all()
