"""The text values in Parquet and Arrow files. From Parquet, only the text column is read."""

import io
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from jaxlm.data.readers.columns import text_column
from jaxlm.data.readers.files import DataFile
from jaxlm.errors import UserError

if TYPE_CHECKING:
    import pyarrow


def values(file: DataFile, column: str | None) -> Iterator[tuple[int, Any]]:
    """Each row's number, and what it has in the text column."""
    batches = _batches(file, lambda schema: [_column(schema, column, file)])
    return enumerate((value for batch in batches for value in batch.column(0).to_pylist()), start=1)


def records(file: DataFile) -> Iterator[tuple[int, Any]]:
    return enumerate(
        (row for batch in _batches(file, lambda schema: schema.names) for row in batch.to_pylist()), start=1
    )


def _batches(file: DataFile, choose: Callable[["pyarrow.Schema"], list[str]]) -> Iterator["pyarrow.RecordBatch"]:
    import pyarrow  # late, as most runs never need it
    import pyarrow.parquet

    with file.open() as stream:
        try:
            # No threads of Arrow's own: they would call back into Python, and can hang the process as it exits.
            if file.format == "parquet":
                table = pyarrow.parquet.ParquetFile(_seekable(stream), buffer_size=2**22, pre_buffer=False)
                columns = choose(table.schema_arrow)
                batches = table.iter_batches(256, columns=columns, use_threads=False)
            else:
                options = pyarrow.ipc.IpcReadOptions(use_threads=False)
                if stream.peek(6)[:6] == b"ARROW1":
                    reader = pyarrow.ipc.open_file(_seekable(stream), options=options)
                    batches = map(reader.get_batch, range(reader.num_record_batches))
                else:
                    batches = reader = pyarrow.ipc.open_stream(stream, options=options)
                columns = choose(reader.schema)
            for batch in batches:
                chosen = batch.select(columns)
                chosen.validate(full=True)  # which checks that its text is UTF-8
                yield chosen
        except (pyarrow.ArrowException, UnicodeDecodeError) as error:
            raise UserError(f"{file.location} is damaged or is not {file.format}: {error}") from error


def _seekable(stream: Any) -> Any:
    """These formats are read from their end, so a compressed one has to be unpacked whole."""
    return stream if isinstance(stream, io.BufferedReader) and stream.seekable() else io.BytesIO(stream.read())


def _column(schema: "pyarrow.Schema", wanted: str | None, file: DataFile) -> str:
    textual = [field.name for field in schema if str(field.type) in ("string", "large_string", "string_view")]
    return text_column(schema.names, textual, wanted, file.location)
