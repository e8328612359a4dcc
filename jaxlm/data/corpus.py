"""A run's data: the training batch at any position, and the validation sets.

Has each source read on from one stage to the next, whatever it is mixed with.

What every corpus does: it mixes its sources, and keeps the run's place in the data from stage to stage.

A source that a later stage reads in the same way simply goes on from its count of rows. With another row length, or
in another pool, those counts mean nothing. So a run also keeps a bookmark in each file that it is part way through.
A source that finds another's bookmarks in its files restarts: what is unread comes first, and the rest ends its epoch.

A run's data when it is examples and not running text. All are tokenized at the start, into the token cache.

The corpus for each `data.task`, and the form of its batches.

Training examples as text, just as the model gets them.
"""

import abc
import base64
import bisect
import collections
import contextlib
import copy
import dataclasses
import hashlib
import heapq
import itertools
import logging
import math
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import grain
import numpy as np

from jaxlm.config import DataConfig, TrainConfig, ValidationConfig
from jaxlm.console import busy
from jaxlm.data.batch import Batch, pack
from jaxlm.data.cache import Catalog, TokenCache
from jaxlm.data.holdout import MOST_TOKENS, ONE_IN, CopySearch, Holdout, draw_from_text, draw_records
from jaxlm.data.identity import fingerprint_source, identify_reading
from jaxlm.data.order import Mixture, SourceOrder, key_of, permute, permute_many
from jaxlm.data.parts import Part, find_unseekable, identify_part, join_small_files, parts, parts_in_order
from jaxlm.data.sources import Source, Sources
from jaxlm.data.stream import ALL, Arrangement, Rows, Shuffled, TokenStream
from jaxlm.data.tasks.chats import Conversations
from jaxlm.data.tasks.examples import Converter, Example, ExampleReading, Examples, index_examples
from jaxlm.data.tasks.first_release import FirstReleaseConversations
from jaxlm.data.tasks.labelled_texts import LabelledTexts
from jaxlm.data.tasks.pairs import Pairs
from jaxlm.data.tasks.tokenized import TokenizedExamples
from jaxlm.errors import UserError
from jaxlm.tokenizer.base import Tokenizer

log = logging.getLogger(__name__)


class Mixtures:
    """The sources of each training data that a run has had, by that data's fingerprint."""

    def __init__(self, stored: Mapping[str, Sequence[Sequence[Any]]]) -> None:
        self.orders = {data: [SourceOrder(*order) for order in orders] for data, orders in stored.items()}

    def add(self, data: str, sources: Sources, config: DataConfig, seed: int) -> Sources:
        """Returns the sources in the run's order."""
        if data not in self.orders:
            known = {order.fingerprint: order for orders in self.orders.values() for order in orders}
            copies: collections.Counter[str] = collections.Counter()
            self.orders[data] = []
            for source in sources.train:
                content = fingerprint_source(source, config)
                copies[content] += 1
                new = source.order._replace(fingerprint=f"{content}-{copies[content]}", shard_seed=seed)
                self.orders[data].append(known.get(new.fingerprint, new)._replace(weight=new.weight))
        return sources.in_order(self.orders[data])


def count_rows_elsewhere(
    mixtures: Mapping[str, Sequence[SourceOrder]], data: str, positions: Mapping[str, int]
) -> dict[str, int]:
    """How many rows each source has given to the mixtures besides `data`, by its fingerprint."""
    rows: collections.Counter[str] = collections.Counter()
    for other, orders in mixtures.items():
        if other != data and positions.get(other):
            counts = Mixture([order.weight for order in orders]).counts(positions[other])
            rows.update({order.fingerprint: count for order, count in zip(orders, counts, strict=True)})
    return rows


Bookmarks = dict[str, Any]
"""By a file or a part: how much of it has been read in the present epoch, in a form that is the corpus's own."""


class ValidationSet(NamedTuple):
    rows: list[Any]
    """For the corpus to pack."""
    text_bytes: int
    """The UTF-8 length of the text that the targets spell, for bits per byte."""


class Places(NamedTuple):
    """As `Progress` keeps them. Both are by the fingerprint of a source."""

    bookmarks: dict[str, Bookmarks]
    """Each is under the source that last read the file."""
    restarts: dict[str, Any]
    """The source's count of rows when it last restarted, and the bookmarks that it found then."""


