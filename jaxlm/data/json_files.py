"""The text values in JSON Lines files."""

import itertools
import json
from collections.abc import Iterator
from typing import Any

from jaxlm.data import text
from jaxlm.data.columns import plain, text_column
from jaxlm.data.files import DataFile
from jaxlm.errors import UserError

_ROWS_TO_FIND_COLUMN = 100


def values(file: DataFile, column: str | None, encoding: str | None) -> Iterator[tuple[int, Any]]:
    """Each record's line, and what it has in the text column. A bare string is its own text."""
    records = _json_lines(file, encoding)
    head = list(itertools.islice(records, _ROWS_TO_FIND_COLUMN))
    objects = [record for _, record in head if isinstance(record, dict) and record]
    if objects:
        names = list(dict.fromkeys(key for record in objects for key in record))
        textual = [name for name in names if any(isinstance(record.get(name), str) for record in objects)]
        column = text_column(names, textual, column, file.location)
    column = column or "text"
    for line, record in itertools.chain(head, records):
        if not isinstance(record, dict):
            yield line, record
        elif column in record:
            yield line, record[column]
        else:
            yield line, next((value for key, value in record.items() if plain(key) == plain(column)), None)


def _json_lines(file: DataFile, encoding: str | None) -> Iterator[tuple[int, Any]]:
    decoder = json.JSONDecoder(strict=False)  # a raw tab in a string means a tab
    for number, line in text.lines(file, encoding):
        if line and not line.isspace():
            try:
                yield number, decoder.decode(line)
            except (ValueError, RecursionError) as error:
                raise _not_json(file, number, error) from None


def _not_json(file: DataFile, line: int, error: Exception) -> UserError:
    return UserError(
        f"{file.location}, line {line}: not valid JSON ({getattr(error, 'msg', error)}). Repair that line."
    )
