"""Reads data that is passed in Python: a list, a `datasets.Dataset` or a Grain source."""

import functools
import hashlib
import json
import os
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import numpy as np

from jaxlm.data.readers import token_files
from jaxlm.data.readers.columns import IdRow, text_values
from jaxlm.data.readers.csv_files import HeaderHint
from jaxlm.data.readers.documents import Document, Reading
from jaxlm.data.readers.files import FORMATS, DataFile
from jaxlm.errors import UserError, reason
from jaxlm.tokenizer.base import Tokenizer

OWN_DATA = "<data>"
"""The entry of `data.train` that stands for the data passed in Python."""

_ITEMS_PER_FETCH = 1024


@runtime_checkable
class Indexable(Protocol):
    """Anything that works like a map-style PyTorch `Dataset`."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


class Items:
    """Checks the user's data, and iterates over it. `name` is the argument that it was passed as, or its own name."""

    def __init__(self, data: Indexable, name: str = "data") -> None:
        if isinstance(data, str | bytes | Mapping) or not isinstance(data, Indexable):
            raise UserError(
                f"{name}= takes a sequence of texts, records or arrays of ids, and not a {type(data).__name__}. "
                "For a DatasetDict, give one split. A path or a stream goes in data.train or data.validation."
            )
        if not 0 < len(data) < sys.maxsize:
            raise UserError(f"{name}= is empty or endless. Give each item once: a run repeats them by itself.")
        self._data = data
        self.name = name
        self.entry = f"<{name}>"
        """What stands for this data in `data.train` or `data.validation`."""
        self.is_arrow = hasattr(data, "features")  # a `datasets.Dataset`

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        """Yields each index and its item. Any kind of mapping becomes a dict."""
        count = len(self._data)
        for first in range(0, count, _ITEMS_PER_FETCH):
            items = self._fetch(list(range(first, min(first + _ITEMS_PER_FETCH, count))))
            for index, item in enumerate(items, first):
                yield index, dict(item) if isinstance(item, Mapping) else item

    @functools.cached_property
    def file(self) -> DataFile:
        """A stand-in file whose version is a hash of all items, so that the cache and a resume notice any change."""
        digest = hashlib.sha256()
        for _, item in self:
            digest.update(json.dumps(item, default=_to_json).encode() + b"\n")
        return DataFile(self.name, f"{len(self._data)} items, sha256 {digest.hexdigest()[:32]}", content=b"")

    def _fetch(self, indices: list[int]) -> list[Any]:
        try:
            if hasattr(self._data, "__getitems__"):  # PyTorch's protocol for fetching many items at once
                return self._data.__getitems__(indices)
            return [self._data[index] for index in indices]
        except LookupError as error:
            raise UserError(
                f"{self.name}= has no item {reason(error)}. It must be indexed from 0, as a list is."
            ) from error


@dataclass(frozen=True, kw_only=True)
class ItemReading(Reading):
    """Reads `Items` as if they were the records of a file."""

    items: Items

    @property
    def unit(self) -> str:
        return "item"

    @property
    def is_arrow(self) -> bool:
        return self.items.is_arrow

    def records(self, header_hint: HeaderHint) -> Iterator[tuple[int, Any]]:
        return iter(self.items)

    def documents(self, tokenizer: Tokenizer | None) -> Iterator[Document]:
        values = text_values(iter(self.items), self.column, self.file)
        converted = (
            (index, _convert_ids(value, tokenizer, f"{self.items.name}, item {index}")) for index, value in values
        )
        return (document for _, document in self._convert_values(converted, tokenizer))


def is_in_memory(entry: str) -> bool:
    """Returns whether an entry of `data.train` or `data.validation` stands for data that is passed in Python."""
    return entry.startswith("<") and entry.endswith(">")


def holds_sources(data: object) -> bool:
    """Returns whether `data` names files or data sets, as opposed to holding records or texts itself.

    Strings are texts if some have white space, and most are neither a path that exists, a URL nor a data file's name.
    """
    if isinstance(data, str | os.PathLike):
        return True
    if not isinstance(data, list | tuple) or not all(isinstance(entry, str | os.PathLike) for entry in data):
        return False
    if not any(isinstance(entry, str) and len(entry.split()) > 1 for entry in data):
        return True
    return 2 * sum(map(_may_be_source, data)) >= len(data)


def _may_be_source(entry: str | os.PathLike[str]) -> bool:
    if not isinstance(entry, str) or os.path.exists(os.path.expanduser(entry)):  # noqa: PTH110, PTH111 - never raise
        return True
    is_remote = len(entry.split()) == 1 and ("://" in entry or entry.startswith("hf:"))
    return is_remote or entry.lower().endswith((*FORMATS, ".gz", ".zst", "/", "*"))


def _convert_ids(value: Any, tokenizer: Tokenizer | None, place: str) -> Any:
    """Turns a list or a tensor of ids into a NumPy array, and checks it. Any other value is returned unchanged."""
    is_array = hasattr(value, "__array__")
    if isinstance(value, str | IdRow) or not (is_array or isinstance(value, list | tuple)):
        return value
    if is_array or all(map(np.isscalar, value)):
        ids = np.asarray(value)
        if token_files.is_flat_integers(ids):
            token_files.require_in_vocabulary(ids, token_files.require_tokenizer(tokenizer, place), place)
            return ids
    raise UserError(f"{place}: expected a text, a record or a flat array of ids, not {value!r:.60}.")


def _to_json(value: object) -> Any:
    """Arrays are hashed by their values. Other objects, such as images, are never trained on, so their type will do."""
    return value.tolist() if hasattr(value, "tolist") else type(value).__name__
