"""Finds the column that holds the text."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from jaxlm.errors import UserError

_ROWS_TO_FIND_COLUMN = 100
_USUAL_NAMES = ("content", "document", "body", "article", "story", "sentence", "raw_content", "markdown", "code")


def plain(name: str) -> str:
    """A column's name without the differences that people don't mean."""
    return name.strip().casefold()


def named_column(names: Sequence[str], wanted: str | None) -> str | None:
    """The column that was asked for or, if none was, the one whose name shows that it is the text."""
    if wanted in names:
        return wanted
    for candidates in [(plain(wanted),)] if wanted else [("text",), _USUAL_NAMES]:
        matches = [name for name in names if plain(name) in candidates]
        if len({plain(name) for name in matches}) == 1:
            return matches[0]
    return None


def text_values(found: Iterator[tuple[int, object]], column: str | None, place: str) -> Iterator[tuple[int, Any]]:
    """Each record's number, and what it has in the text column. A bare string is its own text."""
    head = list(itertools.islice(found, _ROWS_TO_FIND_COLUMN))
    objects = [record for _, record in head if isinstance(record, dict) and record]
    if objects:
        names = list(dict.fromkeys(key for record in objects for key in record))
        textual = [name for name in names if any(isinstance(record.get(name), str) for record in objects)]
        column = text_column(names, textual, column, place)
    column = column or "text"
    for number, record in itertools.chain(head, found):
        if not isinstance(record, dict):
            yield number, record
        elif column in record:
            yield number, record[column]
        else:
            yield number, next((value for key, value in record.items() if plain(key) == plain(column)), None)


def text_column(names: Sequence[str], textual: Sequence[str], wanted: str | None, place: str) -> str:
    """Chooses among `names`, of which `textual` hold strings: by its name, or as the only such column."""
    if found := named_column(names, wanted):
        return found
    if wanted is None and len(textual) == 1:
        return textual[0]
    problem = f"has no column {wanted!r}" if wanted else "has no obvious text column"
    listed = ", ".join(repr(name[:40]) for name in names[:30])
    raise UserError(f"{place} {problem}. Its columns: {listed}. Choose one with --data.column.")