class Mixed(contextlib.AbstractContextManager):
    def __init__(self, sources: Sources, holdout: Holdout | None) -> None:
        self.sources, self.holdout = sources, holdout or Holdout()
        self.mixture = Mixture([source.order.weight for source in sources.train])
        self.offsets = [0] * len(sources.train)
        self.train: list[Any] = []
        self._places = Places({}, {})
        self._held_out: set[str] = set()  # the names of those validation sets
        self._has_drawn = False

    def after(self, rows: Mapping[str, int]) -> Self:
        """The same open corpus, with each source read on after its rows, which are given by fingerprint."""
        later = copy.copy(self)
        later.offsets = [rows.get(source.order.fingerprint, 0) for source in self.sources.train]
        later.train = list(self.train)
        return later

    def locate(self, position: int) -> tuple[int, int]:
        source, index = self.mixture.locate(position)
        return source, self.offsets[source] + index

    def counts(self, position: int) -> list[int]:
        """The rows that each source has given before this position."""
        return [offset + count for offset, count in zip(self.offsets, self.mixture.counts(position), strict=True)]

    def draw_holdout(self, validation: ValidationConfig, batch_size: int) -> None:
        """Adds this data's share to the run's holdout: as much as a validation scores."""
        if self._has_drawn:
            return
        self._has_drawn = True
        for index, source in enumerate(self.sources.train):
            if source.rules < 3:
                continue
            self.holdout.note_files([identify_reading(reading) for reading in source.readings])
            if not self.sources.validation and self._draw(index, lambda width: validation.most_rows(batch_size, width)):
                self.holdout.note_limit(validation)

    def validation_sets(self, most_rows: int | None, whole_holdout: bool = False) -> dict[str, ValidationSet]:
        limits = dict.fromkeys(self._list_validation(), most_rows)
        limits |= dict.fromkeys(self._held_out if whole_holdout else ())
        return {name: self._take_validation(name, limit) for name, limit in limits.items()}

    def read_on(self, places: Places, position: int) -> None:
        """Takes up the run's place, before the batch at this position is read."""
        ours = [source.order.fingerprint for source in self.sources.train]
        bookmarks = {reader: dict(marks) for reader, marks in places.bookmarks.items()}
        restarts = dict(places.restarts)
        others = [marks for reader, marks in bookmarks.items() if reader not in ours and marks]
        for index, (fingerprint, rows) in enumerate(zip(ours, self.counts(position), strict=True)):
            keys = self._list_bookmark_keys(index) if others else []
            if found := {key: marks.pop(key) for marks in others for key in keys if key in marks}:
                bookmarks[fingerprint] = bookmarks.get(fingerprint, {}) | found
                restarts[fingerprint] = [rows, bookmarks[fingerprint]]
            if restarts.get(fingerprint) != self._places.restarts.get(fingerprint):
                self.train[index] = self._restart(index, *restarts[fingerprint])
        self._places = Places(bookmarks, restarts)

    def places_at(self, position: int) -> Places:
        bookmarks = dict(self._places.bookmarks)
        for index, (source, rows) in enumerate(zip(self.sources.train, self.counts(position), strict=True)):
            first_row, found = self._places.restarts.get(source.order.fingerprint, (0, {}))
            if source.rules >= 3 and rows > first_row:
                marks = self._mark(index, rows)
                bookmarks[source.order.fingerprint] = {} if marks is None else found | marks
        return Places({reader: marks for reader, marks in bookmarks.items() if marks}, self._places.restarts)

    def _name_validation(self, kind: str, source: Source) -> str:
        return kind if len(self.sources.train) == 1 else f"{kind}-{source.name}"

    @abc.abstractmethod
    def _draw(self, index: int, most_rows: Callable[[int], int]) -> bool:
        """Adds to the holdout from one source, and says whether it did. `most_rows` takes a row's width; 0 is all."""

    @abc.abstractmethod
    def _list_validation(self) -> list[str]: ...

    @abc.abstractmethod
    def _take_validation(self, name: str, most_rows: int | None) -> ValidationSet: ...

    @abc.abstractmethod
    def _list_bookmark_keys(self, index: int) -> list[str]: ...

    @abc.abstractmethod
    def _restart(self, index: int, first_row: int, read: Bookmarks) -> Any:
        """The source's entry of `train`, with what is unread first."""

    @abc.abstractmethod
    def _mark(self, index: int, rows: int) -> Bookmarks | None:
        """The source's bookmarks after this many rows. None once nothing is left unread."""


