"""A run's data: the training batch at any position, and the validation sets.

A position counts the rows that a run has taken from some data. A batch depends only on the data, the seed, the position
and the run's bookmarks, so a resumed run and every host get the same rows.

Bookmarks keep the place between stages. A source that a later stage reads in the same way continues from its count of
rows. With another row length, or in a pool with other files, that count means nothing. So a run also keeps a bookmark
in each file that it has partly read. A source that finds another source's bookmarks in its files restarts: it begins a
new epoch in which the unread data comes first.
"""

import contextlib
import copy
import hashlib
import logging
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Self

import grain
import numpy as np

from jaxlm.config import DataConfig, TrainConfig, ValidationConfig
from jaxlm.data.batch import Batch, pack
from jaxlm.data.cache import Catalog, TokenCache
from jaxlm.data.holdout import MAX_HOLDOUT_TOKENS, Holdout
from jaxlm.data.identity import identify_reading
from jaxlm.data.order import Mixture
from jaxlm.data.sources import Source, Sources
from jaxlm.data.stream import UNLIMITED
from jaxlm.data.tasks.base import Bookmarks, Row, Task, TrainingRows, ValidationData, ValidationSet
from jaxlm.data.tasks.example_rows import ExampleTask, ShuffledExamples
from jaxlm.data.tasks.running_text import RunningText
from jaxlm.errors import UserError
from jaxlm.tokenizer.base import Tokenizer

log = logging.getLogger(__name__)

_PREFETCHED_BATCHES = 4


class ReadState(NamedTuple):
    """How much of each file a run has read, as `Progress` stores it. Both dicts are by the fingerprint of a source."""

    bookmarks: dict[str, Bookmarks]
    """A file's bookmark is listed under the source that last read the file."""
    restarts: dict[str, Any]
    """The source's count of rows when it last restarted, and the bookmarks that it found then."""


