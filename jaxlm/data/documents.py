"""Any data file as a series of documents."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from jaxlm.data import arrow_files, json_files, text
from jaxlm.data.files import DataFile
from jaxlm.errors import UserError

log = logging.getLogger(__name__)

Document = Iterable[str]
"""A text, in blocks of any length."""


@dataclass(frozen=True)
class Reading:
    """A file, and the settings that decide which documents it gives."""

    file: DataFile
    column: str | None = None
    split: str = "file"
    encoding: str | None = None

    def documents(self) -> Iterator[Document]:
        match self.file.format:
            case "json" | "jsonl":
                return self._texts(json_files.values(self.file, self.column, self.encoding), "line")
            case "parquet":
                return self._texts(arrow_files.values(self.file, self.column), "row")
            case _:
                return text.documents(self.file, self.split, self.encoding)

    def _texts(self, values: Iterator[tuple[int, Any]], unit: str) -> Iterator[Document]:
        empty, first_empty = 0, 0
        for number, value in values:
            place = f"{self.file.location}, {unit} {number}"
            if value is None or value != value or (isinstance(value, str) and not value.strip()):  # NaN is pandas' null
                empty, first_empty = empty + 1, first_empty or number
                continue
            if not isinstance(value, str):
                raise UserError(f"{place}: expected text, not {value!r:.60}. Repair it, or choose with --data.column.")
            text.require_within_limit(len(value), place)
            try:
                value.encode()
            except UnicodeEncodeError as error:
                raise UserError(f"{place}: {value[error.start]!r} is half of a surrogate pair. Remove it.") from None
            yield (value,)
        if empty:
            log.warning(
                "%s: skipped %d record(s) with no text, the first at %s %d.",
                self.file.location,
                empty,
                unit,
                first_empty,
            )
