"""Reads Parquet and Arrow files. From a Parquet file, only the needed columns and row groups are read.

Arrow's own threads are never used: they would call back into Python, which can hang the process as it exits. pyarrow is
imported inside the functions, since most runs never need it.
"""

import bisect
import io
import itertools
import re
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from jaxlm.data.readers.columns import (
    ATTENTION_MASK,
    LABEL_NAMES,
    Columns,
    choose_column,
    is_id_column_name,
    list_fallback_columns,
    make_id_row,
    normalize_name,
)
from jaxlm.data.readers.files import DataFile, RemoteFile, require_within_unpack_limit
from jaxlm.errors import UserError

if TYPE_CHECKING:
    import pyarrow

_MAX_BATCH_ROWS = 256
_MAX_BATCH_BYTES = 2**30

_ColumnChooser = Callable[["pyarrow.Schema"], list[str]]


def values(file: DataFile, column: str | None, first: int = 1, last: int | None = None) -> Iterator[tuple[int, Any]]:
    """Yields each row's number, from 1, and its text or `IdRow`: from row `first`, and at least up to row `last`."""
    if file.section:
        first = max(first, file.section.start)
        last = min(last or file.section.stop, file.section.stop - 1)
    for batch_start, batch in _read_batches(file, lambda schema: _choose_columns(schema, column, file), first, last):
        start = max(batch_start, first)
        yield from enumerate(_extract_values(batch[start - batch_start :]), start)


def records(file: DataFile) -> Iterator[tuple[int, Any]]:
    """Yields each row's number, from 1, and a dict of all its columns."""
    for start, batch in _read_batches(file, lambda schema: schema.names):
        yield from enumerate(batch.to_pylist(), start)


def split_into_row_ranges(file: DataFile, size: int) -> list[range]:
    """Divides a local Parquet file's rows into ranges of whole row groups, each unpacking to about `size` bytes."""
    import pyarrow.parquet

    try:
        metadata = pyarrow.parquet.read_metadata(file.location)
    except pyarrow.ArrowException:  # the file is gzipped or damaged, and reading it will show which
        return []
    ranges = []
    start = 1
    stop = 1
    byte_count = 0
    for index in range(metadata.num_row_groups):
        group = metadata.row_group(index)
        stop += group.num_rows
        byte_count += group.total_byte_size
        if byte_count >= size or stop > metadata.num_rows:
            ranges.append(range(start, stop))
            start = stop
            byte_count = 0
    return [rows for rows in ranges if rows]


def _choose_columns(schema: "pyarrow.Schema", wanted: str | None, file: DataFile) -> list[str]:
    """Returns the text column followed by its fallbacks, or the id column followed by its mask and labels."""
    string_columns = [field.name for field in schema if str(field.type) in ("string", "large_string", "string_view")]
    id_columns = [field.name for field in schema if _is_list_of_integers(field)]
    column = choose_column(Columns(schema.names, string_columns, id_columns), wanted, file)
    if column in id_columns or is_id_column_name(column):
        masks = [name for name in schema.names if normalize_name(name) in (ATTENTION_MASK, *LABEL_NAMES)]
        return [column, *(name for name in masks if name != column)]
    if file.remote:  # a fallback column could double the download
        return [column]
    return [column, *list_fallback_columns(string_columns, column, wanted)]


def _extract_values(batch: "pyarrow.RecordBatch") -> list[Any]:
    """Returns the text or the `IdRow` of each row. The batch has the columns that `_choose_columns` gives."""
    field = batch.schema[0]
    if _is_list_of_integers(field) or is_id_column_name(field.name):
        return [make_id_row(record, field.name) for record in batch.to_pylist()]
    texts = batch.column(0).to_pylist()
    for fallback in batch.columns[1:]:
        if None in texts:
            texts = [fallback[row].as_py() if text is None else text for row, text in enumerate(texts)]
    return texts


def _is_list_of_integers(field: "pyarrow.Field") -> bool:
    """Matches types such as `list<item: int32>` and `fixed_size_list<item: uint16 not null>[512]`."""
    return re.fullmatch(r"\w*list\w*<\w+: u?int\d+( not null)?>(\[\d+\])?", str(field.type)) is not None


