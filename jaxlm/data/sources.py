"""From the SOURCE strings that a user types to the files behind them.

Finds the data files at a path, glob or URL.
"""

import codecs
import collections
import dataclasses
import functools
import glob
import hashlib
import itertools
import json
import logging
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from jaxlm import hub
from jaxlm.config import DataConfig
from jaxlm.console import abridge
from jaxlm.data.builtin import builtin_jsonl
from jaxlm.data.order import SourceOrder
from jaxlm.data.readers.documents import Reading
from jaxlm.data.readers.files import FORMATS, RULES, DataFile
from jaxlm.data.readers.items import OWN_DATA, ItemReading, Items
from jaxlm.errors import UserError
from jaxlm.files import expand_home, json_bytes, read_json
from jaxlm.network import START_UP_PAUSES, fetch, open_file_system, require_back_end
from jaxlm.urls import hide_secrets

log = logging.getLogger(__name__)

_PAPERWORK = ("readme", "license", "licence", "dataset_info", "dataset_infos")
_LITTER = ("thumbs.db", "desktop.ini", "__macosx", "__pycache__")
_OTHER_COMPRESSIONS = (".bz2", ".xz", ".lz4", ".lzma", ".zip", ".7z")
_SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test", "eval": "test"}
_SPLITS |= dict.fromkeys(("validation", "valid", "val", "dev"), "validation")
_SPLIT_IN_A_PATH = re.compile(rf"(?<![a-z])({'|'.join(_SPLITS)})(?![a-z])", re.IGNORECASE)
_SHARD_NUMBER = re.compile(r"[-_.]?(?:[0-9a-f]{8,}|\d+|of(?=[-_]))", re.IGNORECASE)
_VERSION_KEYS = ("size", "etag", "mtime", "last-modified", "lastmodified", "last_modified", "updated", "blob_id")


def find_files(location: str) -> list[DataFile]:
    """The file at a path or URL, or the data files in a folder or under a glob, in order of their names."""
    found, named = _remote_files(location) if "://" in location else _local_files(location)
    if named:
        if found[0].size == 0:
            raise UserError(f"{location} is empty. Give a file that holds text.")
        return found
    # A glob that spells out a suffix means those files, whatever the suffix is.
    wanted = PurePosixPath(location).suffix if glob.has_magic(location) else ""
    files = [file for file in found if file.format or (wanted and file.location.endswith(wanted))]
    files = [file for file in files if file.name.stem.lower() not in _PAPERWORK] or files
    if not files:
        raise UserError(f"{location} holds no data files. The suffixes looked for: {' '.join(FORMATS)}.")
    for file in set(found) - set(files):
        if file.name.suffix.lower() in _OTHER_COMPRESSIONS and PurePosixPath(file.name.stem).suffix.lower() in FORMATS:
            unpacked = file.location.removesuffix(file.name.suffix)
            if not any(other.location == unpacked for other in files):
                raise UserError(f"{file.location} is data in a compression that jaxlm cannot read. Unpack it first.")
    indices = {file.location.removesuffix(".bin") + ".idx" for file in files if not file.remote}  # Megatron's
    if skipped := sorted(file.name.name for file in set(found) - set(files) if file.location not in indices):
        log.warning("Skipping %d file(s) in %s that are not data: %s", len(skipped), location, ", ".join(skipped[:5]))
    return sorted(files, key=lambda file: file.location)


def choose_split(files: list[DataFile], splits: tuple[str, ...], location: str) -> list[DataFile]:
    """Where names such as train-00000.parquet and test-00000.parquet show a data set, only the first of `splits`.

    Files are splits of one data set if their paths differ only in such a word, and in the shard's number.
    """
    root = os.path.commonprefix([file.location for file in files]).rpartition("/")[0]  # noqa: RUF071
    data_sets: dict[tuple[str, str], dict[str, list[DataFile]]] = {}
    for file in files:
        before, *found = _SPLIT_IN_A_PATH.split(file.location.removeprefix(root), maxsplit=1)
        if found:
            word, after = found
            rest = "/" if "/" in after else _SHARD_NUMBER.sub("", after.partition(".")[0])
            data_sets.setdefault((before, rest), {}).setdefault(_SPLITS[word.lower()], []).append(file)
    left_out: set[DataFile] = set()
    for by_split in data_sets.values():
        if chosen := next((split for split in splits if split in by_split), None):
            left_out.update(file for split, members in by_split.items() if split != chosen for file in members)
    if left_out:
        names = abridge(sorted(file.location.removeprefix(f"{root}/") for file in left_out))
        log.info("Leaving the other splits of %s out: %s. To read such a file, name it.", location, names)
    return [file for file in files if file not in left_out]


