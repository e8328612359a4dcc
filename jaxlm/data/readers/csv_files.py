"""Reads CSV and TSV files as spreadsheets and scripts write them.

The delimiter, the quoting and the header are detected from the first 200 lines. There may be title rows above the
header, or no header at all.
"""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from jaxlm.data.readers import text
from jaxlm.data.readers.columns import (
    Columns,
    choose_column,
    find_first_column,
    find_named_column,
    is_id_column_name,
    list_fallback_columns,
    make_id_row,
    normalize_name,
    warn_of_unused_columns,
)
from jaxlm.data.readers.files import DataFile
from jaxlm.errors import UserError

_LINES_TO_INSPECT = 200
_MAX_TITLE_ROWS = 20
_MAX_WORDS_IN_A_NAME = 4

HeaderHint = str | tuple[str, ...] | None
"""What to look for in a header: the text column's name or number, any of several names, or with None a usual name."""


class _Layout(NamedTuple):
    delimiter: str
    is_quoted: bool
    skipped_lines: int
    """The number of lines before the first row of data."""
    width: int
    text_column: int
    header: list[str] | None


def values(file: DataFile, column: str | None, encoding: str | None) -> Iterator[tuple[int, Any]]:
    """Yields the line on which each row begins, and the row's text or `IdRow`."""
    for index, (line, row, layout) in enumerate(_read_rows(file, column, encoding)):
        header = layout.header
        cell = row[layout.text_column]
        if not header:
            yield line, cell
            continue
        name = header[layout.text_column]
        if index == 0:
            id_columns = [other for other in header if is_id_column_name(other)]
            warn_of_unused_columns(Columns(header, (), id_columns), name, column)
        if is_id_column_name(name):
            cell = make_id_row(dict(zip(header, row, strict=False)), name)
        elif not cell:
            fallbacks = [row[header.index(other)] for other in list_fallback_columns(header, name, column)]
            cell = next(filter(None, fallbacks), cell)
        yield line, cell


def records(file: DataFile, hint: HeaderHint, encoding: str | None) -> Iterator[tuple[int, Any]]:
    """Yields the line on which each row begins, and a dict of its cells. With no header, the keys are "1", "2", ..."""
    for line, row, layout in _read_rows(file, hint, encoding):
        header = layout.header or [str(number + 1) for number in range(max(_count_cells(row), 2))]
        record: dict[str, Any] = {}
        for name, cell in zip(map(str.strip, header), row, strict=False):
            if name in record:
                record[f"{name} (second)"] = cell
            elif name:
                record[name] = cell
        yield line, record


def _read_rows(file: DataFile, hint: HeaderHint, encoding: str | None) -> Iterator[tuple[int, list[Any], _Layout]]:
    """Yields each row that is not blank, with its first line and the file's layout. Missing cells are None."""
    csv.field_size_limit(max(csv.field_size_limit(), text.RECORD_LIMIT))
    lines = (line + "\n" for _, line in text.lines(file, encoding))
    head = list(itertools.islice(lines, _LINES_TO_INSPECT))
    if not "".join(head).strip():
        return
    layout = _find_named_header(file, head, hint) or _guess_layout(file, head, hint)
    reader = _make_reader(
        itertools.chain(head[layout.skipped_lines :], lines),
        layout.delimiter,
        is_quoted=layout.is_quoted,
        strict=True,
        skip_spaces=_has_space_after_delimiters(head, layout),
    )
    line = layout.skipped_lines + 1
    try:
        for row in reader:
            if any(cell.strip() for cell in row[layout.width :]):
                raise UserError(
                    f"{file.location}, line {line}: {len(row)} fields in a table of {layout.width}. "
                    f"Put a text that contains {layout.delimiter!r} in double quotes."
                )
            if any(cell.strip() for cell in row):
                yield line, row + [None] * (layout.width - len(row)), layout
            line = layout.skipped_lines + reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{file.location}, line {line}: {error}. Check that row's quotes, and that it is within the limit of "
            f"{text.RECORD_LIMIT:,} characters."
        ) from None


def _make_reader(
    lines: Iterable[str], delimiter: str, *, is_quoted: bool = True, strict: bool = False, skip_spaces: bool = True
) -> Any:
    return csv.reader(
        lines,
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE,
        strict=strict,
        skipinitialspace=skip_spaces and delimiter != "\t",
    )


def _has_space_after_delimiters(head: list[str], layout: _Layout) -> bool:
    """Returns whether the file is written as `a, b, c`. If not, a cell's leading spaces are indentation, and stay."""
    if layout.header:
        return f"{layout.delimiter} " in head[layout.skipped_lines - 1]
    rows = _make_reader(head, layout.delimiter, skip_spaces=False)
    return all(row[1].startswith(" ") for row in rows if len(row) > 1)


def _list_delimiters(file: DataFile) -> str:
    """Returns the possible delimiters, the likeliest first."""
    return "\t,;|" if file.format == "tsv" else ",;\t|"


