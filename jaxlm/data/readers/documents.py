"""Reads any data file as a series of documents. What counts as one document depends on the file's suffix:

- `.txt`, `.md`, `.rst`, or a file with an unknown suffix that is named directly: the whole file, unless `data.split` or
  `data.separator` divides it.
- `.jsonl`, `.ndjson`, `.json`: a record or a bare string. A `.json` file may hold an array, an object that wraps an
  array, or JSON Lines.
- `.csv`, `.tsv`: a row. The delimiter may be a comma, a semicolon, a tab or a bar, and title rows are skipped.
- `.parquet`, `.arrow`: a row.
- A table with `input_ids` and no text column: a row of ids. Its padding is removed by `attention_mask` or
  `data.pad_id`, and it gets an end token.

Any file may be compressed with gzip or zstd. Suffixes and column names may be in upper or lower case. A Git LFS pointer
is refused.

The text column is the one named `text`, or else the only one with another usual name such as `content`. Failing that,
it is the only column of strings, unless that is an id or the records are chats. If a record lacks the text column, the
other usual names are tried. Records with no text are skipped and counted.

A line, a row or a JSON value may have up to 67,108,864 characters. A text file that is read as one document has no
limit. Beyond 32 MB, a compressed file or a Parquet column may unpack to at most 250 times its size. Real text stays
below 10 times.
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
from jaxlm.errors import UserError, require_valid_unicode
from jaxlm.network import with_secrets
from jaxlm.tokenizer.base import Tokenizer

log = logging.getLogger(__name__)

Document = Iterable[str] | np.ndarray
"""Either a text, in blocks of any length, or an array of ids that needs no tokenizing."""

_NumberedValues = Iterator[tuple[int, object]]


@dataclass(frozen=True)
class Reading:
    """A file, together with the fields of `DataConfig` that decide which documents it gives."""

    file: DataFile
    column: str | None = None
    split: str = "file"
    encoding: str | None = None
    pad_id: int | None = None
    bin_dtype: str = "auto"
    separator: str | None = None
    listed_as: str = dataclasses.field(default="", compare=False)
    """The entry of `data.train` under which the file was found, such as a folder or a glob."""

    @property
    def cache_key(self) -> list[object]:
        """What identifies this file's tokens in the token cache. Checkpoints store its hash, so it must not change."""
        file = self.file
        settings = [self.column, self.split, self.encoding, self.pad_id, self.bin_dtype]
        if self.separator:
            settings.append(self.separator)
        if not file.policy.versions_cache_key:
            return [with_secrets(file.location), file.version, *settings]
        section = [file.section.start, file.section.stop] if file.section else None
        return [file.location, file.version, *settings, file.rules, section]

    @property
    def tokens_may_change(self) -> bool:
        """Whether a run may go on if the file gives other tokens than its catalog recorded."""
        return not self.file.policy.is_strict

    @property
    def is_seekable(self) -> bool:
        """Whether a late document can be reached without reading the earlier ones."""
        return self.file.format == "parquet"

    @property
    def is_arrow(self) -> bool:
        """Whether the records come from an Arrow table, where every object has a null for each key that it lacks."""
        return self.file.format in ("parquet", "arrow")

    @property
    def unit(self) -> str:
        """The word for a record's number in messages."""
        return "row" if self.is_arrow else "line"

    def documents(self, tokenizer: Tokenizer | None) -> Iterator[Document]:
        """Yields all documents. `tokenizer` is None when they are read to train one, and a file of ids is refused."""
        file = self.file
        if file.format in ID_FORMATS:
            tokenizer = token_files.require_tokenizer(tokenizer, file.location)
            return token_files.read_ids(file, tokenizer, self.pad_id, self.bin_dtype)
        match file.format:
            case "json" | "jsonl":
                values = json_files.values(file, self.column, self.encoding)
            case "csv" | "tsv":
                values = csv_files.values(file, self.column, self.encoding)
            case "parquet" | "arrow":
                values = arrow_files.values(file, self.column)
            case _:
                return text.documents(file, self.split, self.encoding, self.separator)
        return (document for _, document in self._convert_values(values, tokenizer))

    def numbered_documents(self, tokenizer: Tokenizer, first: int, last: int | None) -> Iterator[tuple[int, Document]]:
        """Yields the documents with their numbers, from number `first` and at least up to number `last`."""
        if self.is_seekable:
            return self._convert_values(arrow_files.values(self.file, self.column, first, last), tokenizer)
        return itertools.islice(enumerate(self.documents(tokenizer)), first, None)

    def records(self, header_hint: csv_files.HeaderHint) -> Iterator[tuple[int, Any]]:
        """Yields each record's line or row number, and the record with all its columns."""
        match self.file.format:
            case "json" | "jsonl":
                return json_files.records(self.file, self.encoding)
            case "csv" | "tsv":
                return csv_files.records(self.file, header_hint, self.encoding)
            case "parquet" | "arrow":
                return arrow_files.records(self.file)
        raise UserError(f"{self.file.location} has no columns. This task reads JSON, JSON Lines, CSV, TSV and Parquet.")

    def _convert_values(self, values: _NumberedValues, tokenizer: Tokenizer | None) -> Iterator[tuple[int, Document]]:
        """Turns the values of the chosen column into documents. Empty ones are skipped, and invalid ones refused."""
        empty_count = 0
        first_empty = 0
        padding_check = token_files.UnknownPaddingCheck(self.file, self.pad_id)
        unit = self.unit
        for number, value in values:
            place = f"{self.file.location}, {unit} {number}"
            if isinstance(value, IdRow):
                tokenizer = token_files.require_tokenizer(tokenizer, place)
                value = token_files.read_row(value, tokenizer, self.pad_id, file=self.file, place=place)
            if isinstance(value, np.ndarray):
                padding_check.add(value)
                yield number, value
            elif _is_empty(value):
                if empty_count == 0:
                    first_empty = number
                empty_count += 1
            elif isinstance(value, str):
                text.require_within_limit(len(value), place)
                require_valid_unicode(value, f"{place}: the text")
                yield number, (value,)
            else:
                raise UserError(
                    f"{place}: expected text, not {value!r:.60}. Repair it, or choose a column with --data.column."
                )
        padding_check.finish()
        if empty_count:
            message = "%s: skipped %d record(s) with no text, the first at %s %d."
            log.warning(message, self.file.location, empty_count, unit, first_empty)


def _is_empty(value: object) -> bool:
    if isinstance(value, str):
        return not value.strip()
    is_nan = value != value  # pandas writes NaN for a missing value
    return value is None or is_nan
