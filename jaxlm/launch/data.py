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
from jaxlm.data.corpus import Corpus, open_corpus
from jaxlm.data.holdout import Holdout
from jaxlm.data.identity import OtherData, fingerprint_rows, fingerprint_source, has_pin, pin_training_files
from jaxlm.data.order import Mixture, SourceOrder
from jaxlm.data.policy import policy_for
from jaxlm.data.prefill import RowRange, estimate_missing_bytes, require_disk_space
from jaxlm.data.sources import Sources, open_sources
from jaxlm.data.stream import UNLIMITED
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
    corpus: Corpus
    fingerprint: str
    mixtures: dict[str, list[Any]]
    steps: int
    """The stage's length. For a stage in epochs, it has now been counted."""
    start: int
    """The position of the first row that the stage has still to train on."""
    end: int
    """The position at which its epochs end. For a stage in steps, this is never reached."""


class Mixtures:
    """Remembers the order of the sources in every mixture that a run has had, by the mixture's fingerprint."""

    def __init__(self, stored: Mapping[str, Sequence[Sequence[Any]]]) -> None:
        self.orders: dict[str, list[SourceOrder]] = {}
        for fingerprint, orders in stored.items():
            self.orders[fingerprint] = [SourceOrder(*order) for order in orders]

    def add(self, fingerprint: str, sources: Sources, config: DataConfig, seed: int) -> Sources:
        """Returns the sources with their orders. A source that an earlier mixture has keeps the order it had there."""
        if fingerprint not in self.orders:
            self.orders[fingerprint] = self._choose_orders(fingerprint, sources, config, seed)
        return sources.with_orders(self.orders[fingerprint])

    def _choose_orders(self, mixture: str, sources: Sources, config: DataConfig, seed: int) -> list[SourceOrder]:
        known: dict[str, SourceOrder] = {}
        for earlier in self.orders.values():
            known.update((order.fingerprint, order) for order in earlier)
        copies: collections.Counter[str] = collections.Counter()  # a mixture may list the same content twice
        orders = []
        for source in sources.train:
            content = fingerprint_source(source, config)
            copies[content] += 1
            fingerprint = f"{content}-{copies[content]}"
            if not source.policy.continues_sources:
                fingerprint += f"-{mixture}"
            if fingerprint in known:
                orders.append(known[fingerprint]._replace(weight=source.order.weight))
            else:
                shard_seed = seed if source.policy.shuffles_parts else None
                orders.append(source.order._replace(fingerprint=fingerprint, shard_seed=shard_seed))
        return orders


def count_rows_elsewhere(
    mixtures: Mapping[str, Sequence[SourceOrder]], fingerprint: str, positions: Mapping[str, int]
) -> dict[str, int]:
    """Returns how many rows each source has given to all mixtures but this one, by the source's fingerprint."""
    rows: collections.Counter[str] = collections.Counter()
    for other, orders in mixtures.items():
        if other == fingerprint or not positions.get(other):
            continue
        counts = Mixture([order.weight for order in orders]).counts(positions[other])
        for order, count in zip(orders, counts, strict=True):
            rows[order.fingerprint] += count
    return rows


def open_stage_sources(resolved: ResolvedRun, indices: Sequence[int]) -> dict[int, StageSources]:
    mixtures = Mixtures(resolved.progress.mixtures)
    rules = resolved.progress.data_rules
    if not policy_for(rules).is_strict:
        log.warning(
            "jaxlm 0.1 or 0.2 began this run, so it keeps that release's order of rows and holdout. If that release "
            "misread a file, for example its padding or its spelled-out end tokens, the run now gets other tokens."
        )
    opened = {}
    for index in indices:
        config = resolved.config.in_stage(index)
        try:
            sources = open_sources(config.data, resolved.pins, resolved.request.code.items, rules)
            _require_countable_epochs(config, sources)
            fingerprint = fingerprint_rows(pin_training_files(sources.train, resolved.pins, index), config.data)
        except UserError as error:
            if not resolved.config.stages:
                raise
            raise type(error)(f"Stage {index + 1}: {error}") from error
        sources = mixtures.add(fingerprint, sources, config.data, config.train.seed)
        opened[index] = StageSources(sources, fingerprint, dict(mixtures.orders))
    return opened


def _require_countable_epochs(config: Config, sources: Sources) -> None:
    if config.data.task != "text":  # examples are all tokenized before the first step, even from a stream
        return
    if config.train.epochs:
        sources.require_finite("--train.epochs")
    if config.checkpoint.every_epochs:
        sources.require_finite("--checkpoint.every-epochs")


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
            sources = open_sources(data, pins, resolved.request.code.items, resolved.progress.data_rules)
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
) -> Corpus:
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

        end = UNLIMITED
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
) -> dict[DataConfig, Corpus]:
    """Opens one corpus for each distinct data config. They share one holdout, which none of them trains on."""
    started_sources: set[str] = set()
    for orders in resolved.progress.mixtures.values():
        started_sources.update(SourceOrder(*order).fingerprint for order in orders)
    holdout = Holdout(resolved.pins, started_sources)

    corpora: dict[DataConfig, Corpus] = {}
    for index, stage_sources in opened.items():
        stage = resolved.config.in_stage(index)
        if stage.data not in corpora:
            corpus = open_stage_corpus(stage, stage_sources.sources, tokenizer, packed, resolved.catalog, holdout)
            stack.callback(corpus.close)
            corpus.draw_holdout(stage.validation, stage.train.batch_size)
            corpora[stage.data] = corpus
    for corpus in corpora.values():  # reading can begin only once every stage has added to the holdout
        corpus.open()
    return corpora


def check_cache(ranges: Sequence[RowRange]) -> None:
    """Refuses a disk that is too small for the token cache, and warns if every host would download the same data."""
    require_disk_space(ranges)
    streams: set[str] = set()
    for row_range in ranges:
        for source, missing_bytes in estimate_missing_bytes(row_range):
            if source.is_stream and missing_bytes:
                streams.add(source.name)
    if streams and is_multihost():
        log.warning(
            "Each host downloads %s for itself, and the Hub limits the requests of all together. To download it once, "
            "run `jaxlm prepare` first, with a --data.cache-dir that the hosts share.",
            " and ".join(sorted(streams)),
        )
