"""What happens between steps: validation, samples and checkpoints."""

import dataclasses
import logging
import math
import textwrap
import time
from typing import Protocol

from jaxlm.checkpoints.store import CheckpointWriter, Progress
from jaxlm.config import CheckpointConfig, SampleConfig
from jaxlm.config.sampling import Sampling
from jaxlm.data.corpus import Corpus, ValidationSet
from jaxlm.inference.generation import complete
from jaxlm.inference.scoring import score
from jaxlm.models.decoder import Decoder
from jaxlm.models.weights import with_weights
from jaxlm.tokenizer.base import Tokenizer
from jaxlm.training.plan import Plan
from jaxlm.training.records import Records
from jaxlm.training.step import TrainState

log = logging.getLogger(__name__)


class Action(Protocol):
    name: str

    def due(self, step: int, last: bool) -> bool: ...

    def __call__(self, state: TrainState, progress: Progress) -> None: ...


def _on_beat(step: int, every: int) -> bool:
    return every > 0 and step % every == 0


@dataclasses.dataclass
class Validate:
    every: int
    plan: Plan
    corpus: Corpus
    sets: dict[str, ValidationSet]
    records: Records
    name: str = "validate"

    def due(self, step: int, last: bool) -> bool:
        return last or _on_beat(step, self.every)

    def __call__(self, state: TrainState, progress: Progress) -> None:
        model = with_weights(self.plan.model, state.weights)
        rows = self.plan.micro_batch_size * self.plan.mesh.size
        values: dict[str, float] = {}
        for name, (spans, text_bytes) in self.sets.items():
            batches = (self.corpus.pack(spans[first : first + rows], rows) for first in range(0, len(spans), rows))
            result = score(model, batches, self.plan.mesh)
            perplexity, bits = math.exp(min(result.loss, 700)), result.nats / math.log(2) / max(text_bytes, 1)
            values |= {f"val/{name}/loss": result.loss, f"val/{name}/perplexity": perplexity}
            values |= {f"val/{name}/bits_per_byte": bits}
            log.info(
                "step %d  validation on %s: loss %.4f, perplexity %.1f, %.3f bits per byte",
                *(progress.step, name, result.loss, perplexity, bits),
            )
        self.records.metrics(progress.step, values)


@dataclasses.dataclass
class Sample:
    config: SampleConfig
    model: Decoder
    tokenizer: Tokenizer
    records: Records
    name: str = "sample"

    def due(self, step: int, last: bool) -> bool:
        return self.config.every > 0 and (last or _on_beat(step, self.config.every))

    def __call__(self, state: TrainState, progress: Progress) -> None:
        config = self.config
        sampling = Sampling(config.max_new_tokens, config.temperature, config.top_k, config.top_p, seed=progress.step)
        # The self-check vouches for a fused kernel on training's shapes alone.
        portable = Decoder(self.model.config, dataclasses.replace(self.model.execution, attention="blockwise"))
        completions = complete(with_weights(portable, state.weights), self.tokenizer, config.prompts, sampling)
        for index, completion in enumerate(completions):
            self.records.sample(progress.step, index, completion.prompt, completion.text)
            shown = textwrap.indent(completion.prompt + completion.text, "  | ", lambda line: True)
            log.info("step %d  sample:\n%s", progress.step, shown)


@dataclasses.dataclass
class Save:
    config: CheckpointConfig
    writer: CheckpointWriter
    saved_step: int
    saved_at: float = dataclasses.field(default_factory=time.monotonic)
    name: str = "save"

    def due(self, step: int, last: bool) -> bool:
        self.writer.check()
        overdue = 0 < 60 * self.config.every_minutes <= time.monotonic() - self.saved_at
        return last or overdue or _on_beat(step, self.config.every)

    def __call__(self, state: TrainState, progress: Progress) -> None:
        if progress.step > self.saved_step:
            log.info("step %d  saving", progress.step)
            items = {"params": state.params, "buffers": state.buffers, "optimizer": state.optimizer._asdict()}
            self.writer.save(progress, items)
            self.saved_step, self.saved_at = progress.step, time.monotonic()
