"""Stores examples in the token cache, and finds them there again.

The cache holds only arrays of integers, so a file of examples is written as a series of frames of 32-bit words. A frame
is the length of its payload, its kind, the line or row of its record, and the payload. A note about a record, such as
that it was cut, is a frame too. So a run that finds everything in the cache still logs its warnings.
"""

import array
import dataclasses
import hashlib
import itertools
import json
import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from jaxlm.data.readers.documents import Document, Reading
from jaxlm.data.sources import Source
from jaxlm.data.stream import TokenStream
from jaxlm.errors import UserError, require_valid_unicode
from jaxlm.tokenizer.base import Tokenizer
from jaxlm.tokenizer.chat import Masked

log = logging.getLogger(__name__)

Notes = dict[str, int]
"""Remarks on a record, each with its log level. A remark completes "3 record(s) ...", and may go on with a remedy."""

CUT = "are cut to data.seq_len"
EMPTY = "have nothing to supervise, and are skipped"
UNUSABLE = logging.ERROR
"""The level of a note on a record that cannot be trained on as it is meant. A source with too many is refused."""

# Raise this when the frames or the wording of a note change. Otherwise a resumed run that has to rebuild a chunk would
# get another checksum than its catalog has, and stop.
_FRAME_VERSION = 2

# The kinds of frame. Any other kind is a note, and is its log level.
_NEW_FILE = 0
_FIRST_EXAMPLE = 1
_FURTHER_EXAMPLE = 2
_RECORD_HASH = 3

_HEADER_WORDS = 3
_SUPERVISED = 2**30  # is added to each id that counts in the loss
_READ_BLOCK_WORDS = 2**20
_MAX_LISTED_RECORDS = 10
_MAX_LOGGED_NOTES = 40
_MAX_UNUSABLE_SHARE = 0.1


class Example(NamedTuple):
    tokens: np.ndarray
    targets: np.ndarray
    weights: np.ndarray
    number: int = 0
    """Its index in `Examples`."""


class Converter(Protocol):
    """Turns the records of one task into examples. Its errors are clauses, to which the caller adds file and line."""

    cache_key: object
    """Everything that decides the result of `convert`, apart from the record and the tokenizer's vocabulary."""

    def records(self, reading: Reading) -> Iterator[tuple[int, Any]]:
        """Yields each record of a file after its line or row. A CSV file's header is found by the task's columns."""

    def convert(self, record: Mapping[str, Any], reading: Reading, notes: Notes) -> list[Masked]:
        """Returns the record's sequences, or none to skip it. Adds its remarks to `notes`."""

    def identify(self, record: Mapping[str, Any], reading: Reading) -> object:
        """Returns the record's content as JSON values, to be hashed for the holdout.

        It is the same for all copies of the record, in any file format and at any row length.
        """


def truncate(sequences: list[Masked], seq_len: int, notes: Notes, is_cut: bool = False) -> list[Masked]:
    """Cuts each sequence after its last supervised token within `seq_len`, and drops it if there is none.

    `is_cut` says that the caller has already dropped some supervised tokens.
    """
    kept = []
    for ids, mask in sequences:
        supervised = np.flatnonzero(mask[1 : seq_len + 1]) + 1  # the first id is never a target
        length = 0
        if supervised.size:
            length = supervised[-1] + 1
            kept.append(Masked(ids[:length], mask[:length]))
        if mask[length:].any():
            is_cut = True
    if not kept:
        notes[EMPTY] = logging.WARNING
    elif is_cut:
        notes[CUT] = logging.WARNING
    return kept


