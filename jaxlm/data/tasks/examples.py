"""Examples in the token cache. A file is read as frames of 32-bit words, which the cache keeps as it keeps ids.

A frame is its payload's length, its kind, the number of its record, and the payload. What there is to say about a
record is a frame too, so that a run which finds everything cached still says it.
"""

import array
import dataclasses
import hashlib
import itertools
import json
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from jaxlm.data.readers.csv_files import Wanted
from jaxlm.data.readers.documents import Document, Reading
from jaxlm.data.stream import TokenStream
from jaxlm.errors import UserError
from jaxlm.tokenizer.base import Tokenizer
from jaxlm.tokenizer.chat import Masked

log = logging.getLogger(__name__)

CUT = "are cut to data.seq_len"
EMPTY = "have nothing to supervise, and are skipped"

LOSSY = logging.ERROR
"""The level of a note on records that cannot be learnt as they are meant. Too many of them are refused."""

_NEW_FILE, _EXAMPLE, _FURTHER_EXAMPLE, _RECORD = range(4)  # any other kind is a note, and its level in the log
_HEADER = 3
_LEARNT = 2**30  # added to an id
_BLOCK = 2**20
_MOST_REPORTED = 10
_MOST_NOTES = 40
_MOST_LOSSY = 0.1  # of the records

Notes = dict[str, int]
"""What some records "have" or "are", with the level at which that is logged."""


class Example(NamedTuple):
    tokens: np.ndarray
    targets: np.ndarray
    weights: np.ndarray


class Converter(Protocol):
    csv_column: Wanted
    """Helps to find a table's header."""
    key: object
    """All that decides its result, besides the record and the tokenizer's ids."""

    def __call__(self, record: Mapping[str, Any], reading: Reading, notes: Notes) -> list[Masked]: ...

    def identify(self, record: Mapping[str, Any], reading: Reading) -> object:
        """What the record says, as JSON's values: the same for its copies, in any file format and at any row length."""


@dataclass(frozen=True, kw_only=True)
class ExampleReading(Reading):
    records_of: Reading
    convert: Converter

    @property
    def key(self) -> list[object]:
        return [*self.records_of.key, "examples", self.convert.key]

    @property
    def seeks(self) -> bool:
        return False

    def differs_from_first_release(self, tokenizer: Tokenizer) -> bool:
        return True

    def numbered_documents(self, tokenizer: Tokenizer, first: int, last: int | None) -> Iterator[tuple[int, Document]]:
        if first == 0:
            yield 0, _make_frame(_NEW_FILE, 0, np.empty(0))
        records = enumerate(self.records_of.records(self.convert.csv_column), start=1)
        for index, (number, record) in itertools.islice(records, max(first - 1, 0), None):
            try:
                yield index, self._make_frames(record, number)
            except UserError as error:
                place = f"{self.file.location}, {self.records_of.unit} {number}"
                raise UserError(f"{place}: {str(error).rstrip('.')}.") from error

    def _make_frames(self, record: object, number: int) -> np.ndarray:
        if not isinstance(record, dict):
            raise UserError(f"expected a record with named fields, not {record!r:.60}")
        notes: Notes = {}
        try:
            if re.search("[\ud800-\udfff]", json.dumps(record, ensure_ascii=False, default=str)):
                raise UnicodeError
            sequences = self.convert(record, self.records_of, notes)
            content = self.convert.identify(record, self.records_of) if sequences and self.file.rules >= 3 else None
        except UnicodeError:
            raise UserError("it holds half of a surrogate pair. Remove that") from None
        except RecursionError:
            raise UserError("it is nested too deeply") from None
        digest = hashlib.blake2b(json.dumps(content, default=str).encode(), digest_size=8).digest()
        frames = [_make_frame(_RECORD, number, np.frombuffer(digest, "<u4") >> 1)] if self.file.rules >= 3 else []
        frames += [
            _make_frame(_FURTHER_EXAMPLE if index else _EXAMPLE, number, ids + _LEARNT * mask)
            for index, (ids, mask) in enumerate(sequences)
        ]
        for text, level in notes.items():
            words = text.encode()
            level = level if self.file.rules >= 3 else min(level, logging.WARNING)
            frames.append(_make_frame(level, number, np.frombuffer(words + b" " * (-len(words) % 4), "<u4")))
        return np.concatenate(frames)


def _make_frame(kind: int, number: int, payload: np.ndarray) -> np.ndarray:
    return np.concatenate([[len(payload), kind, number], payload], dtype=np.uint32, casting="unsafe")


