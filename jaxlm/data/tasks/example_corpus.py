"""A run's data when it is examples and not running text. All are tokenized at the start, into the token cache."""

import bisect
import contextlib
import dataclasses
import heapq
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from jaxlm.config import DataConfig
from jaxlm.console import busy
from jaxlm.data.batch import Batch
from jaxlm.data.cache import TokenCache, parts
from jaxlm.data.catalog import Catalog
from jaxlm.data.order import key_of, permute
from jaxlm.data.sources import Source, Sources
from jaxlm.data.stream import ALL, TokenStream
from jaxlm.data.tasks.conversations import Conversations
from jaxlm.data.tasks.corpus import HOLDOUT_ONE_IN, Mixed, ValidationSet, prefetch
from jaxlm.data.tasks.examples import Converter, Example, ExampleReading, Examples, index_examples
from jaxlm.data.tasks.first_release import FirstReleaseConversations
from jaxlm.data.tasks.labelled_texts import LabelledTexts
from jaxlm.data.tasks.pairs import Pairs
from jaxlm.tokenizer.base import Tokenizer

log = logging.getLogger(__name__)

_MOST_HELD_OUT = 1000
_WIDTH_STEP = 16

Row = list[Example]


@dataclass(frozen=True)
class ExampleRows:
    examples: Examples
    """In the order of their files."""
    by_row: np.ndarray
    starts: np.ndarray
    """Their indices row after row, and where among those each row starts, and the last ends."""

    def __len__(self) -> int:
        return len(self.starts) - 1

    def __getitem__(self, row: int) -> Row:
        return [self.examples[index] for index in self.by_row[self.starts[row] : self.starts[row + 1]]]


class ExampleCorpus(Mixed):
    """Has `Corpus`'s methods, and its promise: a batch is a pure function of the data, the seed and the position."""

    def __init__(
        self,
        config: DataConfig,
        sources: Sources,
        tokenizer: Tokenizer,
        seed: int,
        causal: bool,
        packed: bool,
        catalog: Catalog | None = None,
    ) -> None:
        super().__init__(sources)
        self.config, self.tokenizer = config, tokenizer
        self.cache = TokenCache(config.cache_dir, tokenizer, catalog, dtype="uint32")
        self._seed, self._causal = seed, causal
        self._packed = config.task == "chat" and config.pack and packed
        self._convert = _choose_converter(config, tokenizer, causal)
        self.width = config.seq_len
        """Of a batch. Pairs have a row for each side, so theirs is only as wide as the longest."""
        self.train: list[ExampleRows] = []
        self.validation: dict[str, ExampleRows] = {}
        self._streams: list[TokenStream] = []

    def __enter__(self) -> Self:
        log.info("Reading the examples. The token cache is %s.", self.cache.folder)
        with contextlib.ExitStack() as on_failure, busy("Tokenizing"):
            on_failure.push(self)
            self.validation = {source.name: self._rows(self._examples(source)) for source in self.sources.validation}
            for source in self.sources.train:
                examples = self._examples(source)
                self.train.append(self._rows(examples if self.sources.validation else self._hold_out(source, examples)))
            on_failure.pop_all()
        if self.config.task == "preference":
            longest = max(int(rows.examples.lengths.max()) for rows in (*self.train, *self.validation.values()))
            self.width = min(longest + -longest % _WIDTH_STEP, self.width)
        return self

    def __exit__(self, *exception: object) -> None:
        for stream in self._streams:
            stream.close()

    def epoch_rows(self) -> int:
        return sum(map(len, self.train))

    def batch(self, start: int, stop: int, end: int = ALL) -> Batch:
        rows = []
        for position in range(start, min(stop, end)):
            source, index = self.locate(position)
            count = len(self.train[source])
            epoch, index = divmod(index, count)
            key = key_of(self._seed, self.sources.train[source].order.number, epoch)
            rows.append(self.train[source][permute(index, count, key)])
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

    def validation_sets(self, most_rows: int | None) -> dict[str, ValidationSet]:
        sets = {}
        for name, every in self.validation.items():
            rows = [every[row] for row in range(0, len(every), -(-len(every) // most_rows) if most_rows else 1)]
            words = (x.targets[x.weights] for row in rows for x in row)
            texts = (
                self.tokenizer.decode(token for token in ids if not self.tokenizer.is_added(token)) for ids in words
            )
            sets[name] = ValidationSet(rows, sum(len(text.encode()) for text in texts))
        return sets

    def _examples(self, source: Source) -> Examples:
        convert = self._convert
        if self.config.task == "chat" and source.readings[0].file.as_first_release:
            convert = FirstReleaseConversations(self.config, self.tokenizer)
        readings = tuple(ExampleReading(one.file, records_of=one, convert=convert) for one in source.readings)
        self._streams.append(TokenStream(parts(dataclasses.replace(source, readings=readings)), self.cache))
        return index_examples(self._streams[-1], source.readings, source.name)

    def _hold_out(self, source: Source, examples: Examples) -> Examples:
        """Returns the rest. Whole records are drawn, and evenly, as files are often sorted by label."""
        name = "holdout" if len(self.sources.train) == 1 else f"holdout-{source.name}"
        every = max(HOLDOUT_ONE_IN, (examples.records[-1] + 1) // _MOST_HELD_OUT)
        is_held = examples.records % every == every - 1
        if is_held.any():
            self.validation[name] = self._rows(examples.select(is_held))
        else:
            log.warning("%s has too few examples to hold any out, so validation uses those it trains on.", source.name)
            self.validation[name.replace("holdout", "train")] = self._rows(examples)
        return examples.select(~is_held)

    def _rows(self, examples: Examples) -> ExampleRows:
        apart = np.arange(len(examples)) // self.config.sides
        rows = assign_rows(examples.lengths, self.config.seq_len) if self._packed else apart
        return ExampleRows(examples, np.argsort(rows, kind="stable"), np.insert(np.bincount(rows).cumsum(), 0, 0))


def _choose_converter(config: DataConfig, tokenizer: Tokenizer, causal: bool) -> Converter:
    if config.task == "classification":
        return LabelledTexts(config, tokenizer, causal)
    return Conversations(config, tokenizer) if config.task == "chat" else Pairs(config, tokenizer)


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
