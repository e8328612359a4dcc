"""A run's data: the training batch at any position, and the validation sets."""

import contextlib
import dataclasses
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Self

import numpy as np

from jaxlm.config import DataConfig, TrainConfig, ValidationConfig
from jaxlm.data.batch import Batch, pack
from jaxlm.data.cache import TokenCache
from jaxlm.data.catalog import Catalog
from jaxlm.data.holdout import MOST_TOKENS, ONE_IN, CopySearch, Holdout, draw_from_text
from jaxlm.data.identity import identify_reading
from jaxlm.data.order import key_of
from jaxlm.data.parts import Part, find_unseekable, identify_part, parts, parts_in_order
from jaxlm.data.sources import Source, Sources
from jaxlm.data.stream import ALL, Arrangement, Rows, Shuffled, TokenStream
from jaxlm.data.tasks.mixed import Bookmarks, Mixed, ValidationSet, prefetch
from jaxlm.errors import UserError
from jaxlm.tokenizer.base import Tokenizer

log = logging.getLogger(__name__)

MANY_EPOCHS = 8


class Corpus(Mixed):
    """Running text. A batch is a pure function of the data, the seed, the position and the run's places."""

    train: list[Shuffled]

    def __init__(
        self,
        config: DataConfig,
        sources: Sources,
        tokenizer: Tokenizer,
        seed: int,
        catalog: Catalog | None = None,
        holdout: Holdout | None = None,
    ) -> None:
        super().__init__(sources, holdout)
        self.config, self.tokenizer, self._seed = config, tokenizer, seed
        self.cache = TokenCache(config.cache_dir, tokenizer, catalog)
        self.validation: dict[str, Rows | np.ndarray] = {}
        self._arrangements: list[Arrangement] = []
        self._streams: list[TokenStream] = []
        formats = {one.file.format for source in (*sources.train, *sources.validation) for one in source.readings}
        if config.separator and not formats & {"text", None}:
            log.warning("data.separator splits plain text files, and there are none.")

    def draw_holdout(self, validation: ValidationConfig, batch_size: int) -> None:
        if not self._has_drawn:
            log.info("Reading the data. The token cache is %s.", self.cache.folder)
        super().draw_holdout(validation, batch_size)

    def __enter__(self) -> Self:
        """Waits for the first tokens of each source."""
        with contextlib.ExitStack() as on_failure:
            on_failure.push(self)
            self.draw_holdout(ValidationConfig(), TrainConfig.batch_size)
            for source in self.sources.validation:
                self.validation[source.name] = self._open_rows(source, parts(source))
            for index, source in enumerate(self.sources.train):
                self._arrangements.append(self._arrange(source) if source.rules >= 3 else self._withhold_start(source))
                self.train.append(self._restart(index, 0, {}))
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

    def _list_validation(self) -> list[str]:
        return list(self.validation)

    def _take_validation(self, name: str, most_rows: int | None) -> ValidationSet:
        rows, seq_len = self.validation[name], self.config.seq_len
        if isinstance(rows, Rows):
            spans = [rows.span(row) for row in range(rows.count(most_rows or ALL))]
        else:
            ids = np.insert(rows, 0, self.tokenizer.end_id)
            spans = [ids[start : start + seq_len + 1] for start in range(0, len(rows), seq_len)][: most_rows or None]
        return ValidationSet(spans, self._text_bytes(np.concatenate([span[1:] for span in spans])))

    def _text_bytes(self, ids: np.ndarray) -> int:
        by_document = np.split(ids, np.flatnonzero(ids == self.tokenizer.end_id))
        markers = [self.tokenizer.end_id, *self.tokenizer.opening]
        return sum(len(self.tokenizer.decode(x[~np.isin(x, markers)].tolist()).encode()) for x in by_document)

    def _open_rows(
        self, source: Source, in_order: Sequence[Part], arrangement: Arrangement | None = None, least: int = 1
    ) -> Rows:
        stream = TokenStream(in_order, self.cache, arrangement)
        self._streams.append(stream)
        found = stream.length(least)
        if found < least:
            files = ", ".join(reading.file.location for reading in source.readings[:3])
            amount = f"only {found} tokens" if found else "no text"
            raise UserError(f"The source {source.name} ({files}) holds {amount}. Give it more text.")
        return Rows(stream, self.config.seq_len, self.tokenizer.end_id)

    def _list_bookmark_keys(self, index: int) -> list[str]:
        return [identify_part(part) for part in parts(self.sources.train[index])]

    def _restart(self, index: int, first_row: int, read: Bookmarks) -> Shuffled:
        source = self.sources.train[index]
        rows = self._open_rows(
            source, parts_in_order(source), dataclasses.replace(self._arrangements[index], read=read)
        )
        return Shuffled(rows, (self._seed, source.order.number), count_window_rows(self.config, source), first_row)

    def _mark(self, index: int, rows: int) -> Bookmarks | None:
        """A window that is begun counts as read. What is left of it lies in scraps, which would make poor long rows."""
        return self.train[index].count_read(rows)

    def _draw(self, index: int, most_rows: Callable[[int], int]) -> bool:
        seq_len = self.config.seq_len
        most_tokens = most_rows(seq_len) * seq_len or MOST_TOKENS
        return draw_from_text(self.holdout, self.sources.train[index], self.cache, most_tokens)

    def _arrange(self, source: Source) -> Arrangement:
        """Also adds the source's validation set, if the run was given none."""
        passages, _ = self.holdout.left_out_of(source.order.fingerprint)
        if not self.sources.validation:
            files = {identify_reading(reading) for reading in source.readings}
            if own := [passage.ids for passage in passages if passage.file in files]:
                self._held_out.add(name := self._name_validation("holdout", source))
                self.validation[name] = np.concatenate(own, dtype=np.int32)
            else:
                rows = self._open_rows(source, parts(source), least=ONE_IN)
                log.warning("%s has no text to spare, so validation scores text that is trained on.", source.name)
                self.validation[self._name_validation("train", source)] = rows
        seed = source.order.shard_seed
        shuffled = {} if seed is None else dict.fromkeys(find_unseekable(source), key_of(seed, source.order.number))
        return Arrangement(CopySearch(passages, self.tokenizer.end_id) if passages else None, shuffled=shuffled)

    def _withhold_start(self, source: Source) -> Arrangement:
        """The holdout of format versions 1 and 2: the start of the first files by name."""
        if self.sources.validation:
            return Arrangement()
        training = self._open_rows(source, parts_in_order(source), least=ONE_IN).stream
        count = training.length(math.ceil(source.order.share * MOST_TOKENS) * ONE_IN) // ONE_IN
        training.close()
        rows = self._open_rows(source, parts(source))
        self.validation[self._name_validation("holdout", source)] = dataclasses.replace(rows, stop=count)
        return Arrangement(withheld=rows.stream.keep_only(count))


def count_window_rows(config: DataConfig, source: Source) -> int:
    """The rows in a source's shuffle window. The sources of a mixture share `data.shuffle_window`."""
    return math.ceil(source.order.share * config.shuffle_window / config.seq_len) or ALL


def tokens_to_read(config: DataConfig, source: Source, rows: int) -> int:
    """At most, for its first `rows`: whole shuffle windows, and what is held out of them."""
    window = count_window_rows(config, source)
    return math.ceil(source.order.share * MOST_TOKENS) + math.ceil(rows / window) * window * config.seq_len