@dataclass(frozen=True, kw_only=True)
class ExampleReading(Reading):
    """Presents the records of `inner` to the token cache, as one array of frames for each record."""

    inner: Reading
    converter: Converter

    @property
    def cache_key(self) -> list[object]:
        return [*self.inner.cache_key, "examples", _FRAME_VERSION, self.converter.cache_key]

    @property
    def tokens_may_change(self) -> bool:
        return False

    @property
    def is_seekable(self) -> bool:
        return False

    def numbered_documents(self, tokenizer: Tokenizer, first: int, last: int | None) -> Iterator[tuple[int, Document]]:
        """Document 0 marks the start of the file, and the records count from 1."""
        if first == 0:
            yield 0, _make_frame(_NEW_FILE, 0, np.empty(0))
        records = enumerate(self.converter.records(self.inner), start=1)
        for index, (line, record) in itertools.islice(records, max(first - 1, 0), None):
            notes: Notes = {}
            try:
                sequences, content = self._convert(record, notes)
            except UserError as error:
                self.file.refuse(f"{self.file.location}, {self.inner.unit} {line}: {str(error).rstrip('.')}.")
                sequences = []
                content = None
                notes = {"cannot be read, and are skipped": logging.WARNING}
            yield index, _make_record_frames(line, content, sequences, notes)

    def _convert(self, record: object, notes: Notes) -> tuple[list[Masked], object]:
        """Returns the record's sequences, and the content by which it is hashed."""
        if not isinstance(record, dict):
            raise UserError(f"expected a record with named fields, not {record!r:.60}")
        try:
            require_valid_unicode(json.dumps(record, ensure_ascii=False, default=str), "its text")
            sequences = self.converter.convert(record, self.inner, notes)
            if not sequences:
                return [], None
            return sequences, self.converter.identify(record, self.inner)
        except UnicodeError:  # from a field that holds JSON, whose escapes are only parsed later
            raise UserError("it holds half of a surrogate pair. Remove that") from None
        except RecursionError:
            raise UserError("it is nested too deeply") from None


def _make_record_frames(line: int, content: object, sequences: list[Masked], notes: Notes) -> np.ndarray:
    digest = hashlib.blake2b(json.dumps(content, default=str).encode(), digest_size=8).digest()
    frames = [_make_frame(_RECORD_HASH, line, np.frombuffer(digest, "<u4") >> 1)]  # words are read back as int32
    for index, (ids, mask) in enumerate(sequences):
        kind = _FIRST_EXAMPLE if index == 0 else _FURTHER_EXAMPLE
        frames.append(_make_frame(kind, line, ids + _SUPERVISED * mask))
    for text, level in notes.items():
        encoded = text.encode()
        padding = b" " * (-len(encoded) % 4)
        frames.append(_make_frame(level, line, np.frombuffer(encoded + padding, "<u4")))
    return np.concatenate(frames)


def _make_frame(kind: int, line: int, payload: np.ndarray) -> np.ndarray:
    return np.concatenate([[len(payload), kind, line], payload], dtype=np.uint32, casting="unsafe")


@dataclass(frozen=True)
class Examples:
    """An index of examples, in the order of their files. Each array has one entry for each example."""

    source: Source
    stream: TokenStream
    starts: np.ndarray
    """Where the example's ids begin in `stream`."""
    lengths: np.ndarray
    supervised_counts: np.ndarray
    record_indices: np.ndarray
    """Counts the source's records that gave examples. One record can give several."""
    file_indices: np.ndarray
    numbers_in_file: np.ndarray
    """The record's number in its file. Skipped records count too, so it is the same at any row length."""
    record_hashes: np.ndarray

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: int) -> Example:
        start = int(self.starts[index])
        words = self.stream.read(start, start + int(self.lengths[index]) + 1)
        ids = words % _SUPERVISED
        return Example(tokens=ids[:-1], targets=ids[1:], weights=words[1:] >= _SUPERVISED, number=index)

    def read_records(self, converter: Converter) -> Iterator[tuple[Reading, int, Any]]:
        """Reads the examples' records from their files again. Yields each once, after its file and its line."""
        for file_index in np.unique(self.file_indices):
            reading = self.source.readings[file_index]
            numbers = set(self.numbers_in_file[self.file_indices == file_index].tolist())
            in_file = itertools.islice(converter.records(reading), max(numbers))
            for number, (line, record) in enumerate(in_file, start=1):
                if number in numbers:
                    yield reading, line, record

    def select(self, mask: np.ndarray) -> "Examples":
        arrays = [getattr(self, column.name) for column in dataclasses.fields(self)[2:]]
        return Examples(self.source, self.stream, *(values[mask] for values in arrays))

    def without_copies(self) -> "Examples":
        """Keeps only the first of the records that have the same content."""
        _, first_examples = np.unique(self.record_hashes, return_index=True)
        return self.select(np.isin(self.record_indices, self.record_indices[first_examples]))


