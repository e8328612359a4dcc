"""Every task but `text`: separate examples are packed into rows. All of them are tokenized before the first step."""

import base64
import bisect
import functools
import heapq
import math
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxlm.config import DataConfig
from jaxlm.console import busy
from jaxlm.data.batch import Batch
from jaxlm.data.cache import TokenCache
from jaxlm.data.holdout import ONE_IN, Holdout, draw_records
from jaxlm.data.identity import identify_reading
from jaxlm.data.order import permute, permute_many, shuffle_key
from jaxlm.data.parts import join_small_files
from jaxlm.data.sources import Source, Sources
from jaxlm.data.tasks.base import Bookmarks, Task, ValidationSet
from jaxlm.data.tasks.chats import ChatConverter, drop_nulls
from jaxlm.data.tasks.examples import Converter, Example, ExampleReading, Examples, index_examples
from jaxlm.data.tasks.labelled_texts import LabelledTextConverter
from jaxlm.data.tasks.pairs import PairConverter
from jaxlm.data.tasks.prompts import PromptConverter
from jaxlm.data.tasks.tokenized import TokenizedConverter
from jaxlm.errors import UserError
from jaxlm.tokenizer.base import Tokenizer

_RECORDS_HELD_OUT_BY_POSITION = 1000  # about this many at most
_WIDTH_MULTIPLE = 16


