"""A run's data: the training batch at any position, and the validation sets."""

import contextlib
import copy
import dataclasses
import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import grain
import numpy as np

from jaxlm.config import DataConfig
from jaxlm.data.batch import Batch, pack
from jaxlm.data.cache import Part, TokenCache, parts, parts_in_order
from jaxlm.data.catalog import Catalog
from jaxlm.data.order import Mixture
from jaxlm.data.sources import Source, Sources
from jaxlm.data.stream import ALL, Rows, Shuffled, TokenStream
from jaxlm.errors import UserError
from jaxlm.tokenizer.base import Tokenizer

log = logging.getLogger(__name__)

MANY_EPOCHS = 8
HOLDOUT_TOKENS = 2**19
HOLDOUT_ONE_IN = 20
_FILES_TO_PEEK_AT = 16


class ValidationSet(NamedTuple):
    rows: list[Any]
    """For the corpus to pack."""
    text_bytes: int
    """The UTF-8 length of the text that the targets spell, for bits per byte."""


class Mixed(contextlib.AbstractContextManager):
    """Knows which row of which source stands at a position."""

    def __init__(self, sources: Sources) -> None:
        self.sources = sources
        self.mixture = Mixture([source.order.weight for source in sources.train])
        self.offsets = [0] * len(sources.train)

    def after(self, rows: Mapping[str, int]) -> Self:
        """The same open corpus, with each source read on after its rows, which are given by fingerprint."""
        later = copy.copy(self)
        later.offsets = [rows.get(source.order.fingerprint, 0) for source in self.sources.train]
        return later

    def locate(self, position: int) -> tuple[int, int]:
        source, index = self.mixture.locate(position)
        return source, self.offsets[source] + index

    def counts(self, position: int) -> list[int]:
        """The rows that each source has given before this position."""
        return [offset + count for offset, count in zip(self.offsets, self.mixture.counts(position), strict=True)]