def _read_batches(
    file: DataFile, choose_columns: _ColumnChooser, first: int = 1, last: int | None = None
) -> Iterator[tuple[int, "pyarrow.RecordBatch"]]:
    """Yields the number of each batch's first row, and the batch."""
    import pyarrow

    with file.open() as stream:
        try:
            if file.format == "parquet":
                start, batches = _open_parquet(file, stream, choose_columns, first, last)
            else:
                start = 1
                batches = _open_arrow(stream, choose_columns)
            for batch in batches:
                batch.validate(full=True)  # checks that its strings are UTF-8
                yield start, batch
                start += len(batch)
        except (pyarrow.ArrowException, UnicodeDecodeError) as error:
            raise UserError(f"{file.location} is damaged or is not {file.format}: {error}") from error


def _open_parquet(
    file: DataFile, stream: Any, choose_columns: _ColumnChooser, first: int, last: int | None
) -> tuple[int, Iterator["pyarrow.RecordBatch"]]:
    """Opens the row groups that hold rows `first` to `last`. Returns their first row's number, and their batches."""
    import pyarrow.parquet

    table = pyarrow.parquet.ParquetFile(_make_seekable(stream), buffer_size=2**22, pre_buffer=False)
    columns = choose_columns(table.schema_arrow)
    groups = [table.metadata.row_group(index) for index in range(table.num_row_groups)]
    group_starts = list(itertools.accumulate((group.num_rows for group in groups), initial=1))
    first_group = bisect.bisect_right(group_starts, max(first, 1)) - 1
    stop_group = min(bisect.bisect_right(group_starts, last or group_starts[-1]), len(groups))
    if first_group >= stop_group:
        return group_starts[first_group], iter(())

    # Parquet stores a nested column as several leaves, with paths such as `messages.list.element.role`.
    paths = [leaf.path for leaf in table.schema]
    leaves = [leaf for leaf, path in enumerate(paths) if path in columns or path.partition(".")[0] in columns]
    column_chunks = []
    for group in groups[first_group:stop_group]:
        column_chunks += [group.column(leaf) for leaf in leaves]
    for chunk in column_chunks:
        require_within_unpack_limit(chunk.total_uncompressed_size, chunk.total_compressed_size, file.location)
    if isinstance(stream, RemoteFile):
        stream.plan_reads(_byte_range(chunk) for chunk in column_chunks)

    # With dictionary encoding, a long text is stored once but may appear in every row of a batch.
    longest = max((chunk.total_uncompressed_size for chunk in column_chunks if chunk.has_dictionary_page), default=1)
    batch_rows = max(min(_MAX_BATCH_BYTES // max(longest, 1), _MAX_BATCH_ROWS), 1)
    batches = table.iter_batches(batch_rows, list(range(first_group, stop_group)), columns, use_threads=False)
    return group_starts[first_group], (batch.select(columns) for batch in batches)


def _byte_range(chunk: "pyarrow.parquet.ColumnChunkMetaData") -> range:
    start = chunk.data_page_offset
    if chunk.dictionary_page_offset:
        start = min(start, chunk.dictionary_page_offset)
    return range(start, start + chunk.total_compressed_size)


def _open_arrow(stream: Any, choose_columns: _ColumnChooser) -> Iterator["pyarrow.RecordBatch"]:
    """Opens either of Arrow's two layouts: the file format (Feather), or the stream format that `datasets` writes."""
    import pyarrow

    options = pyarrow.ipc.IpcReadOptions(use_threads=False)
    if stream.peek(6).startswith(b"ARROW1"):
        reader = pyarrow.ipc.open_file(_make_seekable(stream), options=options)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    else:
        reader = pyarrow.ipc.open_stream(stream, options=options)
        batches = reader
    columns = choose_columns(reader.schema)
    return (batch.select(columns) for batch in batches)


def _make_seekable(stream: Any) -> Any:
    """Parquet and Feather keep their index at the end, so a gzipped file has to be unpacked into memory."""
    return stream if stream.seekable() else io.BytesIO(stream.read())
