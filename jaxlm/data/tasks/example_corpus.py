"""A run's data when it is examples and not running text. They are tokenized at the start, and held in memory."""

import bisect
import contextlib
import heapq
import logging
from collections.abc import Iterator
from typing import Self

import numpy as np

from jaxlm.config import DataConfig
from jaxlm.data.batch import Batch
from jaxlm.data.order import key_of, permute
from jaxlm.data.sources import Source, Sources
from jaxlm.data.stream import ALL
from jaxlm.data.tasks.corpus import HOLDOUT_ONE_IN, Mixed, ValidationSet, prefetch
from jaxlm.data.tasks.examples import Conversations, Example, LabelledTexts, read_examples
from jaxlm.errors import UserError
from jaxlm.tokenizer.base import Tokenizer

log = logging.getLogger(__name__)

_MOST_HELD_OUT = 1000

Row = list[Example]


class ExampleCorpus(Mixed):
    """Has `Corpus`'s methods, and its promise: a batch is a pure function of the data, the seed and the position."""

    def __init__(
        self, config: DataConfig, sources: Sources, tokenizer: Tokenizer, seed: int, causal: bool, packed: bool
    ) -> None:
        super().__init__(sources)
        self.config, self.tokenizer = config, tokenizer
        self._seed, self._causal = seed, causal
        self._packed = config.task == "chat" and packed
        self._convert = (
            Conversations(config, tokenizer) if config.task == "chat" else LabelledTexts(config, tokenizer, causal)
        )
        self.train: list[list[Row]] = []
        self.validation: dict[str, list[Row]] = {}

    def __enter__(self) -> Self:
        log.info("Reading the examples.")
        self.validation = {source.name: self._rows(self._examples(source)) for source in self.sources.validation}
        for source in self.sources.train:
            examples = self._examples(source)
            if not self.sources.validation:  # drawn evenly, as files are often sorted by label
                name = "holdout" if len(self.sources.train) == 1 else f"holdout-{source.name}"
                every = max(HOLDOUT_ONE_IN, len(examples) // _MOST_HELD_OUT)
                held = examples[every - 1 :: every]
                del examples[every - 1 :: every]
                if not held:
                    log.warning(
                        "%s has too few examples to hold any out, so validation uses those it trains on.", source.name
                    )
                self.validation[name if held else name.replace("holdout", "train")] = self._rows(held or examples)
            self.train.append(self._rows(examples))
        return self

    def __exit__(self, *exception: object) -> None:
        pass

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
        tokens, targets, positions, segment_ids = np.zeros((4, count, self.config.seq_len), np.int32)
        weights = np.zeros(tokens.shape, np.float32)
        for row, examples in enumerate(rows):
            end = 0
            for number, example in enumerate(examples, start=1):
                at = np.s_[row, end : end + len(example.tokens)]
                end += len(example.tokens)
                tokens[at], targets[at], weights[at] = example[:3]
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
        for name, rows in self.validation.items():
            rows = rows[:: -(-len(rows) // most_rows)] if most_rows else rows
            words = (x.targets[x.weights] for row in rows for x in row)
            texts = (
                self.tokenizer.decode(token for token in ids if not self.tokenizer.is_added(token)) for ids in words
            )
            sets[name] = ValidationSet(rows, sum(len(text.encode()) for text in texts))
        return sets

    def _examples(self, source: Source) -> list[Example]:
        if examples := [one for reading in source.readings for one in read_examples(reading, self._convert)]:
            return examples
        files = ", ".join(reading.file.location for reading in source.readings[:3])
        raise UserError(f"The source {source.name} ({files}) has no example with anything to supervise.")

    def _rows(self, examples: list[Example]) -> list[Row]:
        """Packed, each goes whole into the fullest row that has room."""
        if not self._packed:
            return [[example] for example in examples]
        rows: list[Row] = []
        by_room: dict[int, list[int]] = {}  # heaps of row numbers
        rooms: list[int] = []  # its keys, sorted

        def offer(room: int, row: int) -> None:
            if room not in by_room:
                bisect.insort(rooms, room)
            heapq.heappush(by_room.setdefault(room, []), row)

        for example in examples:
            at = bisect.bisect_left(rooms, len(example.tokens))
            if at == len(rooms):
                offer(self.config.seq_len, len(rows))
                rows.append([])
            room = rooms[at]
            row = heapq.heappop(by_room[room])
            if not by_room[room]:
                del by_room[room], rooms[at]
            rows[row].append(example)
            offer(room - len(example.tokens), row)
        return rows