@contextlib.contextmanager
def prefetch(load: Callable[[int], Batch], start: int, end: int, batch_size: int) -> Iterator[Iterator[Batch]]:
    positions = grain.MapDataset.range(start, end, batch_size)
    loader = iter(positions.map(load).to_iter_dataset(grain.ReadOptions(num_threads=1, prefetch_buffer_size=4)))
    with contextlib.closing(loader):
        yield loader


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


_MOST_HELD_OUT = 1000  # records, in format versions 1 and 2
_WIDTH_STEP = 16

Row = list[Example]


@dataclass(frozen=True)
class ExampleRows:
    examples: Examples
    """In the order of their files."""
    by_row: np.ndarray
    starts: np.ndarray
    """Their indices row after row, and where among those each row starts, and the last ends."""
    unread: int
    """The rows that hold no example which the run has read before. They come first."""
    first_index: int = 0
    """At which the first epoch begins."""

    def __len__(self) -> int:
        return len(self.starts) - 1

    def __getitem__(self, row: int) -> Row:
        return [self.examples[index] for index in self.by_row[self.starts[row] : self.starts[row + 1]]]

    def shuffled(self, index: int, *seed: int) -> Row:
        """Epoch after epoch, each in an order of its own."""
        epoch, index = divmod(index - self.first_index, len(self))
        key = key_of(*seed, epoch)
        if epoch:
            return self[permute(index, len(self), key)]
        if index < self.unread:
            return self[permute(index, self.unread, key)]
        return self[self.unread + permute(index - self.unread, len(self) - self.unread, key)]

    def find_read(self, stop: int, *seed: int) -> np.ndarray | None:
        """For each example, whether it comes before index `stop` or was read earlier. None if all are."""
        if stop - self.first_index >= self.unread:
            return None
        is_read = np.arange(len(self)) >= self.unread
        is_read[permute_many(np.arange(stop - self.first_index), self.unread, key_of(*seed, 0))] = True
        return np.repeat(is_read, np.diff(self.starts))[np.argsort(self.by_row)]