class Corpus:
    """Mixes the training sources, keeps the holdout out of them, and makes batches. Open it with `with`.

    `task` does all that differs between running text and examples. `causal` says whether the model predicts the next
    token, and `packed` whether it can keep several examples in one row apart.
    """

    def __init__(
        self,
        config: DataConfig,
        sources: Sources,
        tokenizer: Tokenizer,
        seed: int,
        catalog: Catalog | None = None,
        holdout: Holdout | None = None,
        *,
        causal: bool = True,
        packed: bool = True,
    ) -> None:
        self.config = config
        self.sources = sources
        self.tokenizer = tokenizer
        self.holdout = holdout or Holdout()
        self.mixture = Mixture([source.order.weight for source in sources.train])
        self.task: Task
        if config.task == "text":
            self.cache = TokenCache(config.cache_dir, tokenizer, catalog)
            self.task = RunningText(config, self.cache, seed)
        else:
            self.cache = TokenCache(config.cache_dir, tokenizer, catalog, dtype="uint32")
            self.task = ExampleTask(config, self.cache, seed, causal, packed)

        self.train: list[TrainingRows] = []
        """The rows of each training source, once the corpus is open."""
        self.validation: dict[str, ValidationData] = {}
        self.holdout_names: set[str] = set()
        self._rows_elsewhere = [0] * len(sources.train)
        self._state = ReadState({}, {})
        self._has_drawn_holdout = False
        self._is_open = False

    def __enter__(self) -> Self:
        try:
            self.open()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def draw_holdout(self, validation: ValidationConfig, batch_size: int) -> None:
        """Adds as much of this data to the run's holdout as one validation scores. A second call does nothing."""
        if self._has_drawn_holdout:
            return
        self._has_drawn_holdout = True
        log.info("Reading the data. The token cache is %s.", self.cache.folder)
        self.task.load(self.sources)

        row_tokens = self.width * self.config.sides
        max_tokens = validation.max_rows(batch_size, row_tokens) * row_tokens or MAX_HOLDOUT_TOKENS
        for source in self.sources.train:
            if not source.policy.holds_out_by_content:
                continue
            self.holdout.record_files([identify_reading(reading) for reading in source.readings])
            if not self.sources.validation and self.task.draw_holdout(self.holdout, source, max_tokens):
                self.holdout.record_limit(validation)

    def open(self) -> None:
        """Opens all sources, and waits for the first tokens of each. A second call does nothing."""
        if self._is_open:
            return
        self._is_open = True
        self.draw_holdout(ValidationConfig(), TrainConfig.batch_size)
        for source in self.sources.validation:
            self.validation[source.name] = self.task.open_validation(source)

        needs_validation = not self.sources.validation
        for source in self.sources.train:
            rows, held_out = self.task.split(source, self.holdout, needs_validation)
            self.train.append(rows)
            if held_out is not None:
                name = self._name_validation_set("holdout", source)
                self.validation[name] = held_out
                self.holdout_names.add(name)
            elif needs_validation:
                log.warning(
                    "%s is too small or too repetitive to hold any of it out, so validation scores text that is "
                    "trained on.",
                    source.name,
                )
                self.validation[self._name_validation_set("train", source)] = self.task.open_validation(source)

    def close(self) -> None:
        """Stops all tokenizing in the background."""
        self.task.close()

    def after(self, rows_by_source: Mapping[str, int]) -> Self:
        """Returns a view in which each source continues after this many rows, which are given by its fingerprint."""
        view = copy.copy(self)
        view._rows_elsewhere = [rows_by_source.get(source.order.fingerprint, 0) for source in self.sources.train]
        view.train = list(self.train)
        return view

    # Batches

    @property
    def width(self) -> int:
        """The length of a batch's rows. It is below `data.seq_len` if all preference pairs are shorter than that."""
        return self.task.width

    def epoch_rows(self) -> int:
        """Returns the number of rows of all training sources together. Waits until everything is tokenized."""
        return sum(rows.count() for rows in self.train)

    def count_rows_by_source(self, position: int) -> list[int]:
        """Returns how many rows each source has given before this position, including those to other stages."""
        counts = self.mixture.counts(position)
        return [elsewhere + count for elsewhere, count in zip(self._rows_elsewhere, counts, strict=True)]

    def row(self, position: int) -> Row:
        source, index = self.mixture.locate(position)
        return self.train[source][self._rows_elsewhere[source] + index]

    def locate_example(self, position: int) -> tuple[ShuffledExamples, int]:
        """Returns the source of the row at this position, and the row's place in that source's first epoch."""
        source, index = self.mixture.locate(position)
        rows = self.train[source]
        assert isinstance(rows, ShuffledExamples)
        return rows, rows.locate_in_first_epoch(self._rows_elsewhere[source] + index)

    def pack(self, rows: list[Row], batch_size: int) -> Batch:
        """Makes a batch of training or validation rows, and fills it up with empty ones."""
        return self.task.pack(rows, batch_size)

    def batch(self, start: int, stop: int, end: int = UNLIMITED) -> Batch:
        """Returns the training rows from position `start` up to `stop`. Those from position `end` on are empty."""
        return self.pack([self.row(position) for position in range(start, min(stop, end))], stop - start)

    @contextlib.contextmanager
    def batches(
        self, start: int, end: int, batch_size: int, local_rows: range | None = None
    ) -> Iterator[Iterator[Batch]]:
        """Prefetches the batches from position `start` up to `end` in a thread. A host takes only its `local_rows`."""
        own_rows = local_rows or range(batch_size)
        final_counts = self.count_rows_by_source(end)

        def load(position: int) -> Batch:
            batch = self.batch(position + own_rows.start, position + own_rows.stop, end)
            for rows, first, last in zip(self.train, self._rows_elsewhere, final_counts, strict=True):
                estimated_count = first + (last - first) * position // end  # the exact count is too slow for each step
                rows.look_ahead(estimated_count, last)
            return batch

        options = grain.ReadOptions(num_threads=1, prefetch_buffer_size=_PREFETCHED_BATCHES)
        loader = iter(grain.MapDataset.range(start, end, batch_size).map(load).to_iter_dataset(options))
        with contextlib.closing(loader):
            yield loader

    # Validation

    def validation_sets(self, max_rows: int | None, whole_holdout: bool = False) -> dict[str, ValidationSet]:
        """Returns up to `max_rows` rows of each set, by name. With `whole_holdout`, a holdout is never cut."""
        sets = {}
        for name, data in self.validation.items():
            is_whole = whole_holdout and name in self.holdout_names
            sets[name] = self.task.take_validation(data, None if is_whole else max_rows)
        return sets

    def _name_validation_set(self, kind: str, source: Source) -> str:
        return kind if len(self.sources.train) == 1 else f"{kind}-{source.name}"

    # Bookmarks

    def restore_bookmarks(self, state: ReadState, position: int) -> None:
        """Takes over the run's bookmarks, before the batch at `position` is read. Restarts the sources that need it."""
        bookmarks = {fingerprint: dict(marks) for fingerprint, marks in state.bookmarks.items()}
        restarts = dict(state.restarts)
        fingerprints = [source.order.fingerprint for source in self.sources.train]
        of_other_sources = [marks for fingerprint, marks in bookmarks.items() if fingerprint not in fingerprints]
        row_counts = self.count_rows_by_source(position)
        for index, fingerprint in enumerate(fingerprints):
            found = _pop_bookmarks(of_other_sources, self.train[index])
            if found:
                bookmarks[fingerprint] = bookmarks.get(fingerprint, {}) | found
                restarts[fingerprint] = [row_counts[index], bookmarks[fingerprint]]
            if restarts.get(fingerprint) != self._state.restarts.get(fingerprint):
                self.train[index] = self.train[index].restart(*restarts[fingerprint])
        self._state = ReadState(bookmarks, restarts)

    def read_state_at(self, position: int) -> ReadState:
        """Returns the run's bookmarks after all rows before `position` have been read."""
        bookmarks = dict(self._state.bookmarks)
        row_counts = self.count_rows_by_source(position)
        for source, rows, row_count in zip(self.sources.train, self.train, row_counts, strict=True):
            fingerprint = source.order.fingerprint
            count_at_restart, marks_at_restart = self._state.restarts.get(fingerprint, (0, {}))
            if source.policy.keeps_bookmarks and row_count > count_at_restart:
                marks = rows.bookmarks_at(row_count)
                bookmarks[fingerprint] = {} if marks is None else marks_at_restart | marks
        bookmarks = {fingerprint: marks for fingerprint, marks in bookmarks.items() if marks}
        return ReadState(bookmarks, self._state.restarts)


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
) -> Corpus:
    """Checks that the task suits the model and has its settings, and returns the corpus."""
    if not causal and config.task != "classification":
        raise UserError(
            f"BERT does not predict the next token, so the task {config.task} is not for it. Use classification."
        )
    if config.task == "classification" and len(config.labels) < 2:
        raise UserError("Classification needs a word for each of two labels or more, as in --data.labels 0=bad 1=good.")
    return Corpus(config, sources, tokenizer, seed, catalog, holdout, causal=causal, packed=packed)