@dataclass
class _NoteCount:
    """Counts the records that have one note."""

    level: int
    first_reading: Reading
    """The first file in which the note occurs."""
    first_lines: list[int] = field(default_factory=list)
    in_first_file: int = 0
    in_later_files: int = 0

    def add(self, reading: Reading, line: int) -> None:
        if reading is not self.first_reading:
            self.in_later_files += 1
            return
        self.in_first_file += 1
        if len(self.first_lines) < _MAX_LISTED_RECORDS:
            self.first_lines.append(line)


def index_examples(stream: TokenStream, source: Source) -> Examples:
    """Waits until the whole source is tokenized, logs the notes on its records, and returns its examples."""
    table = array.array("q")  # the arrays of `Examples`, one example after another
    notes: dict[str, _NoteCount] = {}
    file_index = -1
    record_index = -1
    record_count = 0
    number_in_file = 0
    record_hash = 0
    for kind, line, start, payload in _read_frames(stream):
        if kind == _NEW_FILE:
            file_index += 1
            number_in_file = 0
        elif kind == _RECORD_HASH:
            record_count += 1
            number_in_file += 1
            record_hash = (int(payload[0]) << 31) | int(payload[1])
        elif kind in (_FIRST_EXAMPLE, _FURTHER_EXAMPLE):
            if kind == _FIRST_EXAMPLE:
                record_index += 1
            supervised = int(np.count_nonzero(payload[1:] >= _SUPERVISED))
            table.extend((start, len(payload) - 1, supervised, record_index, file_index, number_in_file, record_hash))
        else:
            text = payload.astype("<i4").tobytes().decode().rstrip()
            reading = source.readings[file_index]
            notes.setdefault(text, _NoteCount(kind, reading)).add(reading, line)

    _refuse_unusable_records(notes, record_count)
    _log_notes(notes)
    if not table:
        files = ", ".join(reading.file.location for reading in source.readings[:3])
        message = f"The source {source.name} ({files}) has no example with anything to supervise."
        causes = [text for text in notes if "skipped" in text]
        if causes:
            message += f" Its records {'; or '.join(causes)}."
        raise UserError(message)
    return Examples(source, stream, *np.frombuffer(table, np.int64).reshape(-1, 7).T)


def _read_frames(stream: TokenStream) -> Iterator[tuple[int, int, int, np.ndarray]]:
    """Yields each frame's kind, its record's line, the position of its payload, and the payload."""
    block = np.empty(0, np.int32)
    block_start = 0

    def read(start: int, count: int) -> np.ndarray:
        nonlocal block, block_start
        if start + count > block_start + len(block):
            block = stream.read(start, start + max(count, _READ_BLOCK_WORDS))
            block_start = start
        return block[start - block_start : start - block_start + count]

    end = stream.length()
    position = 0
    while position < end:
        length, kind, line = read(position, _HEADER_WORDS).tolist()
        position += _HEADER_WORDS
        yield kind, line, position, read(position, length)
        position += length


def _refuse_unusable_records(notes: Mapping[str, _NoteCount], record_count: int) -> None:
    for text, note in notes.items():
        count = note.in_first_file + note.in_later_files
        if note.level == UNUSABLE and count > _MAX_UNUSABLE_SHARE * record_count:
            problem, _, remedy = text.replace(", and are skipped", "").partition(". ")
            file = note.first_reading.file
            place = f"{file.location}, {note.first_reading.unit} {note.first_lines[0]}"
            file.refuse(f"{count:,} of {record_count:,} records {problem}; the first is at {place}. {remedy}.")


def _log_notes(notes: Mapping[str, _NoteCount]) -> None:
    """Skipped records come first, and then the other notes by their level."""
    texts = sorted(notes, key=lambda text: ("skipped" not in text, -notes[text].level))
    for text in texts[:_MAX_LOGGED_NOTES]:
        note = notes[text]
        reading = note.first_reading
        problem, _, _ = text.partition(". ")
        lines = ", ".join(map(str, note.first_lines))
        if note.in_first_file > len(note.first_lines):
            lines += " and more"
        message = f"{reading.file.location}: {note.in_first_file} record(s) {problem}, at {reading.unit} {lines}."
        if note.in_later_files:
            message += f" Later files have {note.in_later_files} more."
        log.log(min(note.level, logging.WARNING), "%s", message)
    if len(texts) > _MAX_LOGGED_NOTES:
        log.warning("There are %d more such notes.", len(texts) - _MAX_LOGGED_NOTES)
