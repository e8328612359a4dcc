"""Opens each stage's data, and finds the positions in it at which the stage starts and ends.

A position counts rows. Stages with the same data share one position, so each continues where the one before stopped.
"""

import collections
import contextlib
import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from jaxlm.config import Config, DataConfig
from jaxlm.data.cache import Catalog
from jaxlm.data.corpus import AnyCorpus, Mixtures, count_rows_elsewhere, open_corpus
from jaxlm.data.holdout import Holdout
from jaxlm.data.identity import OtherData, fingerprint_rows, has_pin, pin_training_files
from jaxlm.data.order import SourceOrder
from jaxlm.data.room import Stretch, count_missing_bytes, require_room
from jaxlm.data.sources import Sources, open_sources, read_pin
from jaxlm.data.stream import ALL
from jaxlm.errors import UserError
from jaxlm.launch.resolve import ResolvedRun
from jaxlm.parallel.hosts import is_multihost
from jaxlm.tokenizer.base import Tokenizer

log = logging.getLogger(__name__)


class StageSources(NamedTuple):
    """A stage's files, listed but not yet read."""

    sources: Sources
    fingerprint: str
    """Identifies the rows that these files make under the stage's settings."""
    mixtures: dict[str, list[Any]]
    """The order of the sources in every mixture that the run has had up to this stage, by fingerprint."""


@dataclass(frozen=True)
class StageData:
    corpus: AnyCorpus
    fingerprint: str
    mixtures: dict[str, list[Any]]
    steps: int
    """The stage's length. For a stage in epochs, it has now been counted."""
    start: int
    """The position of the first row that the stage has still to train on."""
    end: int
    """The position at which its epochs end. For a stage in steps, this is never reached."""


def open_stage_sources(resolved: ResolvedRun, indices: Sequence[int]) -> dict[int, StageSources]:
    mixtures = Mixtures(resolved.progress.mixtures)
    rules = resolved.progress.data_rules
    begun = list(resolved.progress.positions)
    first_release_data = read_pin(resolved.pins, "first-release.json", begun) if rules == 1 else []
    opened = {}
    for index in indices:
        config = resolved.config.in_stage(index)
        try:
            sources = open_sources(config.data, resolved.pins, resolved.request.code.items, max(rules, 2))
            if config.train.epochs and config.data.task == "text":
                sources.require_finite("--train.epochs")
            if config.checkpoint.every_epochs and config.data.task == "text":
                sources.require_finite("--checkpoint.every-epochs")
            fingerprint = fingerprint_rows(pin_training_files(sources.train, resolved.pins, index), config.data)
        except UserError as error:
            raise type(error)(f"Stage {index + 1}: {error}" if resolved.config.stages else str(error)) from error
        if rules > 1:  # format version 1 took files by name, and started each mixture's sources anew
            sources = mixtures.add(fingerprint, sources, config.data, config.train.seed)
        if fingerprint in first_release_data:
            log.info("jaxlm 0.1 began on this data, so it is read as that release read it.")
            sources = sources.with_rules(1)
        opened[index] = StageSources(sources, fingerprint, dict(mixtures.orders))
    return opened


def require_same_data(resolved: ResolvedRun, indices: Sequence[int]) -> None:
    """Checks the data of stages that have nothing left to train. Its files may be gone, but may not have changed."""
    stored = resolved.origin.stored_config
    assert stored is not None
    for index in indices:
        if not has_pin(resolved.pins, index):
            continue
        data = resolved.config.in_stage(index).data
        is_same_setting = data.train == stored.in_stage(index).data.train
        is_earlier_stage = index < resolved.progress.stage
        is_remote = any("://" in source for source in data.train)
        if is_same_setting and (is_earlier_stage or is_remote):
            continue
        pins = dict(resolved.pins)
        try:
            sources = open_sources(data, pins, resolved.request.code.items, max(resolved.progress.data_rules, 2))
            pin_training_files(sources.train, pins, index)
        except OtherData:
            raise
        except UserError:
            if not (is_same_setting or is_earlier_stage):  # a new path must exist
                raise


