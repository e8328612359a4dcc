"""A run's data: the training batch at any position, and the validation sets."""

import contextlib
import logging
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

import grain
import numpy as np

from jaxlm.config import DataConfig
from jaxlm.data.batch import Batch, pack
from jaxlm.data.cache import TokenCache, documents
from jaxlm.data.chunks import Piece, pieces
from jaxlm.data.order import Mixture
from jaxlm.data.sources import Source, Sources
from jaxlm.data.stream import ALL, Rows, Shuffled, TokenStream
from jaxlm.errors import UserError
from jaxlm.tokenizer.base import Tokenizer

log = logging.getLogger(__name__)

MANY_EPOCHS = 8
HOLDOUT_TOKENS = 2**19
HOLDOUT_ONE_IN = 20
_TOKENIZER_TRAINING_CHARACTERS = 2**25


class ValidationSet(NamedTuple):
    rows: list[Any]
    """For the corpus to pack."""
    text_bytes: int
    """The UTF-8 length of the text that the targets spell, for bits per byte."""


class Corpus(contextlib.AbstractContextManager):
    """A batch is a pure function of the data, the seed and the position."""

    def __init__(self, config: DataConfig, sources: Sources, tokenizer: Tokenizer, seed: int) -> None:
        self.config = config
        self.cache = TokenCache(config.cache_dir, tokenizer)
        self.tokenizer = tokenizer
        self.mixture = Mixture([source.weight or 1 for source in sources.train])
        self.train: list[Shuffled] = []
        self.validation: dict[str, Rows] = {}
        self._sources, self._seed = sources, seed
        self._streams = {source: TokenStream(source, self.cache) for source in (*sources.train, *sources.validation)}

    def __enter__(self) -> Self:
        """Waits for the first tokens of each source."""
        with contextlib.ExitStack() as on_failure:
            on_failure.push(self)
            log.info("Reading the data. The token cache is %s.", self.cache.folder)
            seq_len, end_id = self.config.seq_len, self.tokenizer.end_id
            for source in self._sources.validation:
                self.validation[source.name] = Rows(self._open_stream(source, 1), seq_len, end_id)
            for index, source in enumerate(self._sources.train):
                window, most_held_out = allowance(self.config, self._sources, source)
                stream, held_out = self._open_stream(source, 1 if self._sources.validation else HOLDOUT_ONE_IN), 0
                if not self._sources.validation:
                    held_out = stream.length(most_held_out * HOLDOUT_ONE_IN) // HOLDOUT_ONE_IN
                    name = "holdout" if len(self._sources.train) == 1 else f"holdout-{source.name}"
                    self.validation[name] = Rows(stream, seq_len, end_id, stop=held_out)
                self.train.append(Shuffled(Rows(stream, seq_len, end_id, start=held_out), (self._seed, index), window))
            on_failure.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        for stream in self._streams.values():
            stream.close()

    def epoch_rows(self) -> int:
        """The rows of all training sources together. Waits until everything is tokenized."""
        return sum(shuffled.rows.count() for shuffled in self.train)

    def batch(self, start: int, stop: int, end: int = ALL) -> Batch:
        """The training rows at these positions. Those from `end` on are empty."""
        spans = []
        for position in range(start, min(stop, end)):
            source, index = self.mixture.locate(position)
            spans.append(self.train[source].rows.span(self.train[source].row(index)))
        return self.pack(spans, stop - start)

    def pack(self, spans: list[np.ndarray], rows: int) -> Batch:
        padded = spans + [np.empty(0, np.int32)] * (rows - len(spans))
        return pack(padded, self.config.seq_len, self.tokenizer.end_id, self.config.mask_documents)

    def batches(
        self, start: int, end: int, batch_size: int, rows: range | None = None
    ) -> contextlib.AbstractContextManager[Iterator[Batch]]:
        """The batches from position `start` to `end`, or these rows of each, prefetched in a thread."""
        own = rows or range(batch_size)
        needed, warned = self.mixture.counts(end), set()

        def load(position: int) -> Batch:
            source, index = self.mixture.locate(position)
            batch = self.batch(position + own.start, position + own.stop, end)
            for shuffled, rows in zip(self.train, needed, strict=True):
                shuffled.look_ahead(index * rows // needed[source], rows)
                stream = shuffled.rows.stream
                if stream.complete and stream not in warned and rows > MANY_EPOCHS * shuffled.rows.count():
                    warned.add(stream)
                    log.warning(
                        "This run passes over %s %.0f times, and the model may learn it by heart. Add data, or "
                        "lower --train.steps.",
                        stream.source.name,
                        rows / shuffled.rows.count(),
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

    def _open_stream(self, source: Source, least: int) -> TokenStream:
        stream = self._streams[source]
        found = stream.length(least)
        if found < least:
            files = ", ".join(reading.file.location for reading in source.readings[:3])
            amount = f"only {found} tokens" if found else "no text"
            raise UserError(f"The source {source.name} ({files}) holds {amount}. Give it more text.")
        return stream


@contextlib.contextmanager
def prefetch(load: Callable[[int], Batch], start: int, end: int, batch_size: int) -> Iterator[Iterator[Batch]]:
    positions = grain.MapDataset.range(start, end, batch_size)
    loader = iter(positions.map(load).to_iter_dataset(grain.ReadOptions(num_threads=1, prefetch_buffer_size=4)))
    with contextlib.closing(loader):
        yield loader


def allowance(config: DataConfig, sources: Sources, source: Source) -> tuple[int, int]:
    """A source's rows in a shuffle window, and its most held-out tokens. The sources of a mixture share both."""
    share = (source.weight or 1) / sum(other.weight or 1 for other in sources.train)
    return math.ceil(share * config.shuffle_window / config.seq_len) or ALL, math.ceil(share * HOLDOUT_TOKENS)


def sample_text(sources: Sources) -> list[str]:
    """The start of each training source, to train a tokenizer on."""
    texts = []
    for source in sources.train:
        left = _TOKENIZER_TRAINING_CHARACTERS // len(sources.train)
        for piece in pieces(documents(list(source.readings), None)):
            assert isinstance(piece, Piece)
            texts.append(piece.text)
            left -= len(piece.text)
            if left <= 0:
                break
    return texts
