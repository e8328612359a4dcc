"""What every corpus does: it mixes its sources, and keeps the run's place in the data from stage to stage.

A source that a later stage reads in the same way simply goes on from its count of rows. With another row length, or
in another pool, those counts mean nothing. So a run also keeps a bookmark in each file that it is part way through.
A source that finds another's bookmarks in its files restarts: what is unread comes first, and the rest ends its epoch.
"""

import abc
import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Self

import grain

from jaxlm.config import ValidationConfig
from jaxlm.data.batch import Batch
from jaxlm.data.holdout import Holdout
from jaxlm.data.identity import identify_reading
from jaxlm.data.order import Mixture
from jaxlm.data.sources import Source, Sources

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