def open_stage_corpus(
    stage: Config,
    sources: Sources,
    tokenizer: Tokenizer,
    packed: bool,
    catalog: Catalog | None = None,
    holdout: Holdout | None = None,
) -> AnyCorpus:
    """`packed` says whether the model can keep several documents in one row apart."""
    if stage.data.mask_documents and not packed:
        raise UserError("A model that is given only ids cannot keep documents apart. Turn data.mask_documents off.")
    seed = stage.train.seed
    causal = stage.model.causal
    return open_corpus(
        stage.data, sources, tokenizer, seed, causal=causal, packed=packed, catalog=catalog, holdout=holdout
    )


def open_stage_data(
    resolved: ResolvedRun,
    opened: Mapping[int, StageSources],
    tokenizer: Tokenizer,
    packed: bool,
    stack: contextlib.ExitStack,
) -> dict[int, StageData]:
    progress = resolved.progress
    lengths = resolved.config.lengths
    corpora = _open_corpora(resolved, opened, tokenizer, packed, stack)
    positions = collections.Counter(progress.positions)
    data = {}
    for index, (_, fingerprint, mixtures) in opened.items():
        stage = resolved.config.in_stage(index)
        batch_size = stage.train.batch_size
        # A source that other mixtures share is read on from where they leave it.
        corpus = corpora[stage.data].after(count_rows_elsewhere(mixtures, fingerprint, positions))
        start = positions[fingerprint]
        steps_done = 0
        rows_done = 0
        if index == progress.stage:
            steps_done = progress.step - sum(lengths[:index])
            rows_done = progress.stage_rows

        end = ALL
        if stage.train.epochs:
            log.info("Counting the tokens.")
            end = max(start - rows_done, 0) + math.ceil(stage.train.epochs * corpus.epoch_rows())
            lengths[index] = steps_done + math.ceil(max(end - start, 0) / batch_size)
        data[index] = StageData(corpus, fingerprint, mixtures, lengths[index], start, end)
        positions[fingerprint] = min(start + (lengths[index] - steps_done) * batch_size, end)
    return data


def _open_corpora(
    resolved: ResolvedRun,
    opened: Mapping[int, StageSources],
    tokenizer: Tokenizer,
    packed: bool,
    stack: contextlib.ExitStack,
) -> dict[DataConfig, AnyCorpus]:
    """Opens one corpus for each distinct data config. They share one holdout, which none of them trains on."""
    started_sources: set[str] = set()
    for orders in resolved.progress.mixtures.values():
        started_sources.update(SourceOrder(*order).fingerprint for order in orders)
    holdout = Holdout(resolved.pins, started_sources)

    corpora: dict[DataConfig, AnyCorpus] = {}
    for index, stage_sources in opened.items():
        stage = resolved.config.in_stage(index)
        if stage.data not in corpora:
            corpus = open_stage_corpus(stage, stage_sources.sources, tokenizer, packed, resolved.catalog, holdout)
            stack.push(corpus)
            corpus.draw_holdout(stage.validation, stage.train.batch_size)
            corpora[stage.data] = corpus
    for corpus in corpora.values():  # reading can begin only once every stage has added to the holdout
        stack.enter_context(corpus)
    return corpora


def check_cache(ranges: Sequence[Stretch]) -> None:
    """Refuses a disk that is too small for the token cache, and warns if every host would download the same data."""
    require_room(ranges)
    streams: set[str] = set()
    for rows in ranges:
        streams.update(source.name for source, size in count_missing_bytes(rows) if source.is_stream and size)
    if streams and is_multihost():
        log.warning(
            "Each host downloads %s for itself, and the Hub limits the requests of all together. To download it once, "
            "run `jaxlm prepare` first, with a --data.cache-dir that the hosts share.",
            " and ".join(sorted(streams)),
        )
