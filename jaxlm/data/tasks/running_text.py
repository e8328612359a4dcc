"""The task `text`: documents are put end to end and cut into rows, so that each token is a target once an epoch."""

import dataclasses
import logging
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from jaxlm.config import DataConfig
from jaxlm.data.batch import Batch, pack
from jaxlm.data.holdout import MAX_HOLDOUT_TOKENS, ONE_IN, Holdout, PassageFinder, draw_passages
from jaxlm.data.identity import identify_reading
from jaxlm.data.order import permute, shuffle_key
from jaxlm.data.parts import Part, find_unseekable, identify_part, parts, parts_in_training_order
from jaxlm.data.readers.documents import Reading
from jaxlm.data.sources import Source, Sources
from jaxlm.data.stream import UNLIMITED, StreamLayout, TokenStream
from jaxlm.data.tasks.base import Bookmarks, Task, ValidationSet
from jaxlm.errors import UserError

log = logging.getLogger(__name__)

_MANY_EPOCHS = 8


class RunningText(Task):
    """A row is an array of up to `seq_len + 1` ids: its targets, after the one token that precedes them."""

    def load(self, sources: Sources) -> None:
        """Reads nothing, since text is tokenized in the background as training needs it."""
        formats: set[str | None] = set()
        for source in [*sources.train, *sources.validation]:
            formats.update(reading.file.format for reading in source.readings)
        if self.config.separator and not formats & {"text", None}:
            log.warning("data.separator has no effect, since it splits plain text files and the data has none.")

    def draw_holdout(self, holdout: Holdout, source: Source, max_tokens: int) -> bool:
        return draw_passages(holdout, source, self.cache, max_tokens)

    def split(
        self, source: Source, holdout: Holdout, needs_validation: bool
    ) -> tuple["ShuffledText", np.ndarray | None]:
        layout = StreamLayout(shuffle_keys=_choose_shuffle_keys(source))
        held_out = None
        if source.policy.holds_out_by_content:
            passages, _ = holdout.left_out_of(source)
            if passages:
                layout = dataclasses.replace(layout, held_out=PassageFinder(passages, self.tokenizer.end_id))
            files = {identify_reading(reading) for reading in source.readings}
            own_passages = [passage.ids for passage in passages if passage.file in files]
            if needs_validation and own_passages:
                held_out = np.concatenate(own_passages, dtype=np.int32)
        elif needs_validation:
            held_out, skipped_tokens = self._take_start(source)
            layout = dataclasses.replace(layout, skipped_tokens=skipped_tokens)

        validates_on_itself = needs_validation and held_out is None
        return ShuffledText(self, source, layout, min_tokens=ONE_IN if validates_on_itself else 1), held_out

    def open_validation(self, source: Source) -> TokenStream:
        return self.open_text(source, parts(source))

    def take_validation(self, data: TokenStream | np.ndarray, max_rows: int | None) -> ValidationSet:
        seq_len = self.config.seq_len
        max_tokens = max_rows * seq_len if max_rows else UNLIMITED
        targets = data.read(0, max_tokens) if isinstance(data, TokenStream) else data[:max_tokens]
        ids = np.insert(targets, 0, self.tokenizer.end_id)
        rows = [ids[start : start + seq_len + 1] for start in range(0, len(targets), seq_len)]
        return ValidationSet(rows, self._count_text_bytes(targets))

    def list_items(self, data: TokenStream | np.ndarray) -> list[np.ndarray]:
        return [data.read(0, UNLIMITED) if isinstance(data, TokenStream) else data]

    def pack(self, rows: list[np.ndarray], batch_size: int) -> Batch:
        padded = rows + [np.empty(0, np.int32)] * (batch_size - len(rows))
        return pack(padded, self.config.seq_len, self.tokenizer.end_id, self.config.mask_documents)

    def open_text(
        self, source: Source, ordered_parts: Sequence[Part], layout: StreamLayout | None = None, min_tokens: int = 1
    ) -> TokenStream:
        """Opens a stream, waits for its first tokens, and refuses it if it has fewer than `min_tokens`."""
        stream = self.open_stream(ordered_parts, layout)
        length = stream.length(min_tokens)
        if length < min_tokens:
            files = ", ".join(reading.file.location for reading in source.readings[:3])
            amount = f"only {length} tokens" if length else "no text"
            raise UserError(f"The source {source.name} ({files}) holds {amount}. Give it more text.")
        return stream

    def _take_start(self, source: Source) -> tuple[np.ndarray, dict[Path, int]]:
        """Returns the first twentieth of a source, up to the holdout's size, and how much of each chunk that is."""
        # The length is measured in the order of training, which needs those tokens anyway.
        shuffled = self.open_text(source, parts_in_training_order(source), min_tokens=ONE_IN)
        count = shuffled.length(_count_max_holdout_tokens(source) * ONE_IN) // ONE_IN
        shuffled.close()
        by_name = self.open_stream(parts(source))
        ids = by_name.read(0, count)
        by_name.close()
        return ids, by_name.count_by_chunk(count)

    def _count_text_bytes(self, ids: np.ndarray) -> int:
        markers = [self.tokenizer.end_id, *self.tokenizer.opening]
        count = 0
        for document in np.split(ids, np.flatnonzero(ids == self.tokenizer.end_id)):
            text_ids = document[~np.isin(document, markers)]
            count += len(self.tokenizer.decode(text_ids.tolist()).encode())
        return count