def saved_data_set(location: str, splits: tuple[str, ...]) -> list[DataFile] | None:
    """The files of a folder from `datasets`' `save_to_disk`, for the first of `splits` that it has."""
    folder = expand_home(location)
    if os.path.isfile(folder / "dataset_dict.json"):  # noqa: PTH113 - false, and not an error, for a very long URL
        present = read_json(folder / "dataset_dict.json").get("splits", [])
        if not (matching := [split for split in splits if split in present]):
            raise UserError(f"{location} has no split {splits[0]}. Name one of its folders: {', '.join(present)}.")
        folder /= matching[0]
    state = read_json(folder / "state.json") if os.path.isfile(folder / "state.json") else {}  # noqa: PTH113
    return [find_files(str(folder / entry["filename"]))[0] for entry in state.get("_data_files", [])] or None


def _local_files(location: str) -> tuple[list[DataFile], bool]:
    path = expand_home(location)
    if path.is_file():
        return [_local_file(path)], True
    matches = [path] if path.is_dir() else [Path(match) for match in glob.glob(str(path), recursive=True)]  # noqa: PTH207
    if not matches:
        raise UserError(f"{location} does not exist. A source is builtin, a file, a folder, a glob, a URL or hf:NAME.")
    root = path if path.is_dir() else Path(*itertools.takewhile(lambda part: not glob.has_magic(part), path.parts))
    holds_output = functools.cache(_holds_output)
    files: dict[Path, Path] = {}  # by real path, so that a link repeats nothing
    found = (file for match in matches for file in (_walk(match) if match.is_dir() else [match]))
    for file in sorted(found, key=lambda file: (len(file.parts), file)):
        if _is_litter(file.name) or any(holds_output(root / x) for x in file.relative_to(root).parents[:-1]):
            continue
        real = Path(os.path.realpath(file))
        if real.is_file():
            files.setdefault(real, file)
        elif file.is_symlink() and not real.exists() and DataFile(str(file), "").format:
            raise UserError(f"{file} is a link to {file.readlink()}, which is not there. Restore or remove it.")
    return [_local_file(file) for file in files.values()], False


def _walk(folder: Path) -> Iterator[Path]:
    seen = set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        real = Path(parent).resolve()
        if real in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not _is_litter(name))
        yield from (Path(parent, name) for name in names)


def _holds_output(folder: Path) -> bool:
    """A run, a model or a token cache. Training on `.` puts those among the data."""
    is_run = (folder / "config.json").exists() and any((folder / x).is_dir() for x in ("checkpoints", "tokenizer"))
    is_cache = (folder / "000000.npy").exists() and folder.parent.name == "v1"
    return is_run or is_cache or any(folder.glob("*model*.safetensors"))


def _local_file(path: Path) -> DataFile:
    stat = path.stat()
    # Copying tools preserve mtime; nothing preserves ctime.
    return DataFile(os.path.abspath(path), f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}", stat.st_size)  # noqa: PTH100


def _remote_files(url: str) -> tuple[list[DataFile], bool]:
    require_back_end(url)

    def listing() -> tuple[list[DataFile], bool]:
        fs, path = open_file_system(url)
        named = None if "*" in path or path.endswith("/") else fs.info(path)
        if named and named["type"] == "file":
            return [_remote_file(url, named)], True
        entries = fs.glob(path, detail=True) if "*" in path else fs.find(path, detail=True)
        root = path.partition("*")[0].rpartition("/")[0] if "*" in path else path
        return [
            _remote_file(hide_secrets(fs.unstrip_protocol(name)), fs.info(name) if info.get("size") is None else info)
            for name, info in entries.items()
            if info["type"] == "file"
            and not name.endswith("/")  # how S3's console marks a folder
            and not any(map(_is_litter, name.removeprefix(root).split("/")))
        ], False

    return fetch(listing, url, START_UP_PAUSES)


def _remote_file(url: str, info: dict[str, Any]) -> DataFile:
    version = " ".join(str(info[key]) for key in sorted(info) if key.lower() in _VERSION_KEYS)
    return DataFile(url, version, info.get("size"))


def _is_litter(name: str) -> bool:
    """What operating systems and editors leave in folders."""
    return name.startswith((".", "~$")) or name.endswith("~") or name.lower() in _LITTER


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
