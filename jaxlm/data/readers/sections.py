"""Cuts a large local file into sections that can be read in any order: JSON Lines, plain text and Parquet."""

import dataclasses
import re

from jaxlm.data.readers import arrow_files
from jaxlm.data.readers.documents import Reading
from jaxlm.data.readers.end_tokens import END_OF_TEXT_SPELLINGS
from jaxlm.data.readers.files import Section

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
