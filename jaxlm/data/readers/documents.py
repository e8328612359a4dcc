"""Any data file as a series of documents.

- `.txt`, `.md`, `.rst`, or a named file with any other suffix: the whole file, or as `data.split` or `data.separator`
  say.
- `.jsonl`, `.ndjson`, `.json`: a record or a bare string. `.json` may hold an array, an object around one, or JSON
  Lines.
- `.csv`, `.tsv`: a row. Commas, semicolons, tabs and bars are told apart, and title rows are passed over.
- `.parquet`, `.arrow`: a row.
- A table with `input_ids` and no text column: a row, less its padding by `attention_mask` or `data.pad_id`, and with an
  end token.

Any may be compressed with gzip or zstd, and the letter case of suffixes and column names does not matter. The text
column is the one named `text`, or else the only one with a usual name, or else the only one that holds strings, unless
that is an id or the records are chats. A record that lacks it is read under another usual name, and one with no text
is skipped and counted. A Git LFS pointer is refused.

A line, row or JSON value may have 67,108,864 characters. A text file read as one document has no limit. Beyond 32 MB, a
compressed file or a Parquet column may unpack to 250 times its size; text does to under 10.
"""

import dataclasses
import itertools
import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxlm.data.readers import arrow_files, csv_files, json_files, text, token_files
from jaxlm.data.readers.columns import IdRow
from jaxlm.data.readers.files import ID_FORMATS, DataFile
from jaxlm.errors import UserError
from jaxlm.network import with_secrets
from jaxlm.tokenizer.base import Tokenizer

log = logging.getLogger(__name__)

Document = Iterable[str] | np.ndarray
"""A text in blocks of any length, or ids that need no tokenizing."""
_Values = Iterator[tuple[int, object]]
_COMPARED = 16  # ids, or blocks of text


@dataclass(frozen=True)
class Reading:
    """A file, and the settings that decide which documents it gives."""

    file: DataFile
    column: str | None = None
    split: str = "file"
    encoding: str | None = None
    pad_id: int | None = None
    bin_dtype: str = "auto"
    separator: str | None = None
    listed_as: str = dataclasses.field(default="", compare=False)
    """The entry of `data.train` that it was found under."""

    @property
    def key(self) -> list[object]:
        """By which the token cache knows it."""
        settings = [self.column, self.split, self.encoding, self.pad_id, self.bin_dtype]
        settings += filter(None, [self.separator])
        if self.file.rules < 3:
            return [with_secrets(self.file.location), self.file.version, *settings]
        section = self.file.section[:2] if self.file.section else None
        return [self.file.location, self.file.version, *settings, self.file.rules, section]

    @property
    def seeks(self) -> bool:
        """Whether a late document is reached without reading the earlier ones."""
        return self.file.format == "parquet"

    @property
    def pads_records(self) -> bool:
        """Whether an object in a record has a null for each key of the others."""
        return self.file.format in ("parquet", "arrow")

    def documents(self, tokenizer: Tokenizer | None) -> Iterator[Document]:
        """`tokenizer` is None while one is being trained."""
        if self.file.format in ID_FORMATS:
            tokenizer = token_files.require_tokenizer(tokenizer, self.file.location)
            return token_files.arrays(self.file, tokenizer, self.pad_id, self.bin_dtype)
        match self.file.format:
            case "json" | "jsonl":
                return self._check_texts(json_files.values(self.file, self.column, self.encoding), tokenizer)
            case "csv" | "tsv":
                return self._check_texts(csv_files.values(self.file, self.column, self.encoding), tokenizer)
            case "parquet" | "arrow":
                return self._check_texts(arrow_files.values(self.file, self.column), tokenizer)
        return text.documents(self.file, self.split, self.encoding, self.separator)

    def numbered_documents(self, tokenizer: Tokenizer, first: int, last: int | None) -> Iterator[tuple[int, Document]]:
        """From number `first`, and at least to `last`."""
        if self.seeks:
            return self._number_texts(arrow_files.values(self.file, self.column, first, last), tokenizer)
        return itertools.islice(enumerate(self.documents(tokenizer)), first, None)

    def differs_from_first_release(self, tokenizer: Tokenizer) -> bool:
        """Whether jaxlm 0.1 began the file with another document. A remote one is not fetched for this."""

        def read_start(rules: int) -> object:
            reading = dataclasses.replace(self, file=dataclasses.replace(self.file, rules=rules))
            try:
                return list(itertools.islice(next(reading.documents(tokenizer), ()), _COMPARED))
            except UserError:
                return None

        return not self.file.remote and read_start(1) != read_start(2)

    def records(self, csv_column: csv_files.Wanted) -> Iterator[tuple[int, Any]]:
        """Each record whole, with its number."""
        match self.file.format:
            case "json" | "jsonl":
                return json_files.records(self.file, self.encoding)
            case "csv" | "tsv":
                return csv_files.records(self.file, csv_column, self.encoding)
            case "parquet" | "arrow":
                return arrow_files.records(self.file)
        raise UserError(f"{self.file.location} has no columns. This task reads JSON, JSON Lines, CSV, TSV and Parquet.")

    @property
    def unit(self) -> str:
        """What its records are numbered by."""
        return "row" if self.file.format in ("parquet", "arrow") else "line"

    def _check_texts(self, values: _Values, tokenizer: Tokenizer | None) -> Iterator[Document]:
        return (document for _, document in self._number_texts(values, tokenizer))

    def _number_texts(self, values: _Values, tokenizer: Tokenizer | None) -> Iterator[tuple[int, Document]]:
        empty, first_empty = 0, 0
        filler = token_files.FillerCheck(self.file, self.pad_id)
        for number, value in values:
            place = f"{self.file.location}, {self.unit} {number}"
            if isinstance(value, IdRow):
                tokenizer = token_files.require_tokenizer(tokenizer, place)
                value = token_files.read_row(value, tokenizer, self.pad_id, self.file, place)
            if isinstance(value, np.ndarray):
                filler.add(value)
                yield number, value
                continue
            if value is None or value != value or (isinstance(value, str) and not value.strip()):  # NaN is pandas' null
                empty, first_empty = empty + 1, first_empty if empty else number
                continue
            if not isinstance(value, str):
                raise UserError(f"{place}: expected text, not {value!r:.60}. Repair it, or choose with --data.column.")
            text.require_within_limit(len(value), place)
            try:
                value.encode()
            except UnicodeEncodeError as error:
                raise UserError(f"{place}: {value[error.start]!r} is half of a surrogate pair. Remove it.") from None
            yield number, (value,)
        filler.finish()
        if empty:
            log.warning(
                "%s: skipped %d record(s) with no text, the first at %s %d.",
                self.file.location,
                empty,
                self.unit,
                first_empty,
            )
