"""Opens each stage's data, and finds where in it the stage starts and ends."""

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
from jaxlm.launch.settings.resolve import ResolvedRun
from jaxlm.parallel.hosts import is_multihost
from jaxlm.tokenizer.base import Tokenizer

log = logging.getLogger(__name__)


class StageSources(NamedTuple):
    sources: Sources
    """In the run's order."""
    fingerprint: str
    """Of the rows that they make."""
    mixtures: dict[str, list[Any]]
    """Those of the run up to this stage."""


@dataclass(frozen=True)
class StageData:
    corpus: AnyCorpus
    """With each source read on from where other stages leave it."""
    steps: int
    start: int
    end: int
    """The position at which what is left of the stage starts, and that at which its epochs end."""


def open_stage_sources(resolved: ResolvedRun, indices: Sequence[int]) -> dict[int, StageSources]:
    mixtures, rules = Mixtures(resolved.progress.mixtures), resolved.progress.data_rules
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


def require_same_data(resolved: ResolvedRun, stages: Sequence[int]) -> None:
    """For stages that have nothing left to train. Their files may be gone, but they may not be others."""
    assert resolved.origin.stored is not None
    for index in (index for index in stages if has_pin(resolved.pins, index)):
        data, pins = resolved.config.in_stage(index).data, dict(resolved.pins)
        is_same_setting = data.train == resolved.origin.stored.config.in_stage(index).data.train
        is_over = index < resolved.progress.stage
        if is_same_setting and (is_over or any("://" in spec for spec in data.train)):
            continue
        try:
            sources = open_sources(data, pins, resolved.request.code.items, max(resolved.progress.data_rules, 2))
            pin_training_files(sources.train, pins, index)
        except UserError as error:
            if isinstance(error, OtherData) or not (is_same_setting or is_over):
                raise


def open_stage_corpus(
    stage: Config,
    sources: Sources,
    tokenizer: Tokenizer,
    packed: bool,
    catalog: Catalog | None = None,
    holdout: Holdout | None = None,
) -> AnyCorpus:
    if stage.data.mask_documents and not packed:
        raise UserError("A model that is given only ids cannot keep documents apart. Turn data.mask_documents off.")
    seed, causal = stage.train.seed, stage.model.causal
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
    progress, lengths = resolved.progress, resolved.config.lengths
    positions = collections.Counter(progress.positions)
    begun_sources = {SourceOrder(*order).fingerprint for orders in progress.mixtures.values() for order in orders}
    holdout = Holdout(resolved.pins, begun_sources)
    corpora: dict[DataConfig, AnyCorpus] = {}
    for index, (sources, _, _) in opened.items():
        stage = resolved.config.in_stage(index)
        if stage.data not in corpora:
            corpora[stage.data] = open_stage_corpus(stage, sources, tokenizer, packed, resolved.catalog, holdout)
            stack.push(corpora[stage.data])
            corpora[stage.data].draw_holdout(stage.validation, stage.train.batch_size)
    for corpus in corpora.values():  # only now, since each stage leaves out what any of them holds out
        stack.enter_context(corpus)

    placed = {}
    for index, (_, data, mixtures) in opened.items():
        stage = resolved.config.in_stage(index)
        corpus = corpora[stage.data].after(count_rows_elsewhere(mixtures, data, positions))
        begun, batch_size, end = index == progress.stage, stage.train.batch_size, ALL
        done = progress.step - sum(lengths[:index]) if begun else 0
        if stage.train.epochs:
            log.info("Counting the tokens.")
            first = max(positions[data] - (progress.stage_rows if begun else 0), 0)
            end = first + math.ceil(stage.train.epochs * corpus.epoch_rows())
            lengths[index] = done + math.ceil(max(end - positions[data], 0) / batch_size)
        placed[index] = StageData(corpus, lengths[index], positions[data], end)
        positions[data] = min(positions[data] + (lengths[index] - done) * batch_size, end)
    return placed


def check_cache(stretches: Sequence[Stretch]) -> None:
    """Refuses a disk that is too small, and warns of downloads that every host would make."""
    require_room(stretches)
    streams = {
        source.name for one in stretches for source, size in count_missing_bytes(one) if source.is_stream and size
    }
    if streams and is_multihost():
        log.warning(
            "Each host downloads %s for itself, and the Hub limits the requests of all together. To download it once, "
            "run `jaxlm prepare` first, with a --data.cache-dir that the hosts share.",
            " and ".join(sorted(streams)),
        )
