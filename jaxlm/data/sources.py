"""From the SOURCE strings that a user types to the files behind them."""

import codecs
import collections
import dataclasses
import hashlib
import json
import logging
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from jaxlm import hub
from jaxlm.config import DataConfig
from jaxlm.data.builtin import builtin_jsonl
from jaxlm.data.listing import choose_split, find_files, saved_data_set
from jaxlm.data.order import SourceOrder
from jaxlm.data.readers.documents import Reading
from jaxlm.data.readers.files import RULES, DataFile
from jaxlm.data.readers.items import OWN_DATA, ItemReading, Items
from jaxlm.errors import UserError
from jaxlm.files import expand_home, json_bytes
from jaxlm.network import fetch
from jaxlm.urls import hide_secrets

log = logging.getLogger(__name__)


Pins = dict[str, bytes]
"""What a run folder keeps so that its sources mean the same later, by file name. Opening sources adds to it."""


@dataclass(frozen=True)
class Source:
    name: str
    readings: tuple[Reading, ...]
    weight: float | None = None
    is_data_set: bool = False
    """Its files are shards of one thing."""
    order: SourceOrder = SourceOrder()  # noqa: RUF009 - it is a tuple

    @property
    def is_stream(self) -> bool:
        return any(reading.file.remote for reading in self.readings)

    @property
    def rules(self) -> int:
        return self.readings[0].file.rules if self.readings else RULES


@dataclass(frozen=True)
class Sources:
    train: list[Source]
    """One pool of all the files or, if any source has a weight, the sources to mix."""
    validation: list[Source]
    """One for each local file, and one for each data set."""

    def in_order(self, orders: Sequence[SourceOrder]) -> "Sources":
        train = [dataclasses.replace(source, order=order) for source, order in zip(self.train, orders, strict=True)]
        return Sources(train, self.validation)

    def with_rules(self, rules: int) -> "Sources":
        """With the files read by the rules of this format version."""

        def change(source: Source) -> Source:
            files = [dataclasses.replace(reading.file, rules=rules) for reading in source.readings]
            readings = (dataclasses.replace(one, file=file) for one, file in zip(source.readings, files, strict=True))
            return dataclasses.replace(source, readings=tuple(readings))

        return Sources(list(map(change, self.train)), list(map(change, self.validation)))

    def require_finite(self, setting: str) -> None:
        if stream := next((source for source in self.train if source.is_stream), None):
            raise UserError(
                f"{setting} has to count the tokens first, but {stream.name} is a stream. Count in steps, "
                "or download the files."
            )


def open_sources(config: DataConfig, pins: Pins, items: Items | None = None, rules: int = RULES) -> Sources:
    """Finds every file, and reads none. `items` is the data that was passed in Python."""
    try:
        codecs.lookup(config.encoding or "utf-8")
    except LookupError:
        raise UserError(f"data.encoding {config.encoding} is unknown. Try cp1252, shift_jis or utf-16-le.") from None
    if config.separator and config.split != "file":
        raise UserError(f"data.separator and data.split {config.split} both say where a document ends. Give one.")
    train = [
        _open_items(items, config) if spec == OWN_DATA else _open(spec, config, pins, ("train",), rules)
        for spec in config.train
    ]
    validation = []
    for spec in config.validation:
        source = _open(spec, config, pins, ("validation", "test", "train"), rules)
        if source.weight is not None:
            raise UserError(f"The validation source {spec} has a weight, but each set is scored alone. Remove it.")
        by_file = [Source(reading.file.name.stem, (reading,)) for reading in source.readings]
        validation += [source] if source.is_data_set else by_file
    train = [_without(source, validation) for source in train]
    if all(source.weight is None for source in train):
        pool = tuple(dict.fromkeys(reading for source in train for reading in source.readings))
        train = [Source(" ".join(source.name for source in train), pool)]
    weights = [source.weight or 1 for source in train]
    orders = [SourceOrder(weight=x, number=number, share=x / sum(weights)) for number, x in enumerate(weights)]
    sources = Sources(_name_apart(train), _name_apart(validation)).in_order(orders)
    return sources if rules == RULES else sources.with_rules(rules)


def read_pin(pins: Pins, name: str, first: object) -> Any:
    """What the run has recorded under this name, which on its first start is `first`."""
    try:
        return json.loads(pins.setdefault(name, json_bytes(first)))
    except ValueError as error:
        raise UserError(f"data/{name} in the run folder is damaged ({error}). Restore it, or delete it.") from error


def make_absolute(spec: str) -> str:
    """The same source, with a local path made absolute so that it holds from any working directory."""
    if _split_weight(spec)[0] in ("builtin", OWN_DATA) or spec.startswith("hf:") or "://" in spec:
        return spec
    return os.path.abspath(expand_home(spec))  # noqa: PTH100 - resolving links would change suffixes


def _open(spec: str, config: DataConfig, pins: Pins, splits: tuple[str, ...], rules: int) -> Source:
    location, weight = _split_weight(hide_secrets(spec))
    if location == "builtin":
        content = pins.get("builtin.jsonl") or pins.setdefault("builtin.jsonl", builtin_jsonl())
        file = DataFile("builtin.jsonl", hashlib.sha256(content).hexdigest(), len(content), content)
        return Source("builtin", (Reading(file),), weight)
    if location.startswith("hf:") and not location.startswith("hf://"):
        return dataclasses.replace(_open_data_set(location, config, pins, splits), weight=weight)
    saved = saved_data_set(location, splits)
    files = saved or find_files(location)
    if rules >= 3 and not saved:
        files = choose_split(files, splits, location)
    readings = tuple(_reading(file, config, location) for file in files)
    return Source(DataFile(location.rstrip("/"), "").name.stem, readings, weight, is_data_set=bool(saved))


