"""The text values in Parquet files. Only the text column is read."""

from collections.abc import Iterator
from typing import Any

from jaxlm.data.columns import text_column
from jaxlm.data.files import DataFile
from jaxlm.errors import UserError


def values(file: DataFile, column: str | None) -> Iterator[tuple[int, Any]]:
    """Each row's number, and what it has in the text column."""
    import pyarrow  # late, as most runs never need it
    import pyarrow.parquet

    with file.open() as stream:
        try:
            table = pyarrow.parquet.ParquetFile(stream, buffer_size=2**22, pre_buffer=False)
            column = _column(table.schema_arrow, column, file)
            # Arrow's own threads would call back into Python, and can hang the process as it exits.
            batches = table.iter_batches(256, columns=[column], use_threads=False)
            yield from enumerate((value for batch in batches for value in batch.column(column).to_pylist()), start=1)
        except (pyarrow.ArrowException, UnicodeDecodeError) as error:
            raise UserError(f"{file.location} is damaged or is not {file.format}: {error}") from error


def _column(schema: Any, wanted: str | None, file: DataFile) -> str:
    textual = [field.name for field in schema if str(field.type) in ("string", "large_string", "string_view")]
    return text_column(schema.names, textual, wanted, file.location)
