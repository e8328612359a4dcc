"""Makes every remaining stage ready before the first step, so that a mistake in a late one shows at once."""

import collections
import contextlib
import dataclasses
import hashlib
import logging
import math
from dataclasses import dataclass

from jaxlm.config import Config, ModelConfig
from jaxlm.data.batch import Batch
from jaxlm.data.identity import pin_training_files
from jaxlm.data.sources import Sources, open_sources
from jaxlm.data.stream import ALL
from jaxlm.data.tasks import AnyCorpus, open_corpus
from jaxlm.data.tasks.corpus import ValidationSet
from jaxlm.errors import UserError
from jaxlm.inference.generation import encode_prompts
from jaxlm.launch.device_plan import Plan, make_plan
from jaxlm.launch.resolve import Start
from jaxlm.launch.resume import ROW_SETTINGS
from jaxlm.launch.tokenizer import with_tokenizer
from jaxlm.optimizers.schedule import Schedule, schedule_of
from jaxlm.parallel.hosts import is_multihost
from jaxlm.parallel.mesh import from_local_rows, local_rows
from jaxlm.runs.progress import Progress
from jaxlm.tokenizer.base import Tokenizer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Phase:
    """A stage, with its data open and its place in the run known."""

    index: int
    config: Config
    start: int
    stop: int
    """The steps done before it, and at its end."""
    data: str
    """The fingerprint under which `Progress` keeps the position."""
    end: int
    """The position at which the data ends, if the stage is given in epochs."""
    corpus: AnyCorpus
    validation: dict[str, ValidationSet]
    plan: Plan
    schedule: Schedule
    reset_optimizer: bool

    @property
    def last_step(self) -> int:
        """Where this invocation leaves it."""
        return min(self.stop, self.config.train.last_step)

    def position(self, progress: Progress) -> int:
        return progress.positions.get(self.data, 0)

    @property
    def local_rows(self) -> range:
        return local_rows(self.plan.mesh, self.config.train.batch_size)

    def placed(self, rows: Batch, step: int) -> Batch:
        """This host's rows as its part of the step's batch."""
        rows = rows.seeded(self.config.train.seed, step, self.local_rows.start) if self.config.model.dropout else rows
        return from_local_rows(rows, self.plan.mesh) if is_multihost() else rows

    def advanced(self, progress: Progress) -> Progress:
        rows = min(self.config.train.batch_size, self.end - self.position(progress))
        return dataclasses.replace(
            progress,
            step=progress.step + 1,
            positions=progress.positions | {self.data: self.position(progress) + rows},
            stage=self.index,
            stage_rows=rows + (progress.stage_rows if progress.stage == self.index else 0),
            ends_stage=progress.step + 1 == self.stop,
            optimizer=self.config.optimizer.kind,
            micro_batch_size=self.plan.micro_batch_size,
            remat=self.plan.model.execution.remat,
            precision=self.plan.precision,
        )


def open_phases(start: Start, stack: contextlib.ExitStack) -> tuple[Config, list[Phase]]:
    """Returns the config with its tokenizer's ids and all lengths in steps, and the stages from the current one on."""
    progress = start.progress
    indices = range(progress.stage, len(start.config.all_stages))
    found = {index: _sources(start, index) for index in indices}
    config, tokenizer = with_tokenizer(start, found[progress.stage][0])
    stages = {index: config.in_stage(index) for index in indices}
    for stage in stages.values():
        encode_prompts(config.model, tokenizer, stage.sample.prompts)
    plans = _plans(stages, progress, start.peers)

    corpora: dict[object, AnyCorpus] = {}
    lengths, ends = config.lengths, {}
    positions = collections.Counter(progress.positions)
    for index, stage in stages.items():
        sources, data = found[index]
        if stage.data not in corpora:
            corpora[stage.data] = stack.enter_context(corpus_of(stage, sources, tokenizer))
        done, used = (progress.step - sum(lengths[:index]), progress.stage_rows) if index == progress.stage else (0, 0)
        ends[index] = ALL
        if stage.train.epochs:
            log.info("Counting the tokens.")
            rows = math.ceil(stage.train.epochs * corpora[stage.data].epoch_rows())
            ends[index] = max(positions[data] - used, 0) + rows
            lengths[index] = done + math.ceil(max(ends[index] - positions[data], 0) / stage.train.batch_size)
        positions[data] = min(positions[data] + (lengths[index] - done) * stage.train.batch_size, ends[index])

    config, phases = config.with_lengths(lengths), []
    for index in indices:
        stage, corpus, first = config.in_stage(index), corpora[stages[index].data], sum(lengths[:index])
        sets = corpus.validation_sets(stage.validation.batches * stage.train.batch_size)
        if not stage.data.validation and stage.data.train != config.in_stage(0).data.train:
            sets = {f"{name}-stage{index + 1}": one for name, one in sets.items()}  # other text, so another curve
        phases.append(
            Phase(
                index=index,
                config=stage,
                start=first,
                stop=first + lengths[index],
                data=found[index][1],
                end=ends[index],
                corpus=corpus,
                validation=sets,
                plan=plans[index],
                schedule=schedule_of(config, index),
                reset_optimizer=config.all_stages[index].reset_optimizer,
            )
        )
    return config, phases


def corpus_of(stage: Config, sources: Sources, tokenizer: Tokenizer) -> AnyCorpus:
    prompted = stage.adapter.kind == "prompt"
    return open_corpus(stage.data, sources, tokenizer, stage.train.seed, causal=stage.model.causal, prompted=prompted)


def _sources(start: Start, index: int) -> tuple[Sources, str]:
    """A stage's sources, and the fingerprint of the rows that they make."""
    config = start.config.in_stage(index)
    try:
        sources = open_sources(config.data, start.pins)
        if config.train.epochs and config.data.task == "text":
            sources.require_finite("--train.epochs")
        if config.checkpoint.every_epochs and config.data.task == "text":
            sources.require_finite("--checkpoint.every-epochs")
        files = pin_training_files(sources.train, start.pins, index)
    except UserError as error:
        raise type(error)(f"Stage {index + 1}: {error}" if start.config.stages else str(error)) from error
    rows = [files, bool(config.data.validation), *(getattr(config.data, name) for name in ROW_SETTINGS)]
    return sources, hashlib.sha256(repr(rows).encode()).hexdigest()[:12]


def _plans(stages: dict[int, Config], progress: Progress, peers: list[ModelConfig]) -> dict[int, Plan]:
    """Stages whose batches have one shape share a plan, and with it a compiled step."""
    plans: dict[int, Plan] = {}
    by_shape = {}
    for index, stage in stages.items():
        data, train = stage.data, stage.train
        shape = (
            data.seq_len,
            data.mask_documents,
            data.task,
            len(data.labels),
            train.batch_size,
            train.micro_batch_size,
        )
        if shape not in by_shape:
            past = progress if index == progress.stage else Progress(precision=plans[index - 1].precision)
            by_shape[shape] = make_plan(stage, past, peers)
        plans[index] = by_shape[shape]
    return plans
