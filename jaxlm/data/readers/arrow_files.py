"""The text values in Parquet and Arrow files. From Parquet, only the text column is read."""

import bisect
import io
import itertools
import re
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from jaxlm.data.readers.columns import (
    LABELS,
    MASK,
    Columns,
    choose_column,
    is_named_for_ids,
    list_other_texts,
    make_id_row,
    plain,
)
from jaxlm.data.readers.files import DataFile, RemoteFile, require_plausible
from jaxlm.errors import UserError

if TYPE_CHECKING:
    import pyarrow

_BATCH_ROWS = 256
_BATCH_BYTES = 2**30

Choose = Callable[["pyarrow.Schema"], list[str]]
Batches = Iterator[tuple[int, "pyarrow.RecordBatch"]]
"""Each with the number of its first row."""


def values(file: DataFile, column: str | None, first: int = 1, last: int | None = None) -> Iterator[tuple[int, Any]]:
    """Each row's number, and what it has in the text column. Row groups outside `first` to `last` are not read."""
    if file.section:
        first, last = max(first, file.section.start), min(last or file.section.stop, file.section.stop - 1)
    for start, batch in _batches(file, lambda schema: _choose_columns(schema, column, file), first, last):
        batch, chosen = batch[max(first - start, 0) :], batch.schema[0]
        if _is_of_ids(chosen) or is_named_for_ids(chosen.name, file):
            found = [make_id_row(record, chosen.name) for record in batch.to_pylist()]
        else:
            found = batch.column(0).to_pylist()
            for other in batch.columns[1:] if None in found else ():
                found = [other[row].as_py() if text is None else text for row, text in enumerate(found)]
        yield from enumerate(found, max(start, first))


def group_rows(file: DataFile, size: int) -> list[range]:
    """The numbers of a Parquet file's rows, in runs of whole row groups that unpack to about `size` bytes."""
    import pyarrow.parquet

    try:
        metadata = pyarrow.parquet.read_metadata(file.location)
    except pyarrow.ArrowException:  # it is compressed as a whole or damaged, and its reader will tell which
        return []
    runs: list[range] = []
    start, stop, filled = 1, 1, 0
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        stop, filled = stop + group.num_rows, filled + group.total_byte_size
        if filled >= size or stop > metadata.num_rows:
            runs.append(range(start, stop))
            start, filled = stop, 0
    return [rows for rows in runs if rows]


def records(file: DataFile) -> Iterator[tuple[int, Any]]:
    for start, batch in _batches(file, lambda schema: schema.names):
        yield from enumerate(batch.to_pylist(), start)


def _batches(file: DataFile, choose: Choose, first: int = 1, last: int | None = None) -> Batches:
    """No threads of Arrow's own are used: they would call back into Python, and can hang the process as it exits."""
    import pyarrow  # late, as most runs never need it

    with file.open() as stream:
        try:
            is_parquet = file.format == "parquet"
            start, batches = (
                _open_parquet(file, stream, choose, first, last) if is_parquet else (1, _arrow(stream, choose))
            )
            for batch in batches:
                batch.validate(full=True)  # which checks that its text is UTF-8
                yield start, batch
                start += len(batch)
        except (pyarrow.ArrowException, UnicodeDecodeError) as error:
            raise UserError(f"{file.location} is damaged or is not {file.format}: {error}") from error


def _open_parquet(
    file: DataFile, stream: Any, choose: Choose, first: int, last: int | None
) -> tuple[int, Iterator["pyarrow.RecordBatch"]]:
    """The batches from the row group that holds row `first`, and the number of the row with which they begin."""
    import pyarrow.parquet

    table = pyarrow.parquet.ParquetFile(_seekable(stream), buffer_size=2**22, pre_buffer=False)
    columns = choose(table.schema_arrow)
    groups = [table.metadata.row_group(index) for index in range(table.num_row_groups)]
    starts = list(itertools.accumulate((group.num_rows for group in groups), initial=1))
    begin = bisect.bisect_right(starts, max(first, 1)) - 1
    wanted = range(begin, min(bisect.bisect_right(starts, last or starts[-1]), len(groups)))

    paths = enumerate(column.path for column in table.schema)
    leaves = [leaf for leaf, path in paths if path in columns or path.partition(".")[0] in columns]
    stored = [groups[index].column(leaf) for index in wanted for leaf in leaves]
    for one in stored:
        require_plausible(one.total_uncompressed_size, one.total_compressed_size, file.location)
    if isinstance(stream, RemoteFile):
        offsets = (min(one.dictionary_page_offset or one.data_page_offset, one.data_page_offset) for one in stored)
        stream.expect(range(at, at + one.total_compressed_size) for at, one in zip(offsets, stored, strict=True))
    # One long text may be stored once, and stand in every row.
    longest = max((one.total_uncompressed_size for one in stored if one.has_dictionary_page), default=1)
    rows = max(min(_BATCH_BYTES // max(longest, 1), _BATCH_ROWS), 1)
    batches = table.iter_batches(rows, list(wanted), columns, use_threads=False) if wanted else ()
    return starts[begin], (batch.select(columns) for batch in batches)


def _arrow(stream: Any, choose: Choose) -> Iterator["pyarrow.RecordBatch"]:
    import pyarrow

    options = pyarrow.ipc.IpcReadOptions(use_threads=False)
    if stream.peek(6)[:6] == b"ARROW1":
        reader = pyarrow.ipc.open_file(_seekable(stream), options=options)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    else:
        batches = reader = pyarrow.ipc.open_stream(stream, options=options)
    columns = choose(reader.schema)
    return (batch.select(columns) for batch in batches)


def _seekable(stream: Any) -> Any:
    """These formats are read from their end, so a compressed one has to be unpacked whole."""
    return stream if stream.seekable() else io.BytesIO(stream.read())


def _choose_columns(schema: "pyarrow.Schema", wanted: str | None, file: DataFile) -> list[str]:
    """That of the text and any that stand in for it, or that of the ids with their mask and labels."""
    textual = [field.name for field in schema if str(field.type) in ("string", "large_string", "string_view")]
    of_ids = [field.name for field in schema if _is_of_ids(field)]
    chosen = choose_column(Columns(schema.names, textual, of_ids), wanted, file)
    if chosen in of_ids or is_named_for_ids(chosen, file):
        return [chosen, *(name for name in schema.names if plain(name) in (MASK, *LABELS) and name != chosen)]
    return [chosen] if file.remote else [chosen, *list_other_texts(textual, chosen, wanted, file)]


def _is_of_ids(field: "pyarrow.Field") -> bool:
    return re.fullmatch(r"\w*list\w*<\w+: u?int\d+( not null)?>(\[\d+\])?", str(field.type)) is not None
