"""A run's data when it is examples and not running text. All are tokenized at the start, into the token cache."""

import base64
import bisect
import contextlib
import dataclasses
import heapq
import logging
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from jaxlm.config import DataConfig, TrainConfig, ValidationConfig
from jaxlm.console import busy
from jaxlm.data.batch import Batch
from jaxlm.data.cache import TokenCache
from jaxlm.data.catalog import Catalog
from jaxlm.data.holdout import MOST_TOKENS, ONE_IN, Holdout, draw_records
from jaxlm.data.identity import identify_reading
from jaxlm.data.order import key_of, permute, permute_many
from jaxlm.data.parts import join_small_files
from jaxlm.data.sources import Source, Sources
from jaxlm.data.stream import ALL, TokenStream
from jaxlm.data.tasks.conversations import Conversations
from jaxlm.data.tasks.examples import Converter, Example, ExampleReading, Examples, index_examples
from jaxlm.data.tasks.first_release import FirstReleaseConversations
from jaxlm.data.tasks.labelled_texts import LabelledTexts
from jaxlm.data.tasks.mixed import Bookmarks, Mixed, ValidationSet, prefetch
from jaxlm.data.tasks.pairs import Pairs
from jaxlm.data.tasks.tokenized import TokenizedExamples
from jaxlm.errors import UserError
from jaxlm.tokenizer.base import Tokenizer

log = logging.getLogger(__name__)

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
