"""Divides a source into parts. A part is read in one go, has one folder in the token cache, and is shuffled as a whole.

A part is a file, a section of a large file, or many small files of one folder. So it stays the same part when its
folder is named in another source, and a run can tell how much of it has been read.

Cuts a large local file into sections that can be read in any order: JSON Lines, plain text and Parquet.
"""

import collections
import dataclasses
import hashlib
import itertools
import math
import re
from collections.abc import Sequence

from jaxlm.data import chunks
from jaxlm.data.identity import identify_reading
from jaxlm.data.order import key_of, permute
from jaxlm.data.readers import arrow_files
from jaxlm.data.readers.documents import Reading
from jaxlm.data.readers.files import Section
from jaxlm.data.readers.text import END_OF_TEXT_SPELLINGS
from jaxlm.data.sources import Source

_LINE_END = rb"\r\n|\n|\r"
_BLANK_LINE = rb"\n\r?\n"
_BETWEEN_CHARACTERS = rb"(?![\x80-\xbf])"


def cut_into_sections(reading: Reading, size: int) -> list[Reading]:
    """Each of about `size` bytes. There are none if the file can only be read from its start."""
    file = reading.file
    if file.content is not None:
        return []
    if file.format == "parquet":
        sections = [Section(rows.start, rows.stop) for rows in arrow_files.group_rows(file, size)]
    elif boundaries := _list_boundaries(reading):
        sections = [Section(start, start + size, boundaries) for start in range(0, file.size or 0, size)]
    else:
        return []
    if len(sections) < 2:
        return []
    return [dataclasses.replace(reading, file=dataclasses.replace(file, section=section)) for section in sections]


def _list_boundaries(reading: Reading) -> tuple[bytes, ...]:
    """Patterns after which a section may begin, the best first. Only uncompressed UTF-8 has any."""
    if reading.file.format not in ("jsonl", "text", None) or reading.encoding:
        return ()
    with open(reading.file.location, "rb") as stream:  # noqa: PTH123
        start = stream.read(64)
    is_utf8 = not start.startswith((b"\x1f\x8b", b"\x28\xb5", b"\xff\xfe", b"\xfe\xff", b"\0"))  # gzip, zstd, UTF-16
    if not is_utf8:
        return ()
    if reading.file.format == "jsonl":
        is_array = start.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"[")
        return () if is_array else (_LINE_END,)
    if reading.split == "line":
        return (_LINE_END,)
    separators = [reading.separator] if reading.separator else END_OF_TEXT_SPELLINGS
    return ("|".join(map(re.escape, separators)).encode(), _BLANK_LINE, _LINE_END, b" ", _BETWEEN_CHARACTERS)


PART_BYTES = 2**26
_MOST_FILES_APART = 64  # in one folder. More are joined, since each part takes a few files in the cache
_LARGE_SHARE = 0.1
SAMPLED_PARTS, _SAMPLED_DOWNLOADS = 8, 4
_SECTIONS_IN_A_PART = 8  # so that a shuffle window mixes several

Part = list[Reading]


def parts(source: Source) -> list[Part]:
    if source.rules < 3:
        return join_small_files(source.readings)
    large = _find_large_files(source)
    by_folder = collections.defaultdict(list)
    for reading in source.readings:
        by_folder[reading.file.location.rpartition("/")[0]].append(reading)
    found: list[Part] = []
    for readings in by_folder.values():
        apart = [[reading] for reading in readings]
        for part in join_small_files(readings) if len(readings) > _MOST_FILES_APART else apart:
            sections = cut_into_sections(part[0], PART_BYTES // _SECTIONS_IN_A_PART) if part[0] in large else []
            found += [[section] for section in sections] or [part]
    return found


def parts_in_order(source: Source) -> list[Part]:
    """As training reads them. Data is often sorted by topic or by date, and a short run would see only its start."""
    every, seed = parts(source), source.order.shard_seed
    if seed is None:
        return every
    return [every[permute(index, len(every), key_of(seed, source.order.number))] for index in range(len(every))]


def find_unseekable(source: Source) -> set[Reading]:
    """The large files that have no sections, such as compressed ones. Those are tokenized whole, and then shuffled."""
    return _find_large_files(source) & {part[0] for part in parts(source)}


def choose_samples(candidates: list[Part]) -> list[Part]:
    """As many as can be looked into before the first step, from each entry of `data.train` in turn."""
    by_entry = collections.defaultdict(list)
    for part in sorted(candidates, key=identify_part):
        by_entry[part[0].listed_as].append(part)
    chosen, room = [], PART_BYTES
    for part in filter(None, itertools.chain.from_iterable(itertools.zip_longest(*by_entry.values()))):
        size = sum(reading.file.size or 0 for reading in part)
        cost = PART_BYTES // _SAMPLED_DOWNLOADS if part[0].file.remote else min(size, PART_BYTES // SAMPLED_PARTS)
        if cost <= room:
            chosen.append(part)
            room -= cost
    return chosen


def count_sample_chunks(source: Source, part: Part) -> int:
    """A source of about one shuffle window is tokenized before the first step anyway, so all of it is looked into."""
    size, total = (sum(reading.file.size or 1 for reading in readings) for readings in (part, source.readings))
    if source.is_stream or total > PART_BYTES:
        return 1
    return math.ceil(2 * PART_BYTES / chunks.CHUNK_CHARACTERS * size / total)  # it may be compressed, or in memory


def identify_part(part: Part) -> str:
    """By its content, so that it holds when the files move."""
    described = [(identify_reading(reading), reading.file.section) for reading in part]
    return hashlib.sha256(repr(described).encode()).hexdigest()[:16]


def _find_large_files(source: Source) -> set[Reading]:
    """The local files that are so much of the source that its order would be theirs."""
    if source.rules < 3:
        return set()
    least = max(PART_BYTES, _LARGE_SHARE * sum(reading.file.size or 0 for reading in source.readings))
    return {reading for reading in source.readings if not reading.file.remote and (reading.file.size or 0) > least}


def join_small_files(readings: Sequence[Reading]) -> list[Part]:
    joined: list[Part] = []
    filled = PART_BYTES
    for reading in readings:
        size = PART_BYTES if reading.file.remote else reading.file.size or 0
        if filled + size > PART_BYTES or not joined:
            joined.append([])
            filled = 0
        joined[-1].append(reading)
        filled += size
    return joined
