"""Data that is passed in Python: a list, a `datasets.Dataset`, a Grain source or the like."""

import functools
import hashlib
import json
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import numpy as np

from jaxlm.data.readers import token_files
from jaxlm.data.readers.columns import IdRow, text_values
from jaxlm.data.readers.csv_files import Wanted
from jaxlm.data.readers.documents import Document, Reading
from jaxlm.data.readers.files import DataFile
from jaxlm.errors import UserError, reason
from jaxlm.tokenizer.base import Tokenizer

OWN_DATA = "<data>"
"""Stands for it in `data.train`."""
_BLOCK = 1024


@runtime_checkable
class Indexable(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


class Items:
    def __init__(self, data: Indexable) -> None:
        if isinstance(data, str | bytes | Mapping) or not isinstance(data, Indexable):
            raise UserError(
                f"data= takes a sequence of texts, records or arrays of ids, and not a {type(data).__name__}. "
                "Of a DatasetDict, give one split. A path or a stream goes in data.train."
            )
        if not 0 < len(data) < sys.maxsize:
            raise UserError("data= is empty or endless. Give each item once: a run repeats them by itself.")
        self._data, self.is_arrow = data, hasattr(data, "features")

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        """Each with its index, and with arrays as NumPy's."""
        data = self._data
        fetch_block = getattr(data, "__getitems__", lambda indices: [data[index] for index in indices])
        for first in range(0, len(data), _BLOCK):
            try:
                block = fetch_block(list(range(first, min(first + _BLOCK, len(data)))))
            except LookupError as error:
                raise UserError(
                    f"data= has no item {reason(error)}. It must be indexed from 0, as a list is."
                ) from error
            for index, item in enumerate(block, first):
                yield index, dict(item) if isinstance(item, Mapping) else item

    @functools.cached_property
    def file(self) -> DataFile:
        """Its version is a hash of every item, by which the token cache and a resume know it."""
        digest = hashlib.sha256()
        for _, item in self:
            digest.update(json.dumps(item, default=_as_json).encode() + b"\n")
        return DataFile("data", f"{len(self._data)} items, sha256 {digest.hexdigest()[:32]}", content=b"")


@dataclass(frozen=True, kw_only=True)
class ItemReading(Reading):
    items: Items

    @property
    def unit(self) -> str:
        return "item"

    @property
    def pads_records(self) -> bool:
        return self.items.is_arrow

    def records(self, csv_column: Wanted) -> Iterator[tuple[int, Any]]:
        return iter(self.items)

    def documents(self, tokenizer: Tokenizer | None) -> Iterator[Document]:
        def convert(index: int, value: Any) -> Any:
            if isinstance(value, str | IdRow) or not (isinstance(value, list | tuple) or hasattr(value, "__array__")):
                return value
            place = f"data, item {index}"
            ids = np.asarray(value) if hasattr(value, "__array__") or all(map(np.isscalar, value)) else None
            if ids is None or ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
                raise UserError(f"{place}: expected a text, a record or a flat array of ids, not {value!r:.60}.")
            token_files.require_in_vocabulary(ids, token_files.require_tokenizer(tokenizer, place), place)
            return ids

        values = text_values(iter(self.items), self.column, self.file)
        return self._check_texts(((index, convert(index, value)) for index, value in values), tokenizer)


def _as_json(value: object) -> Any:
    """What is neither text nor numbers, such as an image, plays no part."""
    return value.tolist() if hasattr(value, "tolist") else type(value).__name__