class ExampleTask(Task):
    """A row is a list of examples: several short chats, a labelled text, a prompt, or both sides of a pair."""

    def __init__(self, config: DataConfig, cache: TokenCache, seed: int, causal: bool, packed: bool) -> None:
        super().__init__(config, cache, seed)
        self.training_examples: list[Examples] = []
        """The examples of each training source, without the holdout. `split` adds them."""
        self._causal = causal
        self._packs = packed and config.packs_examples
        self._converter = choose_converter(config, self.tokenizer, causal)
        self._examples: dict[Source, Examples] = {}

    def load(self, sources: Sources) -> None:
        """Tokenizes all examples."""
        with busy("Tokenizing"):
            for source in [*sources.validation, *sources.train]:
                readings = [ExampleReading(one.file, inner=one, converter=self._converter) for one in source.readings]
                self._examples[source] = index_examples(self.open_stream(join_small_files(readings)), source)
        if self.config.task == "preference" or self.config.samples_answers:  # a longer row would be only padding
            longest = max(int(examples.lengths.max()) for examples in self._examples.values())
            self.width = min(math.ceil(longest / _WIDTH_MULTIPLE) * _WIDTH_MULTIPLE, self.width)

    def draw_holdout(self, holdout: Holdout, source: Source, max_tokens: int) -> bool:
        examples = self._examples[source]
        record_starts = np.flatnonzero(np.diff(examples.record_indices, prepend=-1))
        lengths = examples.lengths if self._packs else np.full(len(examples), self.width)
        file_hashes = [identify_reading(reading) for reading in source.readings]
        return draw_records(
            holdout,
            hashes=examples.record_hashes[record_starts],
            files=[file_hashes[index] for index in examples.file_indices[record_starts]],
            lengths=np.add.reduceat(lengths, record_starts),
            max_tokens=max_tokens,
        )

    def split(
        self, source: Source, holdout: Holdout, needs_validation: bool
    ) -> tuple["ShuffledExamples", "ExampleRows | None"]:
        examples = self._examples[source]
        is_held_out = np.zeros(len(examples), bool)
        if source.policy.holds_out_by_content:
            _, record_hashes = holdout.left_out_of(source)
            is_held_out = np.isin(examples.record_hashes, record_hashes)
        elif needs_validation:
            record_count = examples.record_indices[-1] + 1
            interval = max(ONE_IN, record_count // _RECORDS_HELD_OUT_BY_POSITION)
            is_held_out = examples.record_indices % interval == interval - 1
        if is_held_out.all():
            raise UserError(f"All records of {source.name} are held out by another stage. Give it more records.")

        training = examples.select(~is_held_out)
        self.training_examples.append(training)
        rows = ShuffledExamples(self, source, training)
        if not needs_validation or not is_held_out.any():
            return rows, None
        held_out = examples.select(is_held_out)
        if source.policy.holds_out_by_content:  # it holds every copy of a record, and one is enough to score
            held_out = held_out.without_copies()
        return rows, ExampleRows(held_out, self.assign_rows(held_out.lengths))

    def open_validation(self, source: Source) -> "ExampleRows":
        examples = self._examples[source]
        return ExampleRows(examples, self.assign_rows(examples.lengths))

    def take_validation(self, data: "ExampleRows", max_rows: int | None) -> ValidationSet:
        """The rows are spread evenly over the set."""
        stride = math.ceil(len(data) / max_rows) if max_rows else 1
        rows = [data[row] for row in range(0, len(data), stride)]
        text_bytes = 0
        for row in rows:
            for example in row:
                ids = [token for token in example.targets[example.weights] if not self.tokenizer.is_added(token)]
                text_bytes += len(self.tokenizer.decode(ids).encode())
        return ValidationSet(rows, text_bytes)

    def list_items(self, data: "ExampleRows") -> list[Any]:
        """The token cache has only ids, so this reads the records from their files again."""
        records = data.examples.read_records(self._converter)
        return [drop_nulls(record, {}) if reading.is_arrow else record for reading, _, record in records]

    def pack(self, rows: list[list[Example]], batch_size: int) -> Batch:
        """The examples of a row have the segment ids 1, 2 and so on, and padding has 0."""
        if self.config.task == "preference":
            pairs = rows
            rows = []
            for chosen, rejected in pairs:
                rows += [[chosen], [rejected]]
        shape = (batch_size * self.config.sides, self.width)
        tokens, targets, positions, segment_ids = np.zeros((4, *shape), np.int32)
        weights = np.zeros(shape, np.float32)
        for row, examples in enumerate(rows):
            start = 0
            for segment_id, example in enumerate(examples, start=1):
                stop = start + len(example.tokens)
                tokens[row, start:stop] = example.tokens
                targets[row, start:stop] = example.targets
                weights[row, start:stop] = example.weights
                positions[row, start:stop] = np.arange(stop - start)
                segment_ids[row, start:stop] = segment_id
                start = stop

        batch = Batch(tokens, targets, weights)
        if self._packs:
            return batch._replace(positions=positions, segment_ids=segment_ids)
        if isinstance(self._converter, LabelledTextConverter):
            label_tokens = np.array(list(self._converter.token_of_label.values()), np.int32)
            batch = batch._replace(choices=np.tile(label_tokens, (len(tokens), 1)))
        if not self._causal:  # attention in both directions would otherwise see the padding
            batch = batch._replace(segment_ids=segment_ids)
        return batch

    def assign_rows(self, lengths: np.ndarray) -> np.ndarray:
        """Returns the row of each example, given their lengths."""
        if self._packs:
            return pack_best_fit(lengths, self.config.seq_len)
        return np.arange(len(lengths)) // self.config.sides

    def estimate_packed_lengths(self, sharing_limit: int | None) -> np.ndarray:
        """Returns the tokens of each training pair or labelled text. A pair within the limit has its prompt once."""
        lengths = []
        for examples in self.training_examples:
            sides = examples.lengths.reshape(-1, self.config.sides)
            prompts = sides - examples.supervised_counts.reshape(sides.shape)
            if_shared = sides.sum(1) - (self.config.sides - 1) * prompts.min(1)
            lengths.append(np.where(if_shared <= (sharing_limit or math.inf), if_shared, sides.sum(1)))
        return np.concatenate(lengths)

    def take_first_examples(self, count: int) -> list[Example]:
        """Takes the first examples of each training source in turn. A pair counts as one, and gives both its sides."""
        sides = self.config.sides
        taken: list[Example] = []
        for start in range(0, count * sides, sides):
            for examples in self.training_examples:
                if start < len(examples) and len(taken) < count * sides:
                    taken += [examples[start + side] for side in range(sides)]
        return taken


class ExampleRows:
    """Examples that are grouped into rows. `row_of_example` has a row number for each of them."""

    def __init__(self, examples: Examples, row_of_example: np.ndarray) -> None:
        self.examples = examples
        self.row_of_example = row_of_example
        self._sorted_by_row = np.argsort(row_of_example, kind="stable")
        self._row_starts = np.insert(np.bincount(row_of_example).cumsum(), 0, 0)

    def __len__(self) -> int:
        return len(self._row_starts) - 1

    def __getitem__(self, row: int) -> list[Example]:
        indices = self._sorted_by_row[self._row_starts[row] : self._row_starts[row + 1]]
        return [self.examples[index] for index in indices]


class ShuffledExamples:
    """The `TrainingRows` of examples. Each epoch has the same rows in another order.

    Examples that the run has already read are packed into rows of their own, which come last in the first epoch.
    """

    def __init__(
        self,
        task: ExampleTask,
        source: Source,
        examples: Examples,
        is_read: np.ndarray | None = None,
        first_index: int = 0,
    ) -> None:
        self.examples = examples
        self._task = task
        self._source = source
        self._first_index = first_index
        self._seeds = (task.seed, source.order.number)

        if is_read is None:
            is_read = np.zeros(len(examples), bool)
        row_of_example = np.empty(len(examples), np.int64)
        row_of_example[~is_read] = task.assign_rows(examples.lengths[~is_read])
        self._unread_rows = int(row_of_example[~is_read].max(initial=-1)) + 1
        row_of_example[is_read] = self._unread_rows + task.assign_rows(examples.lengths[is_read])
        self._rows = ExampleRows(examples, row_of_example)

    def __getitem__(self, index: int) -> list[Example]:
        total = len(self._rows)
        unread = self._unread_rows
        epoch, index = divmod(index - self._first_index, total)
        key = shuffle_key(*self._seeds, epoch)
        if epoch != 0:
            return self._rows[permute(index, total, key)]
        if index < unread:
            return self._rows[permute(index, unread, key)]
        return self._rows[unread + permute(index - unread, total - unread, key)]

    def count(self) -> int:
        return len(self._rows)

    def locate_in_first_epoch(self, index: int) -> int:
        """Returns how many rows come before this one in the first epoch."""
        epoch, place = divmod(index - self._first_index, len(self._rows))
        if epoch == 0:
            return place
        return int(self._places_in_first_epoch[permute(place, len(self._rows), shuffle_key(*self._seeds, epoch))])

    def first_epoch(self, start: int, count: int) -> list[list[Example]]:
        """Returns up to `count` rows of the first epoch, from its row `start` on."""
        return [self[self._first_index + place] for place in range(start, min(start + count, len(self._rows)))]

    @functools.cached_property
    def _places_in_first_epoch(self) -> np.ndarray:
        unread = self._unread_rows
        read = len(self._rows) - unread
        key = shuffle_key(*self._seeds, 0)
        rows = [permute_many(np.arange(unread), unread, key), unread + permute_many(np.arange(read), read, key)]
        return np.argsort(np.concatenate(rows))

    def look_ahead(self, index: int, stop: int) -> None:
        """Does nothing, since all examples are already tokenized."""

    def list_bookmark_keys(self) -> list[str]:
        return [f"{identify_reading(reading)}-records" for reading in self._source.readings]

    def bookmarks_at(self, index: int) -> Bookmarks | None:
        """A bookmark is the set of a file's records that have been read."""
        rows_done = index - self._first_index
        if rows_done >= self._unread_rows:
            return None
        is_row_read = np.arange(len(self._rows)) >= self._unread_rows
        is_row_read[permute_many(np.arange(rows_done), self._unread_rows, shuffle_key(*self._seeds, 0))] = True
        is_read = is_row_read[self._rows.row_of_example]

        bookmarks = {}
        for key, of_file in self._group_by_file():
            numbers = self.examples.numbers_in_file[of_file][is_read[of_file]]
            if numbers.size:
                bookmarks[key] = _encode_set(numbers)
        return bookmarks

    def restart(self, first_index: int, bookmarks: Bookmarks) -> "ShuffledExamples":
        is_read = np.zeros(len(self.examples), bool)
        for key, of_file in self._group_by_file():
            if key in bookmarks:
                is_read[of_file] = np.isin(self.examples.numbers_in_file[of_file], _decode_set(bookmarks[key]))
        return ShuffledExamples(self._task, self._source, self.examples, is_read, first_index)

    def _group_by_file(self) -> Iterator[tuple[str, slice]]:
        """Yields each file's bookmark key, and the slice of `examples` that comes from the file."""
        keys = self.list_bookmark_keys()
        edges = np.searchsorted(self.examples.file_indices, np.arange(len(keys) + 1))
        for index, key in enumerate(keys):
            yield key, slice(edges[index], edges[index + 1])


def pack_best_fit(lengths: np.ndarray, seq_len: int) -> np.ndarray:
    """Returns a row number for each length. Each goes into the fullest row that it fits, or else into a new one."""
    row_of_example = np.empty(len(lengths), np.int64)
    row_count = 0
    rows_by_free_space: dict[int, list[int]] = {}  # each is a heap, so that the earliest row wins a tie
    free_spaces: list[int] = []  # the keys of that dict, sorted

    def add_row(row: int, free_space: int) -> None:
        if free_space not in rows_by_free_space:
            bisect.insort(free_spaces, free_space)
        heapq.heappush(rows_by_free_space.setdefault(free_space, []), row)

    for index, length in enumerate(lengths.tolist()):
        tightest = bisect.bisect_left(free_spaces, length)
        if tightest == len(free_spaces):
            add_row(row_count, seq_len)
            row_count += 1
        free_space = free_spaces[tightest]
        row = heapq.heappop(rows_by_free_space[free_space])
        if not rows_by_free_space[free_space]:
            del rows_by_free_space[free_space]
            del free_spaces[tightest]
        row_of_example[index] = row
        add_row(row, free_space - length)
    return row_of_example


def choose_converter(config: DataConfig, tokenizer: Tokenizer, causal: bool) -> Converter:
    match config.task:
        case "classification":
            return LabelledTextConverter(config, tokenizer, causal)
        case "tokenized":
            return TokenizedConverter(config, tokenizer)
        case "preference":
            return PairConverter(config, tokenizer)
        case "prompt" | "raw_prompt":
            return PromptConverter(config, tokenizer)
    return ChatConverter(config, tokenizer)


def _encode_set(numbers: np.ndarray) -> str:
    """Encodes a set of numbers as a compressed bitmap, in text that JSON can hold."""
    bitmap = np.packbits(np.bincount(numbers) > 0)
    return base64.b64encode(zlib.compress(bitmap.tobytes())).decode()


def _decode_set(text: str) -> np.ndarray:
    bitmap = np.frombuffer(zlib.decompress(base64.b64decode(text)), np.uint8)
    return np.flatnonzero(np.unpackbits(bitmap))
