"""What a corpus needs from a task: how to cut a source into rows, and how to make a batch of rows."""

import abc
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from jaxlm.config import DataConfig
from jaxlm.data.batch import Batch
from jaxlm.data.cache import TokenCache
from jaxlm.data.holdout import Holdout
from jaxlm.data.parts import Part
from jaxlm.data.sources import Source, Sources
from jaxlm.data.stream import StreamLayout, TokenStream

Row = Any
"""What one row of a batch is made from: an array of running text, or a list of examples."""

ValidationData = Any
"""A validation set in the task's own form. `Task.take_validation` gets rows from it."""

Bookmarks = dict[str, Any]
"""For each file or part, how much of it has been read in the current epoch. The values can be stored as JSON."""


class ValidationSet(NamedTuple):
    rows: list[Row]
    text_bytes: int
    """The UTF-8 length of the text that the targets spell, for bits per byte."""


class TrainingRows(Protocol):
    """The shuffled rows of one source, epoch after epoch without end."""

    def __getitem__(self, index: int) -> Row: ...

    def count(self) -> int:
        """Returns the number of rows in an epoch. Waits until the whole source is tokenized."""

    def look_ahead(self, index: int, stop: int) -> None:
        """Announces that training is at about row `index`, and will go on up to row `stop`."""

    def list_bookmark_keys(self) -> list[str]: ...

    def bookmarks_at(self, index: int) -> Bookmarks | None:
        """Returns what has been read before row `index`, or None if nothing is left unread."""

    def restart(self, first_index: int, bookmarks: Bookmarks) -> "TrainingRows":
        """Returns the same data with a new epoch from row `first_index` on, which begins with what is unread."""


class Task(abc.ABC):
    def __init__(self, config: DataConfig, cache: TokenCache, seed: int) -> None:
        self.config = config
        self.cache = cache
        self.tokenizer = cache.tokenizer
        self.seed = seed
        self.width = config.seq_len
        """The length of a batch's rows. `load` may shorten it."""
        self._streams: list[TokenStream] = []

    def open_stream(self, parts: Sequence[Part], layout: StreamLayout | None = None) -> TokenStream:
        """Returns a stream that `close` will stop."""
        stream = TokenStream(parts, self.cache, layout)
        self._streams.append(stream)
        return stream

    def close(self) -> None:
        for stream in self._streams:
            stream.close()

    @abc.abstractmethod
    def load(self, sources: Sources) -> None:
        """Does whatever must be done before the holdout is drawn."""

    @abc.abstractmethod
    def draw_holdout(self, holdout: Holdout, source: Source, max_tokens: int) -> bool:
        """Adds a sample of a training source to the holdout, and returns whether the source could spare any."""

    @abc.abstractmethod
    def split(self, source: Source, holdout: Holdout, needs_validation: bool) -> tuple[TrainingRows, ValidationData]:
        """Returns a source's training rows, and its part of the holdout. That is None if it is empty or not needed."""

    @abc.abstractmethod
    def open_validation(self, source: Source) -> ValidationData:
        """Opens a whole source for scoring."""

    @abc.abstractmethod
    def take_validation(self, data: ValidationData, max_rows: int | None) -> ValidationSet:
        """Returns up to `max_rows` rows to score. None and 0 stand for all."""

    @abc.abstractmethod
    def list_items(self, data: ValidationData) -> list[Any]:
        """Returns a whole validation set as data in memory: its records or, for running text, one array of ids."""

    @abc.abstractmethod
    def pack(self, rows: list[Row], batch_size: int) -> Batch:
        """Makes a batch of these rows, and fills it up with empty ones."""