def fingerprint_set(corpus: Corpus, validation_set: ValidationSet) -> str:
    """Returns a hash of a validation set's inputs and targets. Two scores can be compared only if it is equal."""
    digest = hashlib.sha256()
    for row in validation_set.rows:
        for array in corpus.pack([row], 1):
            if array is not None:
                digest.update(array.tobytes())
    return digest.hexdigest()[:12]


def empty_batch(config: DataConfig, causal: bool, packed: bool) -> Batch:
    """Returns one empty row with all the arrays that a corpus with these settings gives, to trace a step with."""
    has_segments = packed and config.packs_examples
    if config.task == "text":
        has_segments = config.mask_documents
    batch = pack([np.empty(0, np.int32)], config.seq_len, 0, has_segments)
    if config.task == "classification":
        batch = batch._replace(choices=np.zeros((1, len(config.labels)), np.int32))
        if not causal:
            batch = batch._replace(segment_ids=batch.tokens)
    return batch


def _pop_bookmarks(of_other_sources: list[Bookmarks], rows: TrainingRows) -> Bookmarks:
    """Removes and returns the bookmarks that other sources have left in the files of `rows`."""
    if not any(of_other_sources):  # listing the keys would read the start of every file
        return {}
    keys = rows.list_bookmark_keys()
    found = {}
    for marks in of_other_sources:
        for key in keys:
            if key in marks:
                found[key] = marks.pop(key)
    return found
