"""The text values in CSV and TSV files, as spreadsheets and scripts write them."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from jaxlm.data.readers import text
from jaxlm.data.readers.columns import (
    Columns,
    choose_column,
    is_named_for_ids,
    list_other_texts,
    make_id_row,
    named_column,
    plain,
    warn_of_unused,
)
from jaxlm.data.readers.files import DataFile
from jaxlm.errors import UserError

_LINES_TO_FIND_LAYOUT = 200
_MOST_TITLE_ROWS = 20
_WORDS_IN_A_NAME = 4

Wanted = str | tuple[str, ...] | None
"""The text's column, or several names of which the header has one."""


class _Layout(NamedTuple):
    delimiter: str
    quoted: bool
    skip: int
    """Lines up to and including the header."""
    width: int
    column: int
    names: list[str] | None


def values(file: DataFile, column: str | None, encoding: str | None) -> Iterator[tuple[int, Any]]:
    """Each row's first line, and what it has in the text column."""
    for index, (line, row, layout) in enumerate(_rows(file, column, encoding, keeps_spaces=file.rules >= 3)):
        names, cell = layout.names, row[layout.column]
        if not names:
            yield line, cell
            continue
        chosen = names[layout.column]
        if not index:
            warn_of_unused(Columns(names, (), [name for name in names if is_named_for_ids(name, file)]), chosen, column)
        if is_named_for_ids(chosen, file):
            cell = make_id_row(dict(zip(names, row, strict=False)), chosen)
        elif not cell:
            others = (row[names.index(name)] for name in list_other_texts(names, chosen, column, file))
            cell = next(filter(None, others), cell)
        yield line, cell


def records(file: DataFile, column: Wanted, encoding: str | None) -> Iterator[tuple[int, Any]]:
    """Each row's first line, and its cells: by name, or else by number from 1."""
    for line, row, layout in _rows(file, column, encoding, keeps_spaces=not file.as_first_release):
        names = layout.names or [str(number + 1) for number in range(max(_count_cells(row), 2))]
        record: dict[str, Any] = {}
        for name, cell in zip(map(str.strip, names), row, strict=False):
            record[f"{name} (second)" if name and name in record and not file.as_first_release else name] = cell
        record.pop("", None)
        yield line, record


def _rows(
    file: DataFile, column: Wanted, encoding: str | None, keeps_spaces: bool = False
) -> Iterator[tuple[int, list[Any], _Layout]]:
    """`keeps_spaces`: those that begin a cell, unless the file has one after every delimiter."""
    csv.field_size_limit(max(csv.field_size_limit(), text.RECORD_LIMIT))
    lines = (line + "\n" for _, line in text.lines(file, encoding))
    head = list(itertools.islice(lines, _LINES_TO_FIND_LAYOUT))
    if not "".join(head).strip():
        return
    layout = _layout(file, head, column)
    rest = itertools.chain(head[layout.skip :], lines)
    if layout.names:
        keeps_spaces = keeps_spaces and f"{layout.delimiter} " not in head[layout.skip - 1]
    else:
        later_cells = [cell for row in _reader(head, layout.delimiter, strips=False) for cell in row[1:2]]
        keeps_spaces = keeps_spaces and file.rules >= 3 and not all(cell.startswith(" ") for cell in later_cells)
    reader = _reader(rest, layout.delimiter, layout.quoted, strict=True, strips=not keeps_spaces)
    line = layout.skip + 1
    try:
        for row in reader:
            if any(cell.strip() for cell in row[layout.width :]):
                raise UserError(
                    f"{file.location}, line {line}: {len(row)} fields in a table of {layout.width}. "
                    f"Put a text that holds {layout.delimiter!r} in double quotes."
                )
            if any(cell.strip() for cell in row):
                yield line, row + [None] * (layout.width - len(row)), layout
            line = layout.skip + reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{file.location}, line {line}: {error}. Check that row's quotes, and that it is within the limit of "
            f"{text.RECORD_LIMIT:,} characters."
        ) from None


def _reader(
    lines: Iterable[str], delimiter: str, quoted: bool = True, strict: bool = False, strips: bool = True
) -> Any:
    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    strips = strips and delimiter != "\t"
    return csv.reader(lines, delimiter=delimiter, quoting=quoting, strict=strict, skipinitialspace=strips)


