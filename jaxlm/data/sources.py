"""Turns the entries of `data.train` and `data.validation`, such as `books/@3`, into named lists of files."""

import codecs
import collections
import dataclasses
import hashlib
import json
import logging
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from jaxlm.config import DataConfig
from jaxlm.data.builtin import builtin_jsonl
from jaxlm.data.chunks import Piece, pieces
from jaxlm.data.listing import choose_split, find_files, find_saved_data_set, list_hub_files
from jaxlm.data.order import SourceOrder
from jaxlm.data.policy import RULES, DataPolicy, policy_for
from jaxlm.data.readers.columns import is_metadata
from jaxlm.data.readers.documents import Reading
from jaxlm.data.readers.files import DataFile
from jaxlm.data.readers.items import ItemReading, Items, is_in_memory
from jaxlm.errors import UserError
from jaxlm.files import expand_home, json_bytes
from jaxlm.urls import hide_secrets

log = logging.getLogger(__name__)

Pins = dict[str, bytes]
"""The files of a run's `data/` folder, by name. They pin its sources, for example a Hub data set to one commit."""

_TRAINING_SPLITS = ("train",)
_VALIDATION_SPLITS = ("validation", "test", "train")  # in order of preference
_WEIGHT = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e-?\d{1,2})?")
SAMPLE_CHARACTERS = 2**25


@dataclass(frozen=True)
class Source:
    """Files that are shuffled together and share one weight, or that are scored together."""

    name: str
    readings: tuple[Reading, ...]
    weight: float | None = None
    is_data_set: bool = False
    """Whether the files are shards of one data set."""
    order: SourceOrder = SourceOrder()  # noqa: RUF009 - a tuple is immutable

    @property
    def is_stream(self) -> bool:
        return any(reading.file.remote for reading in self.readings)

    @property
    def policy(self) -> DataPolicy:
        return self.readings[0].file.policy


@dataclass(frozen=True)
class Sources:
    train: list[Source]
    """One pool of all files or, if any entry has a weight, one source for each entry."""
    validation: list[Source]
    """One source for each data set, and one for each other file."""

    def with_orders(self, orders: Sequence[SourceOrder]) -> "Sources":
        train = [dataclasses.replace(source, order=order) for source, order in zip(self.train, orders, strict=True)]
        return Sources(train, self.validation)

    def require_finite(self, setting: str) -> None:
        for source in self.train:
            if source.is_stream:
                raise UserError(
                    f"{setting} has to count the tokens first, but {source.name} is a stream. Count in steps, "
                    "or download the files."
                )


def open_sources(config: DataConfig, pins: Pins, items: Sequence[Items] = (), rules: int = RULES) -> Sources:
    """Finds every file, but reads none, and may add to `pins`. `items` is the data that was passed in Python."""
    _check_settings(config)
    train = [_open_entry(entry, config, pins, items, _TRAINING_SPLITS, rules) for entry in config.train]

    validation = []
    for entry in config.validation:
        source = _open_entry(entry, config, pins, items, _VALIDATION_SPLITS, rules)
        if source.weight is not None:
            raise UserError(f"The validation source {entry} has a weight, but each set is scored alone. Remove it.")
        if source.is_data_set or is_in_memory(entry):
            validation.append(source)
        else:
            validation += [Source(reading.file.name.stem, (reading,)) for reading in source.readings]

    train = [_remove_validation_files(source, validation) for source in train]
    if train and all(source.weight is None for source in train):
        train = [_pool(train)]
    weights = [source.weight or 1 for source in train]
    orders = []
    for number, weight in enumerate(weights):
        orders.append(SourceOrder(weight=weight, number=number, share=weight / sum(weights)))
    return Sources(_make_names_unique(train), _make_names_unique(validation)).with_orders(orders)


def read_pin(pins: Pins, name: str, first: object) -> Any:
    """Returns the JSON value that is pinned under this name. If there is none yet, `first` is pinned."""
    try:
        return json.loads(pins.setdefault(name, json_bytes(first)))
    except ValueError as error:
        raise UserError(f"data/{name} in the run folder is damaged ({error}). Restore it, or delete it.") from error


