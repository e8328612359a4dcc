"""Divides a source into parts. A part is read in one go, has one folder in the token cache, and is shuffled as a whole.

A part is one file, a section of a large file, or many small files of one folder. So it stays the same part when its
folder is named in another source, and a run can tell how much of it has been read.
"""

import collections
import dataclasses
import hashlib
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from jaxlm.data.identity import identify_reading
from jaxlm.data.order import shuffle_key, shuffled
from jaxlm.data.readers import arrow_files
from jaxlm.data.readers.documents import Reading
from jaxlm.data.readers.files import Section
from jaxlm.data.readers.text import END_OF_TEXT_SPELLINGS
from jaxlm.data.sources import Source

PART_BYTES = 2**26
_LARGE_FILE_SHARE = 0.1  # of its source
_SECTIONS_PER_PART = 8  # sections are smaller than other parts, so that one shuffle window mixes several

_LINE_END = rb"\r\n|\n|\r"
_BLANK_LINE = rb"\n\r?\n"
_BETWEEN_CHARACTERS = rb"(?![\x80-\xbf])"
_NOT_PLAIN_UTF8 = (b"\x1f\x8b", b"\x28\xb5", b"\xff\xfe", b"\xfe\xff", b"\0")  # gzip, zstd, UTF-16 and UTF-32 begin so

Part = list[Reading]


def parts(source: Source) -> list[Part]:
    """Returns the parts of a source, in the order of its files."""
    policy = source.policy
    groups = collections.defaultdict(list)
    for reading in source.readings:
        folder = reading.file.location.rpartition("/")[0] if policy.groups_files_by_folder else ""
        groups[folder].append(reading)

    whole_parts: list[Part] = []
    for readings in groups.values():
        if len(readings) > policy.max_separate_files:
            whole_parts += join_small_files(readings)
        else:
            whole_parts += [[reading] for reading in readings]

    large_files = _find_large_files(source)
    result: list[Part] = []
    for part in whole_parts:
        if part[0] in large_files:
            result += [[section] for section in _cut_into_sections(part[0])]
        else:
            result.append(part)
    return result


def parts_in_training_order(source: Source) -> list[Part]:
    """Shuffles the parts, since data is often sorted by topic or by date and a short run would see only its start."""
    if source.order.shard_seed is None:
        return parts(source)
    return shuffled(parts(source), shuffle_key(source.order.shard_seed, source.order.number))


def join_small_files(readings: Sequence[Reading]) -> list[Part]:
    """Joins neighbouring files into parts of up to `PART_BYTES`. A remote file is always a part of its own."""
    joined: list[Part] = []
    part_bytes = 0
    for reading in readings:
        size = PART_BYTES if reading.file.remote else count_bytes([reading])
        if not joined or part_bytes + size > PART_BYTES:
            joined.append([])
            part_bytes = 0
        joined[-1].append(reading)
        part_bytes += size
    return joined


def find_unseekable(source: Source) -> set[Reading]:
    """Returns the large files that have no sections, such as compressed ones. Shuffling needs all their tokens."""
    return _find_large_files(source) & {part[0] for part in parts(source)}


def identify_part(part: Part) -> str:
    """Returns a hash of the part's content, which stays the same when its files move."""
    described = [(identify_reading(reading), reading.file.section) for reading in part]
    return hashlib.sha256(repr(described).encode()).hexdigest()[:16]


def count_bytes(readings: Iterable[Reading]) -> int:
    """Adds up the sizes of the files. A file of unknown size counts as empty."""
    return sum(reading.file.size or 0 for reading in readings)


def _find_large_files(source: Source) -> set[Reading]:
    """Returns the local files that make up so much of the source that shuffling whole files would not mix it."""
    if not source.policy.shuffles_large_files:
        return set()
    threshold = max(PART_BYTES, _LARGE_FILE_SHARE * count_bytes(source.readings))
    local = [reading for reading in source.readings if not reading.file.remote]
    return {reading for reading in local if count_bytes([reading]) > threshold}


def _cut_into_sections(reading: Reading) -> list[Reading]:
    """Cuts a file into sections that can be read in any order. Only Parquet, JSON Lines and plain text can be cut."""
    file = reading.file
    if file.content is not None:
        return [reading]
    size = PART_BYTES // _SECTIONS_PER_PART
    sections = []
    if file.format == "parquet":
        sections = [Section(rows.start, rows.stop) for rows in arrow_files.split_into_row_ranges(file, size)]
    elif boundaries := _list_boundaries(reading):
        sections = [Section(start, start + size, boundaries) for start in range(0, file.size or 0, size)]
    if len(sections) < 2:
        return [reading]
    return [dataclasses.replace(reading, file=dataclasses.replace(file, section=section)) for section in sections]


def _list_boundaries(reading: Reading) -> tuple[bytes, ...]:
    """Returns the patterns after which a section may begin, best first. Only uncompressed UTF-8 has any."""
    if reading.file.format not in ("jsonl", "text", None) or reading.encoding:
        return ()
    with Path(reading.file.location).open("rb") as stream:
        start = stream.read(64)
    if start.startswith(_NOT_PLAIN_UTF8):
        return ()
    if reading.file.format == "jsonl":
        is_array = start.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"[")
        return () if is_array else (_LINE_END,)
    if reading.split == "line":
        return (_LINE_END,)
    separators = [reading.separator] if reading.separator else END_OF_TEXT_SPELLINGS
    end_of_document = "|".join(map(re.escape, separators)).encode()
    return (end_of_document, _BLANK_LINE, _LINE_END, b" ", _BETWEEN_CHARACTERS)
