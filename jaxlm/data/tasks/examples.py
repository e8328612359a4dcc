"""Examples in the token cache. A file is read as frames of 32-bit words, which the cache keeps as it keeps ids.

A frame is its payload's length, its kind, the number of its record, and the payload. What there is to say about a
record is a frame too, so that a run which finds everything cached still says it.
"""

import array
import dataclasses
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

_NEW_FILE, _EXAMPLE, _FURTHER_EXAMPLE = range(3)  # any other kind is a note, and the level at which it is logged
_HEADER = 3
_LEARNT = 2**30  # added to an id
_BLOCK = 2**20
_MOST_REPORTED = 10
_MOST_NOTES = 40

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
        except UnicodeError:
            raise UserError("it holds half of a surrogate pair. Remove that") from None
        except RecursionError:
            raise UserError("it is nested too deeply") from None
        frames = [
            _make_frame(_FURTHER_EXAMPLE if index else _EXAMPLE, number, ids + _LEARNT * mask)
            for index, (ids, mask) in enumerate(sequences)
        ]
        for text, level in notes.items():
            content = text.encode()
            frames.append(_make_frame(level, number, np.frombuffer(content + b" " * (-len(content) % 4), "<u4")))
        return np.concatenate(frames)


def _make_frame(kind: int, number: int, payload: np.ndarray) -> np.ndarray:
    return np.concatenate([[len(payload), kind, number], payload], dtype=np.uint32, casting="unsafe")


@dataclass(frozen=True)
class Examples:
    """Where some examples lie in the cache."""

    stream: TokenStream
    places: np.ndarray
    """[examples, 4]: each one's start, its tokens, how many of those are supervised, and its record's index."""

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
    files, reading = iter(readings), readings[0]
    tallies: dict[bytes, _Tally] = {}
    for kind, number, start, payload in _walk_frames(stream):
        if kind == _NEW_FILE:
            reading = next(files)
        elif kind in (_EXAMPLE, _FURTHER_EXAMPLE):
            records += kind == _EXAMPLE
            places.extend((start, len(payload) - 1, int(np.count_nonzero(payload[1:] >= _LEARNT)), records - 1))
        else:
            tally = tallies.setdefault(payload.astype("<i4").tobytes(), _Tally(kind, reading))
            if tally.reading is not reading:
                tally.elsewhere += 1
                continue
            tally.count += 1
            tally.numbers += [number] * (tally.count <= _MOST_REPORTED)
    _report(tallies)
    if not places:
        where = ", ".join(reading.file.location for reading in readings[:3])
        causes = "; or ".join(text.decode().rstrip() for text in tallies if b"skipped" in text)
        raise UserError(
            f"The source {name} ({where}) has no example with anything to supervise."
            + (f" Its records {causes}." if causes else "")
        )
    return Examples(stream, np.frombuffer(places, np.int64).reshape(-1, 4))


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


def _report(tallies: Mapping[bytes, _Tally]) -> None:
    gravest = sorted(tallies.items(), key=lambda entry: (b"skipped" not in entry[0], -entry[1].level))
    for text, tally in gravest[:_MOST_NOTES]:
        listing = ", ".join(map(str, tally.numbers)) + (" and more" if tally.count > len(tally.numbers) else "")
        others = f" So do {tally.elsewhere} in later files." if tally.elsewhere else ""
        place, what = tally.reading.file.location, text.decode().rstrip()
        log.log(
            tally.level,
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