class Corpus(Mixed):
    """A batch is a pure function of the data, the seed and the position."""

    def __init__(
        self, config: DataConfig, sources: Sources, tokenizer: Tokenizer, seed: int, catalog: Catalog | None = None
    ) -> None:
        super().__init__(sources)
        self.config, self.tokenizer, self._seed = config, tokenizer, seed
        self.cache = TokenCache(config.cache_dir, tokenizer, catalog)
        self.train: list[Shuffled] = []
        self.validation: dict[str, Rows] = {}
        self._streams: list[TokenStream] = []
        formats = {one.file.format for source in (*sources.train, *sources.validation) for one in source.readings}
        if config.separator and not formats & {"text", None}:
            log.warning("data.separator splits plain text files, and there are none.")
        for source in (*sources.train, *sources.validation):  # here, since what is cached is not read
            any(reading.warn_of_separators() for reading in source.readings[:_FILES_TO_PEEK_AT])

    def __enter__(self) -> Self:
        """Waits for the first tokens of each source."""
        with contextlib.ExitStack() as on_failure:
            on_failure.push(self)
            log.info("Reading the data. The token cache is %s.", self.cache.folder)
            for source in self.sources.validation:
                self.validation[source.name] = self._open_rows(source, parts(source))
            for source in self.sources.train:
                window, most_held_out = allowance(self.config, source)
                rows = self._open_rows(source, parts_in_order(source), 1 if self.sources.validation else HOLDOUT_ONE_IN)
                if not self.sources.validation:
                    self._hold_out(source, rows.stream, most_held_out)
                self.train.append(Shuffled(rows, (self._seed, source.order.number), window))
            on_failure.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        for stream in self._streams:
            stream.close()

    def epoch_rows(self) -> int:
        """The rows of all training sources together. Waits until everything is tokenized."""
        return sum(shuffled.rows.count() for shuffled in self.train)

    def batch(self, start: int, stop: int, end: int = ALL) -> Batch:
        """The training rows at these positions. Those from `end` on are empty."""
        return self.pack([self.span(position) for position in range(start, min(stop, end))], stop - start)

    def span(self, position: int) -> np.ndarray:
        source, index = self.locate(position)
        return self.train[source].rows.span(self.train[source].row(index))

    def pack(self, spans: list[np.ndarray], rows: int) -> Batch:
        padded = spans + [np.empty(0, np.int32)] * (rows - len(spans))
        return pack(padded, self.config.seq_len, self.tokenizer.end_id, self.config.mask_documents)

    def batches(
        self, start: int, end: int, batch_size: int, rows: range | None = None
    ) -> contextlib.AbstractContextManager[Iterator[Batch]]:
        """The batches from position `start` to `end`, or these rows of each, prefetched in a thread."""
        own = rows or range(batch_size)
        needed, warned = self.counts(end), set()

        def load(position: int) -> Batch:
            batch = self.batch(position + own.start, position + own.stop, end)
            for index, (source, shuffled) in enumerate(zip(self.sources.train, self.train, strict=True)):
                offset, last = self.offsets[index], needed[index]
                shuffled.look_ahead(offset + (last - offset) * position // end, last)
                if shuffled.rows.stream.complete and index not in warned and last > MANY_EPOCHS * shuffled.rows.count():
                    warned.add(index)
                    log.warning(
                        "This run passes over %s %.0f times, and the model may learn it by heart. Add data, or "
                        "lower --train.steps.",
                        source.name,
                        last / shuffled.rows.count(),
                    )
            return batch

        return prefetch(load, start, end, batch_size)

    def validation_sets(self, most_rows: int | None) -> dict[str, ValidationSet]:
        sets = {}
        for name, rows in self.validation.items():
            spans = [rows.span(row) for row in range(rows.count(most_rows or ALL))]
            sets[name] = ValidationSet(spans, self._text_bytes(np.concatenate([span[1:] for span in spans])))
        return sets

    def _text_bytes(self, ids: np.ndarray) -> int:
        by_document = np.split(ids, np.flatnonzero(ids == self.tokenizer.end_id))
        markers = [self.tokenizer.end_id, *self.tokenizer.opening]
        return sum(len(self.tokenizer.decode(x[~np.isin(x, markers)].tolist()).encode()) for x in by_document)

    def _open_rows(self, source: Source, in_order: Sequence[Part], least: int = 1) -> Rows:
        stream = TokenStream(in_order, self.cache)
        self._streams.append(stream)
        found = stream.length(least)
        if found < least:
            files = ", ".join(reading.file.location for reading in source.readings[:3])
            amount = f"only {found} tokens" if found else "no text"
            raise UserError(f"The source {source.name} ({files}) holds {amount}. Give it more text.")
        return Rows(stream, self.config.seq_len, self.tokenizer.end_id)

    def _hold_out(self, source: Source, training: TokenStream, most: int) -> None:
        """The start of the first files by name, so that runs with different seeds are scored on the same text."""
        count = training.length(most * HOLDOUT_ONE_IN) // HOLDOUT_ONE_IN
        rows = self._open_rows(source, parts(source))
        training.withhold(rows.stream.keep_only(count))
        name = "holdout" if len(self.sources.train) == 1 else f"holdout-{source.name}"
        self.validation[name] = dataclasses.replace(rows, stop=count)


@contextlib.contextmanager
def prefetch(load: Callable[[int], Batch], start: int, end: int, batch_size: int) -> Iterator[Iterator[Batch]]:
    positions = grain.MapDataset.range(start, end, batch_size)
    loader = iter(positions.map(load).to_iter_dataset(grain.ReadOptions(num_threads=1, prefetch_buffer_size=4)))
    with contextlib.closing(loader):
        yield loader


def allowance(config: DataConfig, source: Source) -> tuple[int, int]:
    """A source's rows in a shuffle window, and its most held-out tokens. The sources of a mixture share both."""
    share = source.order.share
    return math.ceil(share * config.shuffle_window / config.seq_len) or ALL, math.ceil(share * HOLDOUT_TOKENS)


def tokens_to_read(config: DataConfig, source: Source, rows: int) -> int:
    """At most, for its first `rows`: whole shuffle windows, and what it takes to hold out a slice."""
    window, held_out = allowance(config, source)
    return max(held_out + math.ceil(rows / window) * window * config.seq_len, held_out * HOLDOUT_ONE_IN)