def _layout(file: DataFile, head: list[str], wanted: Wanted) -> _Layout:
    delimiters = "\t,;|" if file.format == "tsv" else ",;\t|"
    # A header is an early line with a cell that names the text. Title rows are narrower, so the widest wins.
    headers = []
    for (index, line), delimiter in itertools.product(enumerate(head[:_MOST_TITLE_ROWS]), delimiters):
        cells = next(_reader([line], delimiter))
        name = _find_name(cells, wanted) or next((x for x in cells if not wanted and is_named_for_ids(x, file)), None)
        if name and (file.as_first_release or not _is_data(head, index, delimiter, name, wanted)):
            layout = _Layout(
                delimiter, _is_quoted(head[index:], delimiter), index + 1, len(cells), cells.index(name), cells
            )
            headers.append((sum(map(bool, cells)) if file.as_first_release else _count_cells(cells), layout))
    if headers:
        return max(headers, key=lambda entry: entry[0])[1]

    tables = {delimiter: _table(head, delimiter) for delimiter in delimiters}
    delimiter = max(delimiters, key=lambda delimiter: len(tables[delimiter]))
    rows = tables[delimiter] or [(0, [head[0].strip()])]
    (start, first), width = rows[0], len(rows[0][1])
    numeric = [all(_is_number(row[n]) for _, row in rows[1:]) for n in range(width)]
    # Over a column of numbers, a word shows a header and a number shows that there is none.
    has_header = any(numeric[n] and not _is_number(first[n]) for n in range(width))
    if isinstance(wanted, tuple):  # the reader of its records will say what the first row lacks
        column, has_header = 0, True
    elif wanted and wanted.isdecimal() and 1 <= int(wanted) <= width:
        column = int(wanted) - 1
    else:
        textual = [cell for n, cell in enumerate(first) if not numeric[n]] if any(numeric) else []
        column = first.index(choose_column(Columns(first, textual), wanted, file))
    return _Layout(
        delimiter, _is_quoted(head, delimiter), start + has_header, width, column, first if has_header else None
    )


def _find_name(cells: list[str], wanted: Wanted) -> str | None:
    if isinstance(wanted, tuple):
        return next(filter(None, (named_column(cells, name) for name in wanted)), None)
    return None if wanted and wanted.isdecimal() else named_column(cells, wanted)


def _is_data(head: list[str], index: int, delimiter: str, name: str, wanted: Wanted) -> bool:
    """Whether a line that has a column's name in it is a row after all, such as one whose kind is `code`."""
    rows: list[list[str]] = [next(_reader([line], delimiter), []) for line in head]
    cells, column = rows[index], rows[index].index(name)
    follows_a_row = any(_count_cells(row) >= _count_cells(cells) > 1 for row in rows[:index])
    recurs = any(row[column : column + 1] == [name] and row != cells for row in rows)
    has_values = any(cell and (_is_number(cell) or len(cell.split()) > _WORDS_IN_A_NAME) for cell in cells)
    is_sure_name = wanted is not None or plain(name) == "text"
    return follows_a_row + recurs + has_values > 1 or (follows_a_row and not is_sure_name)


def _count_cells(cells: list[str]) -> int:
    """Up to the last that is filled."""
    return max((number for number, cell in enumerate(cells, start=1) if cell and cell.strip()), default=0)


def _table(head: list[str], delimiter: str) -> list[tuple[int, list[str]]]:
    """The rows of the commonest width above one, each with the count of lines before it."""
    reader, start = _reader(head, delimiter, _is_quoted(head, delimiter)), 0
    by_width: dict[int, list[tuple[int, list[str]]]] = {}
    for row in reader:
        if len(row) > 1 and any(row):
            by_width.setdefault(len(row), []).append((start, row))
        start = reader.line_num
    return max(by_width.values(), key=len, default=[])


def _is_quoted(head: list[str], delimiter: str) -> bool:
    """Spreadsheets quote a TSV like a CSV. Most scripts don't, and then a quotation mark is only text."""
    try:
        list(_reader(head, delimiter, strict=True))
    except csv.Error as error:
        return delimiter != "\t" or (
            "end of data" in str(error) and len(head) >= _LINES_TO_FIND_LAYOUT - _MOST_TITLE_ROWS
        )
    return True


def _is_number(cell: str) -> bool:
    return re.fullmatch(r"[-+]?[\d.,]*((?<=\d)[eE][-+]?\d+)?", cell.strip()) is not None