def _find_named_header(file: DataFile, head: list[str], hint: HeaderHint) -> _Layout | None:
    """Looks for an early line with a cell that names the text column. Title rows are narrower, so the widest wins."""
    best = None
    best_width = -1
    for index, line in enumerate(head[:_MAX_TITLE_ROWS]):
        for delimiter in _list_delimiters(file):
            cells = next(_make_reader([line], delimiter))
            name = _find_column_name(cells, hint)
            if not name or _count_cells(cells) <= best_width or _is_data_row(head, index, delimiter, name, hint):
                continue
            is_quoted = _is_quoted(head[index:], delimiter)
            best = _Layout(delimiter, is_quoted, index + 1, len(cells), cells.index(name), cells)
            best_width = _count_cells(cells)
    return best


def _find_column_name(cells: list[str], hint: HeaderHint) -> str | None:
    if not hint:
        return find_named_column(cells, None) or next(filter(is_id_column_name, cells), None)
    if isinstance(hint, tuple):
        return find_first_column(cells, hint)
    if hint.isdecimal():
        return None
    return find_named_column(cells, hint)


def _is_data_row(head: list[str], index: int, delimiter: str, name: str, hint: HeaderHint) -> bool:
    """Returns whether a line that contains a column's name is data after all, like a row whose `kind` is `code`."""
    rows: list[list[str]] = [next(_make_reader([line], delimiter), []) for line in head]
    cells = rows[index]
    column = cells.index(name)
    width = _count_cells(cells)
    follows_full_row = width > 1 and any(_count_cells(row) >= width for row in rows[:index])
    is_certain_name = hint is not None or normalize_name(name) == "text"
    if follows_full_row and not is_certain_name:
        return True
    name_recurs = any(row[column : column + 1] == [name] and row != cells for row in rows)
    has_values = any(_is_number(cell) or len(cell.split()) > _MAX_WORDS_IN_A_NAME for cell in cells if cell)
    signs_of_data = [follows_full_row, name_recurs, has_values]
    return signs_of_data.count(True) >= 2


def _guess_layout(file: DataFile, head: list[str], hint: HeaderHint) -> _Layout:
    """Infers the layout of a file in which no line names the text column, from the shape of its rows."""
    tables = {delimiter: _parse_regular_rows(head, delimiter) for delimiter in _list_delimiters(file)}
    delimiter = max(tables, key=lambda delimiter: len(tables[delimiter]))
    rows = tables[delimiter] or [(0, [head[0].strip()])]  # no delimiter occurs, so there is one column
    skipped_lines, first_row = rows[0]
    width = len(first_row)
    is_numeric = [all(_is_number(row[column]) for _, row in rows[1:]) for column in range(width)]
    # A word above a column of numbers shows a header, and a number there shows that there is none.
    has_header = any(is_numeric[column] and not _is_number(first_row[column]) for column in range(width))

    if isinstance(hint, tuple):  # the task that reads the records will say which columns it misses
        text_column = 0
        has_header = True
    elif hint and hint.isdecimal() and 1 <= int(hint) <= width:
        text_column = int(hint) - 1
    else:
        string_columns = []
        if any(is_numeric):
            string_columns = [cell for column, cell in enumerate(first_row) if not is_numeric[column]]
        text_column = first_row.index(choose_column(Columns(first_row, string_columns), hint, file))

    is_quoted = _is_quoted(head, delimiter)
    if has_header:
        return _Layout(delimiter, is_quoted, skipped_lines + 1, width, text_column, first_row)
    return _Layout(delimiter, is_quoted, skipped_lines, width, text_column, None)


def _parse_regular_rows(head: list[str], delimiter: str) -> list[tuple[int, list[str]]]:
    """Returns the rows that have the most common width above one, each after the number of lines before it."""
    reader = _make_reader(head, delimiter, is_quoted=_is_quoted(head, delimiter))
    rows_by_width: dict[int, list[tuple[int, list[str]]]] = {}
    lines_before = 0
    for row in reader:
        if len(row) > 1 and any(row):
            rows_by_width.setdefault(len(row), []).append((lines_before, row))
        lines_before = reader.line_num
    return max(rows_by_width.values(), key=len, default=[])


def _is_quoted(head: list[str], delimiter: str) -> bool:
    """Returns whether quotation marks enclose cells. They do in a CSV, but in a script's TSV they may be just text."""
    if delimiter != "\t":
        return True
    try:
        list(_make_reader(head, delimiter, strict=True))
    except csv.Error as error:
        # A quote that is still open at the end of `head` may close later, if the file goes on.
        return "end of data" in str(error) and len(head) >= _LINES_TO_INSPECT - _MAX_TITLE_ROWS
    return True


def _count_cells(cells: list[str]) -> int:
    """Returns the width of a row without the empty cells at its end."""
    return max((number for number, cell in enumerate(cells, start=1) if cell and cell.strip()), default=0)


def _is_number(cell: str) -> bool:
    """Accepts spellings such as `1,5`, `1.000,5` and `1E+00`, and also an empty cell."""
    return re.fullmatch(r"[-+]?[\d.,]*((?<=\d)[eE][-+]?\d+)?", cell.strip()) is not None