class ExampleCorpus(Mixed):
    """Has `Corpus`'s methods, and its promise: a batch is a pure function of the data, the seed and the position."""

    train: list[ExampleRows]

    def __init__(
        self,
        config: DataConfig,
        sources: Sources,
        tokenizer: Tokenizer,
        seed: int,
        causal: bool,
        packed: bool,
        catalog: Catalog | None = None,
        holdout: Holdout | None = None,
    ) -> None:
        super().__init__(sources, holdout)
        self.config, self.tokenizer = config, tokenizer
        self.cache = TokenCache(config.cache_dir, tokenizer, catalog, dtype="uint32")
        self._seed, self._causal = seed, causal
        self._packed = config.packs_examples and packed
        self._convert = _choose_converter(config, tokenizer, causal, [*sources.train, *sources.validation][0].rules)
        self.width = config.seq_len
        """Of a batch. Pairs have a row for each side, so theirs is only as wide as the longest."""
        self.validation: dict[str, ExampleRows] = {}
        self._examples: list[Examples] = []  # of each training source, before any are held out
        self._epoch_rows = 0
        self._streams: list[TokenStream] = []

    def draw_holdout(self, validation: ValidationConfig, batch_size: int) -> None:
        """Tokenizes all the examples."""
        if self._has_drawn:
            return
        log.info("Reading the examples. The token cache is %s.", self.cache.folder)
        with contextlib.ExitStack() as on_failure, busy("Tokenizing"):
            on_failure.push(self)
            self.validation = {source.name: self._rows(self._read(source)) for source in self.sources.validation}
            self._examples = [self._read(source) for source in self.sources.train]
            on_failure.pop_all()
        if self.config.task == "preference":
            every = [*self._examples, *(rows.examples for rows in self.validation.values())]
            longest = max(int(examples.lengths.max()) for examples in every)
            self.width = min(longest + -longest % _WIDTH_STEP, self.width)
        super().draw_holdout(validation, batch_size)

    def __enter__(self) -> Self:
        self.draw_holdout(ValidationConfig(), TrainConfig.batch_size)
        self.train = [
            self._rows(self._hold_out(*both)) for both in zip(self.sources.train, self._examples, strict=True)
        ]
        self._epoch_rows = sum(map(len, self.train))
        return self

    def __exit__(self, *exception: object) -> None:
        for stream in self._streams:
            stream.close()

    def epoch_rows(self) -> int:
        return self._epoch_rows

    def batch(self, start: int, stop: int, end: int = ALL) -> Batch:
        rows = []
        for position in range(start, min(stop, end)):
            source, index = self.locate(position)
            rows.append(self.train[source].shuffled(index, self._seed, self.sources.train[source].order.number))
        return self.pack(rows, stop - start)

    def pack(self, rows: list[Row], count: int) -> Batch:
        """An example's segment id counts from 1, and padding has 0."""
        if self.config.task == "preference":
            rows, count = [[side] for pair in rows for side in pair], 2 * count
        tokens, targets, positions, segment_ids = np.zeros((4, count, self.width), np.int32)
        weights = np.zeros(tokens.shape, np.float32)
        for row, examples in enumerate(rows):
            end = 0
            for number, example in enumerate(examples, start=1):
                at = np.s_[row, end : end + len(example.tokens)]
                end += len(example.tokens)
                tokens[at], targets[at], weights[at] = example
                positions[at], segment_ids[at] = np.arange(len(example.tokens)), number
        batch = Batch(tokens, targets, weights)
        if isinstance(self._convert, LabelledTexts):
            choices = np.tile(np.array([*self._convert.tokens.values()], np.int32), (count, 1))
            return batch._replace(choices=choices, segment_ids=None if self._causal else segment_ids)
        return batch._replace(positions=positions, segment_ids=segment_ids) if self._packed else batch

    def batches(
        self, start: int, end: int, batch_size: int, rows: range
    ) -> contextlib.AbstractContextManager[Iterator[Batch]]:
        return prefetch(lambda at: self.batch(at + rows.start, at + rows.stop, end), start, end, batch_size)

    def _list_validation(self) -> list[str]:
        return list(self.validation)

    def _take_validation(self, name: str, most_rows: int | None) -> ValidationSet:
        every = self.validation[name]
        rows = [every[row] for row in range(0, len(every), -(-len(every) // most_rows) if most_rows else 1)]
        words = (x.targets[x.weights] for row in rows for x in row)
        texts = (self.tokenizer.decode(token for token in ids if not self.tokenizer.is_added(token)) for ids in words)
        return ValidationSet(rows, sum(len(text.encode()) for text in texts))

    def _read(self, source: Source) -> Examples:
        readings = [ExampleReading(one.file, records_of=one, convert=self._convert) for one in source.readings]
        self._streams.append(TokenStream(join_small_files(readings), self.cache))
        return index_examples(self._streams[-1], source.readings, source.name)

    def _draw(self, index: int, most_rows: Callable[[int], int]) -> bool:
        examples, width = self._examples[index], self.width * self.config.sides
        files = [identify_reading(reading) for reading in self.sources.train[index].readings]
        firsts = np.flatnonzero(np.diff(examples.records, prepend=-1))
        costs = np.add.reduceat(examples.lengths if self._packed else np.full(len(examples), self.width), firsts)
        of_records = [files[file] for file in examples.files[firsts]]
        budget = most_rows(width) * width or MOST_TOKENS
        return draw_records(self.holdout, examples.hashes[firsts], of_records, costs, budget)

    def _hold_out(self, source: Source, examples: Examples) -> Examples:
        """Returns the rest. Also adds the source's validation set, if the run was given none."""
        if source.rules >= 3:
            is_held = np.isin(examples.hashes, self.holdout.left_out_of(source.order.fingerprint)[1])
        else:  # format versions 1 and 2 drew by position
            every = max(ONE_IN, (examples.records[-1] + 1) // _MOST_HELD_OUT)
            is_held = (examples.records % every == every - 1) & (not self.sources.validation)
        if is_held.all():
            raise UserError(f"All records of {source.name} are held out by another stage. Give it more records.")
        if self.sources.validation:
            return examples.select(~is_held)
        if is_held.any():
            name, held = self._name_validation("holdout", source), examples.select(is_held)
            if source.rules >= 3:
                self._held_out.add(name)
                first_copies = held.records[np.unique(held.hashes, return_index=True)[1]]
                held = held.select(np.isin(held.records, first_copies))
            self.validation[name] = self._rows(held)
        else:
            log.warning("%s has too few examples to hold any out, so validation uses those it trains on.", source.name)
            self.validation[self._name_validation("train", source)] = self._rows(examples)
        return examples.select(~is_held)

    def _rows(self, examples: Examples, is_read: np.ndarray | None = None) -> ExampleRows:
        """Those that the run has read before get rows of their own, after the others."""
        is_read = np.zeros(len(examples), bool) if is_read is None else is_read
        rows = np.empty(len(examples), np.int64)
        rows[~is_read] = self._assign_rows(examples.lengths[~is_read])
        unread = int(rows[~is_read].max(initial=-1)) + 1
        rows[is_read] = unread + self._assign_rows(examples.lengths[is_read])
        starts = np.insert(np.bincount(rows).cumsum(), 0, 0)
        return ExampleRows(examples, np.argsort(rows, kind="stable"), starts, unread)

    def _assign_rows(self, lengths: np.ndarray) -> np.ndarray:
        return (
            assign_rows(lengths, self.config.seq_len) if self._packed else np.arange(len(lengths)) // self.config.sides
        )

    def _list_bookmark_keys(self, index: int) -> list[str]:
        return [f"{identify_reading(reading)}-records" for reading in self.sources.train[index].readings]

    def _restart(self, index: int, first_row: int, read: Bookmarks) -> ExampleRows:
        examples = self.train[index].examples
        is_read = np.zeros(len(examples), bool)
        for key, members in self._group_by_file(index):
            if key in read:
                is_read[members] = np.isin(examples.numbers[members], _decode_numbers(read[key]))
        return dataclasses.replace(self._rows(examples, is_read), first_index=first_row)

    def _mark(self, index: int, rows: int) -> Bookmarks | None:
        """A file's bookmark is the set of its records that have been read."""
        is_read = self.train[index].find_read(rows, self._seed, self.sources.train[index].order.number)
        if is_read is None:
            return None
        numbers = self.train[index].examples.numbers
        read = {key: numbers[members][is_read[members]] for key, members in self._group_by_file(index)}
        return {key: _encode_numbers(of_file) for key, of_file in read.items() if of_file.size}

    def _group_by_file(self, index: int) -> Iterator[tuple[str, slice]]:
        """Each file's bookmark key, and which of the source's examples are its own."""
        keys = self._list_bookmark_keys(index)
        edges = np.searchsorted(self.train[index].examples.files, np.arange(len(keys) + 1))
        return zip(keys, map(slice, edges[:-1], edges[1:]), strict=True)


def _encode_numbers(numbers: np.ndarray) -> str:
    """As one bit for each."""
    return base64.b64encode(zlib.compress(np.packbits(np.bincount(numbers) > 0).tobytes())).decode()


def _decode_numbers(text: str) -> np.ndarray:
    return np.flatnonzero(np.unpackbits(np.frombuffer(zlib.decompress(base64.b64decode(text)), np.uint8)))


def _choose_converter(config: DataConfig, tokenizer: Tokenizer, causal: bool, rules: int) -> Converter:
    if config.task == "classification":
        return LabelledTexts(config, tokenizer, causal)
    if config.task == "tokenized":
        return TokenizedExamples(config, tokenizer)
    if config.task == "preference":
        return Pairs(config, tokenizer, rules)
    return FirstReleaseConversations(config, tokenizer) if rules == 1 else Conversations(config, tokenizer, rules=rules)


def assign_rows(lengths: np.ndarray, seq_len: int) -> np.ndarray:
    """Each example goes whole into the fullest row that has room."""
    assigned, count = np.empty(len(lengths), np.int64), 0
    by_room: dict[int, list[int]] = {}  # heaps of row numbers
    rooms: list[int] = []  # its keys, sorted

    def offer(room: int, row: int) -> None:
        if room not in by_room:
            bisect.insort(rooms, room)
        heapq.heappush(by_room.setdefault(room, []), row)

    for index, length in enumerate(map(int, lengths)):
        at = bisect.bisect_left(rooms, length)
        if at == len(rooms):
            offer(seq_len, count)
            count += 1
        room = rooms[at]
        assigned[index] = row = heapq.heappop(by_room[room])
        if not by_room[room]:
            del by_room[room], rooms[at]
        offer(room - length, row)
    return assigned


AnyCorpus = Corpus | ExampleCorpus


def open_corpus(
    config: DataConfig,
    sources: Sources,
    tokenizer: Tokenizer,
    seed: int,
    *,
    causal: bool,
    packed: bool,
    catalog: Catalog | None = None,
    holdout: Holdout | None = None,
) -> AnyCorpus:
    """`packed`: whether conversations may share a row."""
    if not causal and config.task != "classification":
        raise UserError(
            f"BERT does not predict the next token, so the task {config.task} is not for it. Use classification."
        )
    if config.task == "text":
        return Corpus(config, sources, tokenizer, seed, catalog, holdout)
    if config.task == "classification" and len(config.labels) < 2:
        raise UserError("Classification needs a word for each of two labels or more, as in --data.labels 0=bad 1=good.")
    return ExampleCorpus(config, sources, tokenizer, seed, causal, packed, catalog, holdout)


def fingerprint_set(corpus: AnyCorpus, scored: ValidationSet) -> str:
    """Of all that the model is shown and asked. Scores can be compared only where this is equal."""
    digest = hashlib.sha256()
    for row in scored.rows:
        for array in corpus.pack([row], 1):
            digest.update(b"" if array is None else array.tobytes())
    return digest.hexdigest()[:12]


def empty_batch(config: DataConfig, causal: bool, packed: bool) -> Batch:
    """One row with the arrays that a corpus of these settings gives, for its shapes."""
    masked = config.mask_documents if config.task == "text" else config.packs_examples and packed
    batch = pack([np.empty(0, np.int32)], config.seq_len, 0, masked)
    if config.task != "classification":
        return batch
    return batch._replace(
        choices=np.zeros((1, len(config.labels)), np.int32), segment_ids=None if causal else batch.tokens
    )


LEGEND = "What stands between ⟦ and ⟧ is supervised."


def take_examples(corpus: AnyCorpus, count: int) -> list[Example]:
    """The first of each source in turn or, of running text, the first rows of the run. A pair is two."""
    if isinstance(corpus, ExampleCorpus) and corpus.config.task == "preference":
        pairs = (rows[turn] for turn in range(count) for rows in corpus.train if turn < len(rows))
        return [side for pair in itertools.islice(pairs, count) for side in pair]
    if isinstance(corpus, ExampleCorpus):
        sources = [rows.examples for rows in corpus.train]
        turns = range(min(count, max(map(len, sources))))
        return list(itertools.islice((one[turn] for turn in turns for one in sources if turn < len(one)), count))
    spans = [corpus.span(position) for position in range(count)]
    return [Example(span[:-1], span[1:], np.ones(len(span) - 1, bool)) for span in spans]


def show_examples(corpus: AnyCorpus, count: int) -> list[str]:
    shown = [show_example(example, corpus.tokenizer) for example in take_examples(corpus, count)]
    if corpus.config.task != "preference":
        return shown
    return [f"chosen, {chosen}\nrejected, {rejected}" for chosen, rejected in zip(shown[::2], shown[1::2], strict=True)]


def show_example(example: Example, tokenizer: Tokenizer) -> str:
    ids = [int(example.tokens[0]), *example.targets.tolist()]
    runs = [(is_learnt, len(list(run))) for is_learnt, run in itertools.groupby([False, *example.weights.tolist()])]
    texts, start = [], 0
    for is_learnt, length in runs:
        text = tokenizer.decode_after(ids[:start], ids[start : start + length])
        texts.append(f"⟦{text}⟧" if is_learnt else text)
        start += length
    return f"{len(example.tokens):,} tokens, {int(example.weights.sum()):,} supervised\n{''.join(texts)}"