@dataclass(frozen=True)
class Examples:
    """Where some examples lie in the cache."""

    stream: TokenStream
    places: np.ndarray
    """A row for each example: its start in the stream, and then the columns that the properties name."""

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, index: int) -> Example:
        start, length = self.places[index, :2].tolist()
        words = self.stream.read(start, start + length + 1)
        return Example(words[:-1] % _LEARNT, words[1:] % _LEARNT, words[1:] >= _LEARNT)

    @property
    def lengths(self) -> np.ndarray:
        return self.places[:, 1]

    @property
    def supervised(self) -> np.ndarray:
        return self.places[:, 2]

    @property
    def records(self) -> np.ndarray:
        return self.places[:, 3]

    @property
    def files(self) -> np.ndarray:
        """By their index in the source."""
        return self.places[:, 4]

    @property
    def numbers(self) -> np.ndarray:
        """Of the records within their files. Skipped records count, so these hold at any row length."""
        return self.places[:, 5]

    @property
    def hashes(self) -> np.ndarray:
        """Of what the records say."""
        return self.places[:, 6]

    def select(self, which: np.ndarray) -> "Examples":
        return dataclasses.replace(self, places=self.places[which])


@dataclass
class _Tally:
    """Of the records that have one note."""

    level: int
    reading: Reading
    """The first file with it."""
    numbers: list[int] = field(default_factory=list)
    count: int = 0
    elsewhere: int = 0


def index_examples(stream: TokenStream, readings: Sequence[Reading], name: str) -> Examples:
    """Waits until all are tokenized, and logs their notes."""
    places, records = array.array("q"), 0
    file, in_file, in_all, digest = -1, 0, 0, 0
    tallies: dict[bytes, _Tally] = {}
    for kind, number, start, payload in _walk_frames(stream):
        if kind == _NEW_FILE:
            file, in_file = file + 1, 0
            reading = readings[file]
        elif kind == _RECORD:
            in_file, in_all, digest = in_file + 1, in_all + 1, int(payload[0]) << 31 | int(payload[1])
        elif kind in (_EXAMPLE, _FURTHER_EXAMPLE):
            records += kind == _EXAMPLE
            supervised = int(np.count_nonzero(payload[1:] >= _LEARNT))
            places.extend((start, len(payload) - 1, supervised, records - 1, file, in_file, digest))
        else:
            tally = tallies.setdefault(payload.astype("<i4").tobytes(), _Tally(kind, reading))
            if tally.reading is not reading:
                tally.elsewhere += 1
                continue
            tally.count += 1
            tally.numbers += [number] * (tally.count <= _MOST_REPORTED)
    _refuse_lossy(tallies, in_all)
    _report(tallies)
    if not places:
        where = ", ".join(reading.file.location for reading in readings[:3])
        causes = "; or ".join(text.decode().rstrip() for text in tallies if b"skipped" in text)
        raise UserError(
            f"The source {name} ({where}) has no example with anything to supervise."
            + (f" Its records {causes}." if causes else "")
        )
    return Examples(stream, np.frombuffer(places, np.int64).reshape(-1, 7))


def _walk_frames(stream: TokenStream) -> Iterator[tuple[int, int, int, np.ndarray]]:
    """Each one's kind and record, where its payload starts, and that."""
    total, at = stream.length(), 0
    block, offset = np.empty(0, np.int32), 0

    def read(start: int, count: int) -> np.ndarray:
        nonlocal block, offset
        if start + count > offset + len(block):
            block, offset = stream.read(start, start + max(count, _BLOCK)), start
        return block[start - offset : start - offset + count]

    while at < total:
        length, kind, number = read(at, _HEADER).tolist()
        yield kind, number, at + _HEADER, read(at + _HEADER, length)
        at += _HEADER + length


def _refuse_lossy(tallies: Mapping[bytes, _Tally], records: int) -> None:
    for text, tally in tallies.items():
        count = tally.count + tally.elsewhere
        if tally.level == LOSSY and count > _MOST_LOSSY * records:
            what, _, remedy = text.decode().rstrip().replace(", and are skipped", "").partition(". ")
            place = f"{tally.reading.file.location}, {tally.reading.unit} {tally.numbers[0]}"
            raise UserError(f"{count:,} of {records:,} records {what}; the first is at {place}. {remedy}.")


def _report(tallies: Mapping[bytes, _Tally]) -> None:
    gravest = sorted(tallies.items(), key=lambda entry: (b"skipped" not in entry[0], -entry[1].level))
    for text, tally in gravest[:_MOST_NOTES]:
        listing = ", ".join(map(str, tally.numbers)) + (" and more" if tally.count > len(tally.numbers) else "")
        others = f" So do {tally.elsewhere} in later files." if tally.elsewhere else ""
        place, what = tally.reading.file.location, text.decode().rstrip().partition(". ")[0]
        log.log(
            min(tally.level, logging.WARNING),
            "%s: %d record(s) %s, at %s %s.%s",
            place,
            tally.count,
            what,
            tally.reading.unit,
            listing,
            others,
        )
    if gravest[_MOST_NOTES:]:
        log.warning("There are %d more such notes.", len(gravest) - _MOST_NOTES)