def make_absolute(entry: str) -> str:
    """Makes a local path absolute, so that it holds from any working directory. Other entries stay as they are."""
    location, _ = _split_off_weight(entry)
    if location == "builtin" or is_in_memory(entry) or entry.startswith("hf:") or "://" in entry:
        return entry
    return os.path.abspath(expand_home(entry))  # noqa: PTH100 - resolving links could change suffixes


def sample_text(sources: Sources, config: DataConfig) -> list[str]:
    """Returns an equal amount of text from the start of each training source, to train a tokenizer on."""
    texts: list[str] = []
    for source in sources.train:
        texts += sample_source(source, config, SAMPLE_CHARACTERS // len(sources.train))
    return texts


def sample_source(source: Source, config: DataConfig, characters: int) -> Iterator[str]:
    """Yields texts from the start of a source, until they have this many characters."""
    for text in _read_texts(source, config):
        yield text
        characters -= len(text)
        if characters <= 0:
            return


def _check_settings(config: DataConfig) -> None:
    try:
        codecs.lookup(config.encoding or "utf-8")
    except LookupError:
        raise UserError(f"data.encoding {config.encoding} is unknown. Try cp1252, shift_jis or utf-16-le.") from None
    if config.separator and config.split != "file":
        raise UserError(f"data.separator and data.split {config.split} both say where a document ends. Give one.")


def _open_entry(
    entry: str, config: DataConfig, pins: Pins, items: Sequence[Items], splits: tuple[str, ...], rules: int
) -> Source:
    if is_in_memory(entry):
        return _open_items(entry, items, config, rules)
    location, weight = _split_off_weight(hide_secrets(entry))
    if location == "builtin":
        source = _open_builtin(pins, rules)
    elif location.startswith("hf:") and not location.startswith("hf://"):
        source = _open_hub_data_set(location, config, pins, splits, rules)
    else:
        source = _open_files(location, config, splits, rules)
    return dataclasses.replace(source, weight=weight)


def _open_builtin(pins: Pins, rules: int) -> Source:
    if not pins.get("builtin.jsonl"):  # the text differs between versions of Python
        pins["builtin.jsonl"] = builtin_jsonl()
    content = pins["builtin.jsonl"]
    file = DataFile("builtin.jsonl", hashlib.sha256(content).hexdigest(), len(content), content, rules)
    return Source("builtin", (Reading(file),))


def _open_items(entry: str, given: Sequence[Items], config: DataConfig, rules: int) -> Source:
    items = next((one for one in given if one.entry == entry), None)
    if items is None:
        raise UserError(
            f"{entry} stands for data that was passed in Python, which a run folder does not store. Pass it again, as "
            f"jaxlm.train(..., {entry.strip('<>')}=...), or name files instead."
        )
    file = dataclasses.replace(items.file, rules=rules)
    return Source(items.name, (ItemReading(file, config.column, items=items),))


def _open_files(location: str, config: DataConfig, splits: tuple[str, ...], rules: int) -> Source:
    files = find_saved_data_set(location, splits)
    is_data_set = bool(files)
    if not is_data_set:
        files = find_files(location)
        if policy_for(rules).skips_other_splits:
            files = choose_split(files, splits, location)
    readings = tuple(_make_reading(file, config, location, rules) for file in files)
    name = DataFile(location.rstrip("/"), "").name.stem
    return Source(name, readings, is_data_set=is_data_set)


def _open_hub_data_set(location: str, config: DataConfig, pins: Pins, splits: tuple[str, ...], rules: int) -> Source:
    fields = location.split(":")[1:]
    if len(fields) > 5 or not fields[0]:
        raise UserError(f"{location} is not of the form hf:NAME[:CONFIG[:SPLIT[:REVISION[:COLUMN]]]].")
    name, subset, split, revision, column = fields + [""] * (5 - len(fields))
    if split:
        splits = (split,)

    listings = read_pin(pins, "hub.json", {})
    key = ":".join((name, subset, splits[0], revision))
    if key not in listings:
        listings[key] = list_hub_files(name, subset or None, splits, revision or None)
        pins["hub.json"] = json_bytes(listings)

    if column:
        config = dataclasses.replace(config, column=column)
    if listings[key]["by_line"]:
        config = dataclasses.replace(config, split="line")
    files = [DataFile(url, version="") for url in listings[key]["urls"]]  # the commit in the URL is the version
    readings = tuple(_make_reading(file, config, location, rules) for file in files)
    source_name = subset or PurePosixPath(name).name
    if split:
        source_name += f"-{split}"
    return Source(source_name, readings, is_data_set=True)


def _make_reading(file: DataFile, config: DataConfig, listed_as: str, rules: int) -> Reading:
    return Reading(
        dataclasses.replace(file, rules=rules),
        column=config.column,
        split=config.split,
        encoding=config.encoding,
        pad_id=config.pad_id,
        bin_dtype=config.bin_dtype,
        separator=config.separator,
        listed_as=listed_as,
    )


def _split_off_weight(entry: str) -> tuple[str, float | None]:
    """Splits `books/@3` into `books/` and 3, unless a file has that very name."""
    location, at_sign, weight = entry.rpartition("@")
    if not at_sign or not _WEIGHT.fullmatch(weight) or os.path.exists(entry):  # noqa: PTH110
        return entry, None
    if float(weight) <= 0:
        raise UserError(f"The weight in {entry} must be above 0. To leave a source out, remove it.")
    return location, float(weight)


def _remove_validation_files(source: Source, validation: list[Source]) -> Source:
    """Keeps validation files out of training, also if they are inside a training folder."""
    validation_paths: set[str] = set()
    for other in validation:
        validation_paths.update(map(_real_location, other.readings))
    kept = tuple(reading for reading in source.readings if _real_location(reading) not in validation_paths)
    if not kept:
        raise UserError(
            f"All of the training source {source.name} is also validation data. Validate on other files, "
            "or give no --data.validation, so that a sample is held out."
        )
    if len(kept) < len(source.readings):
        log.info("Leaving %d validation file(s) out of %s.", len(source.readings) - len(kept), source.name)
    return dataclasses.replace(source, readings=kept)


def _real_location(reading: Reading) -> str:
    return reading.file.location if reading.file.remote else os.path.realpath(reading.file.location)


def _pool(sources: list[Source]) -> Source:
    """Joins sources into one, in which each file occurs once."""
    readings: list[Reading] = []
    for source in sources:
        readings += source.readings
    return Source(" ".join(source.name for source in sources), tuple(dict.fromkeys(readings)))


def _make_names_unique(sources: list[Source]) -> list[Source]:
    """Two sources that are both called `dev` become `dev` and `dev-2`."""
    counts: collections.Counter[str] = collections.Counter()
    renamed = []
    for source in sources:
        name = source.name
        while counts[name]:
            counts[source.name] += 1
            name = f"{source.name}-{counts[source.name]}"
        counts[name] += 1
        renamed.append(dataclasses.replace(source, name=name))
    return renamed


def _read_texts(source: Source, config: DataConfig) -> Iterator[str]:
    for reading in source.readings:
        if config.has_turns:
            for _, record in reading.records(()):
                yield from _walk_strings(record)
        else:
            yield from (piece.text for piece in pieces(reading.documents(None)) if isinstance(piece, Piece))


def _walk_strings(value: object) -> Iterator[str]:
    """Yields the strings in a nested record, without its ids, URLs and the like."""
    if isinstance(value, str):
        yield value.encode(errors="ignore").decode()  # a broken record is refused later, with its line
    elif isinstance(value, dict):
        yield from _walk_strings([inner for key, inner in value.items() if not is_metadata(str(key))])
    elif isinstance(value, list):
        for item in value:
            yield from _walk_strings(item)
