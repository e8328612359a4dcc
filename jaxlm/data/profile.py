"""Counts and measures a job's records, without tokenizing most of them."""

import heapq
import itertools
import json
import statistics
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jaxlm.data.readers.documents import Reading
from jaxlm.data.sources import Source
from jaxlm.data.tasks.examples import Converter
from jaxlm.errors import UserError

_SAMPLE_SIZE = 200
_LONGEST_TO_MEASURE = 200
_MAX_REMOTE_RECORDS = 50_000  # training downloads them again

Record = tuple[Reading, Any]


class Profile(NamedTuple):
    records: int
    """The number of records. Remote ones are counted only up to 50,000."""
    mean_tokens: float
    max_tokens: int
    """The longest example among the records that have the most bytes."""
    sample: list[Record]
    """Some hundred records, from all over the data."""


def profile_records(sources: Sequence[Source], converter: Converter) -> Profile | None:
    """Returns None if no record gives an example. Faulty records are passed over here, since training names them."""
    count = 0
    stride = 1
    sample: list[Record] = []
    longest: list[tuple[int, int, Record]] = []  # a heap by size
    for index, record in enumerate(_read(sources, converter)):
        count += 1
        if index % stride == 0:
            sample.append(record)
        if len(sample) == 2 * _SAMPLE_SIZE:
            sample = sample[::2]
            stride *= 2
        heapq.heappush(longest, (_count_bytes(record), index, record))
        if len(longest) > _LONGEST_TO_MEASURE:
            heapq.heappop(longest)

    sampled_lengths = [lengths for record in sample if (lengths := _measure(record, converter))]
    if not sampled_lengths:
        return None
    all_lengths = [*sampled_lengths, *(_measure(record, converter) for _, _, record in longest)]
    mean_tokens = statistics.fmean(map(sum, sampled_lengths))
    return Profile(count, mean_tokens, max(itertools.chain.from_iterable(all_lengths)), sample)


def _read(sources: Sequence[Source], converter: Converter) -> Iterator[Record]:
    for source in sources:
        yield from itertools.islice(_read_source(source, converter), _MAX_REMOTE_RECORDS if source.is_stream else None)


def _read_source(source: Source, converter: Converter) -> Iterator[Record]:
    for reading in source.readings:
        for _, record in converter.records(reading):
            yield reading, record


def _count_bytes(record: Record) -> int:
    return len(json.dumps(record[1], ensure_ascii=False, default=str).encode(errors="replace"))


def _measure(record: Record, converter: Converter) -> list[int]:
    """Returns the length of each of the record's examples."""
    reading, fields = record
    if not isinstance(fields, dict):
        return []
    try:
        json.dumps(fields, ensure_ascii=False, default=str).encode()  # raises for half of a surrogate pair
        return [len(ids) - 1 for ids, _ in converter.convert(fields, reading, {})]
    except (UserError, UnicodeError, RecursionError):
        return []