class ShuffledText:
    """The `TrainingRows` of running text.

    The first epoch is shuffled within windows, so that it can begin before the end of the data has been seen. It ends
    with any rows that the run had already read. Each later epoch is a shuffle of all rows.
    """

    def __init__(
        self, task: RunningText, source: Source, layout: StreamLayout, first_index: int = 0, min_tokens: int = 1
    ) -> None:
        self.stream = task.open_text(source, parts_in_training_order(source), layout, min_tokens)
        self._task = task
        self._source = source
        self._layout = layout
        self._first_index = first_index
        self._seq_len = task.config.seq_len
        self._seeds = (task.seed, source.order.number)
        self._window_rows = _count_window_rows(task.config, source)
        self._warned_stop = 0

    def __getitem__(self, index: int) -> np.ndarray:
        start = self._find_row(index - self._first_index) * self._seq_len
        if start == 0:  # no token precedes the first row, so an end token stands in
            return np.insert(self.stream.read(0, self._seq_len), 0, self._task.tokenizer.end_id)
        return self.stream.read(start - 1, start + self._seq_len)

    def count(self) -> int:
        return self._tokens_to_rows(self.stream.length())

    def look_ahead(self, index: int, stop: int) -> None:
        """Has the next window tokenized if training will reach it. Warns of many epochs once the length is known."""
        next_window = self._find_window_start(index - self._first_index) + self._window_rows
        if next_window < stop - self._first_index:
            self.stream.request(self._rows_to_tokens(next_window + self._window_rows))
        if self.stream.is_complete and stop != self._warned_stop and stop > _MANY_EPOCHS * self.count():
            self._warned_stop = stop
            log.warning(
                "This run passes over %s %.0f times, and the model may memorise it. Add data, or lower --train.steps.",
                self._source.name,
                stop / self.count(),
            )

    def list_bookmark_keys(self) -> list[str]:
        return [identify_part(part) for part in parts(self._source)]

    def bookmarks_at(self, index: int) -> Bookmarks | None:
        """A bookmark is the number of tokens that have been read from the start of a part.

        A window that has been begun counts as read, since its unread scraps would make poor rows of another length.
        """
        windows = math.ceil((index - self._first_index) / self._window_rows)
        tokens = self._rows_to_tokens(windows * self._window_rows)
        if self.stream.unread_length(tokens) < tokens:
            return None
        return self.stream.count_by_part(tokens)

    def restart(self, first_index: int, bookmarks: Bookmarks) -> "ShuffledText":
        layout = dataclasses.replace(self._layout, already_read=bookmarks)
        return ShuffledText(self._task, self._source, layout, first_index)

    def _find_row(self, index: int) -> int:
        """Returns which row of the stream comes at this index, counted from the start of the first epoch."""
        window_start = self._find_window_start(index)
        window_stop = window_start + self._window_rows
        unread_stop = self._tokens_to_rows(self.stream.unread_length(self._rows_to_tokens(window_stop)))
        if index < unread_stop:
            key = shuffle_key(*self._seeds, 0, window_start)
            return window_start + permute(index - window_start, unread_stop - window_start, key)
        total = self.count()
        if index < total:
            return unread_stop + permute(index - unread_stop, total - unread_stop, shuffle_key(*self._seeds, 0))
        epoch, index = divmod(index, total)
        return permute(index, total, shuffle_key(*self._seeds, epoch))

    def _find_window_start(self, index: int) -> int:
        return index - index % self._window_rows

    def _rows_to_tokens(self, rows: int) -> int:
        return min(rows * self._seq_len, UNLIMITED)

    def _tokens_to_rows(self, tokens: int) -> int:
        """The last row may be short."""
        return math.ceil(tokens / self._seq_len)


def count_tokens_needed(config: DataConfig, source: Source, rows: int) -> int:
    """Returns at most how many tokens a source's first `rows` need: whole shuffle windows, and the holdout."""
    window_rows = _count_window_rows(config, source)
    windows = math.ceil(rows / window_rows)
    return _count_max_holdout_tokens(source) + windows * window_rows * config.seq_len


def _count_window_rows(config: DataConfig, source: Source) -> int:
    """The sources of a mixture divide `data.shuffle_window` among them."""
    if config.shuffle_window == 0:
        return UNLIMITED
    return math.ceil(source.order.share * config.shuffle_window / config.seq_len)


def _count_max_holdout_tokens(source: Source) -> int:
    return math.ceil(source.order.share * MAX_HOLDOUT_TOKENS)


def _choose_shuffle_keys(source: Source) -> dict[Reading, int]:
    """A large file that cannot be cut into sections has its chunks shuffled instead."""
    if source.order.shard_seed is None:
        return {}
    return dict.fromkeys(find_unseekable(source), shuffle_key(source.order.shard_seed, source.order.number))