def _open_items(items: Items | None, config: DataConfig) -> Source:
    if items is None:
        raise UserError(f"{OWN_DATA} stands for data that is passed in Python. Give it as jaxlm.train(..., data=...).")
    return Source("data", (ItemReading(items.file, config.column, items=items),))


def _reading(file: DataFile, config: DataConfig, listed_as: str) -> Reading:
    return Reading(
        file, config.column, config.split, config.encoding, config.pad_id, config.bin_dtype, config.separator, listed_as
    )


def _open_data_set(location: str, config: DataConfig, pins: Pins, splits: tuple[str, ...]) -> Source:
    fields = location.split(":")[1:]
    if len(fields) > 5 or not fields[0]:
        raise UserError(f"{location} is not of the form hf:NAME[:CONFIG[:SPLIT[:REVISION[:COLUMN]]]].")
    name, subset, split, revision, column = fields + [""] * (5 - len(fields))
    splits = (split,) if split else splits
    known = read_pin(pins, "hub.json", {})
    key = ":".join((name, subset, splits[0], revision))
    if key not in known:
        known[key] = _list_hub_files(name, subset or None, splits, revision or None)
        pins["hub.json"] = json_bytes(known)
    config = dataclasses.replace(config, column=column or config.column)
    if known[key]["by_line"]:
        config = dataclasses.replace(config, split="line")
    files = (DataFile(url, "") for url in known[key]["urls"])  # the commit in the URL is the version
    readings = tuple(_reading(file, config, location) for file in files)
    return Source("-".join(filter(None, (subset or PurePosixPath(name).name, split))), readings, is_data_set=True)


def _split_weight(spec: str) -> tuple[str, float | None]:
    location, at, suffix = spec.rpartition("@")
    if not at or not re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)(e-?\d{1,2})?", suffix) or os.path.exists(spec):  # noqa: PTH110
        return spec, None
    if float(suffix) <= 0:
        raise UserError(f"The weight in {spec} must be above 0. To leave a source out, remove it.")
    return location, float(suffix)


def _without(source: Source, validation: list[Source]) -> Source:
    """Keeps validation files out of training, also where a training folder holds them."""

    def identity(reading: Reading) -> str:
        return reading.file.location if reading.file.remote else os.path.realpath(reading.file.location)

    held_out = {identity(reading) for other in validation for reading in other.readings}
    kept = tuple(reading for reading in source.readings if identity(reading) not in held_out)
    if not kept:
        raise UserError(
            f"All of the training source {source.name} is also validation data. Validate on other files, "
            "or give no --data.validation to hold out a slice."
        )
    if len(kept) < len(source.readings):
        log.info("Leaving %d validation file(s) out of %s.", len(source.readings) - len(kept), source.name)
    return dataclasses.replace(source, readings=kept)


def _name_apart(sources: list[Source]) -> list[Source]:
    seen: collections.Counter[str] = collections.Counter()
    named = []
    for source in sources:
        name = source.name
        while seen[name]:
            seen[source.name] += 1
            name = f"{source.name}-{seen[source.name]}"
        seen[name] += 1
        named.append(dataclasses.replace(source, name=name))
    return named


def _list_hub_files(name: str, config: str | None, splits: tuple[str, ...], revision: str | None) -> dict[str, Any]:
    """The `urls` of the first of `splits` that exists, each naming the commit, and whether text is `by_line`."""
    import huggingface_hub

    try:
        info = hub.ask(lambda: huggingface_hub.dataset_info(name, revision=revision))
    except ConnectionError as error:
        raise hub.refusal(
            error,
            f"Cannot reach the data set {name} on the Hugging Face Hub ({error}). "
            "Check the name and the network, and run `hf auth login` for a private or gated data set.",
        ) from error
    script = f"{name.rpartition('/')[2]}.py"
    if script in (file.rfilename for file in info.siblings or ()):
        raise UserError(f"The data set {name} is built by a script, {script}, which is never run. Use a Parquet copy.")

    import datasets

    datasets.disable_progress_bars()
    # `datasets` reads the data set's card and lays out its configs and splits. The rows are then streamed by our own
    # readers, which fetch the text column alone and retry a single range, with pauses that start short.
    builder = fetch(lambda: datasets.load_dataset_builder(name, config, revision=info.sha), f"the data set {name}")
    files = {str(split): list(urls) for split, urls in (builder.config.data_files or {}).items()}
    urls = next((files[split] for split in splits if split in files), None)
    if not urls:
        raise UserError(f"The data set {name} has no split {splits[0]}. Its splits: {', '.join(files)}.")
    if unknown := next((url for url in urls if DataFile(url, "").format is None), None):
        raise UserError(f"The data set {name} is stored in a format that jaxlm cannot read: {unknown}.")
    return {"urls": urls, "by_line": getattr(builder.config, "sample_by", None) == "line"}
