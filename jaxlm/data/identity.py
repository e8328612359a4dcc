"""Fingerprints of data, by which a run notices that it is resumed on other files.

Only content counts, so files can be copied and moved. Run folders store these hashes, so how they are computed must
not change.
"""

import dataclasses
import functools
import hashlib
import itertools
import math
from pathlib import Path
from typing import Any

from jaxlm.config import DataConfig
from jaxlm.data.readers.documents import Reading
from jaxlm.data.readers.files import DataFile
from jaxlm.data.sources import Pins, Source, read_pin
from jaxlm.errors import UserError
from jaxlm.files import json_bytes
from jaxlm.urls import hide_secrets

# A fingerprint is a name for the data. It covers each file's size and its first bytes, up to an equal share of these.
_HASHED_BYTES_PER_STAGE = 2**27
_HASHED_BYTES_PER_SOURCE = 2**24
_HASHED_BYTES_PER_FILE = 2**16
# A digest detects edits. It covers whole files up to this total, and evenly spaced blocks of the larger ones beyond it.
_DIGESTED_BYTES = 2**31
_DIGEST_BLOCK_BYTES = 2**16

_ALWAYS_HASHED_SETTINGS = (
    "seq_len", "column", "split", "encoding", "shuffle_window", "pad_id", "bin_dtype", "task", "labels", "label_column",
)  # fmt: skip
# These are hashed only when they differ from their default, so adding one here keeps the fingerprints of stored runs.
_OPTIONAL_SETTINGS = ("separator", "fields", "roles", "turns", "pack")
ROW_SETTINGS = (*_ALWAYS_HASHED_SETTINGS, *_OPTIONAL_SETTINGS)
"""The fields of `DataConfig` that decide which row is at which position. They are hashed in this order."""


class OtherData(UserError):
    """The training files differ from those that the run has trained on."""


@functools.lru_cache(maxsize=2**16)
def identify_reading(reading: Reading) -> str:
    """Returns a hash of a file's content and of how it is read. It is the same in every source that has the file."""
    whole_file = dataclasses.replace(reading.file, section=None)
    described = [_identify_file(whole_file), reading.column, reading.split, reading.separator]
    return hashlib.sha256(repr(described).encode()).hexdigest()[:16]


def fingerprint_rows(content: object, config: DataConfig) -> str:
    """Returns a hash of the rows that these settings make of some files. `content` identifies those files."""
    described = [content, bool(config.validation)]
    described += [getattr(config, name) for name in _ALWAYS_HASHED_SETTINGS]
    for name in _OPTIONAL_SETTINGS:
        if getattr(config, name) != getattr(DataConfig, name):
            described.append((name, getattr(config, name)))
    return hashlib.sha256(repr(described).encode()).hexdigest()[:12]


def fingerprint_source(source: Source, config: DataConfig) -> str:
    """Returns a hash of one source's rows. It is the same in every mixture that has the source."""
    max_bytes = _HASHED_BYTES_PER_SOURCE // len(source.readings)
    files = [(_hash_start(reading.file, max_bytes), reading.column, reading.split) for reading in source.readings]
    return fingerprint_rows(files, config)


def pin_training_files(sources: list[Source], pins: Pins, stage: int = 0) -> str:
    """Records a stage's training files on the first start, refuses different ones after that, and returns a hash."""
    files = []
    weights = []
    for source in sources:
        files += [reading.file for reading in source.readings]
        weights += [source.weight] * len(source.readings)
    max_bytes = _HASHED_BYTES_PER_STAGE // len(files)
    contents = [_hash_start(file, max_bytes) for file in files]
    current = []
    for file, weight, content, digest in zip(files, weights, contents, _digest_files(files), strict=True):
        current.append({"file": file.location, "weight": weight, "content": content, "digest": digest})

    pinned = read_pin(pins, _pin_name(stage), current)
    for old, new in itertools.zip_longest(pinned, current):
        if not _is_same_file(old, new):
            raise OtherData(
                f"The training data is not what this run began with.\n"
                f"  then: {_describe(old)}\n  now:  {_describe(new)}\n"
                "Restore it, or go on with the new data in another --run-dir, with --branch-from."
            )
    return hashlib.sha256(json_bytes(list(zip(weights, contents, strict=True)))).hexdigest()


def drop_pins(pins: Pins, first_stage: int) -> Pins:
    """Returns the pins without the training files of `first_stage` and of all later stages."""
    kept = {name: content for name, content in pins.items() if not name.startswith("files")}
    for stage in range(first_stage):
        if has_pin(pins, stage):
            kept[_pin_name(stage)] = pins[_pin_name(stage)]
    return kept


def has_pin(pins: Pins, stage: int) -> bool:
    return _pin_name(stage) in pins


def _pin_name(stage: int) -> str:
    return f"files-{stage + 1}.json" if stage else "files.json"


def _is_same_file(old: dict[str, Any] | None, new: dict[str, Any] | None) -> bool:
    """The path may differ. An older run's entry has no digest, so only the keys of `old` are compared."""
    if old is None or new is None:
        return False
    return all(old[key] == new[key] for key in old.keys() - {"file"})


@functools.lru_cache(maxsize=16)
def _identify_file(file: DataFile) -> str:
    identity = _hash_start(file, _HASHED_BYTES_PER_FILE)
    if file.remote:  # two remote files may have the same size and time
        identity += file.name.name
    return identity


def _hash_start(file: DataFile, max_bytes: int) -> str:
    """Identifies a local file by its size and its first bytes, and any other file by its version."""
    if file.remote:
        return file.version or file.location
    if file.content is not None:
        return file.version
    try:
        with Path(file.location).open("rb") as stream:
            return f"{file.size} bytes, sha256 {hashlib.sha256(stream.read(max_bytes)).hexdigest()[:16]}"
    except OSError as error:
        raise UserError(f"Cannot read {file.location}: {error.strerror}.") from error


def _digest_files(files: list[DataFile]) -> list[str | None]:
    """Returns a digest of each file on disk, and None for the others. Small files leave more for the large ones."""
    digests: list[str | None] = [None] * len(files)
    on_disk = [index for index, file in enumerate(files) if not file.remote and file.content is None]
    on_disk.sort(key=lambda index: files[index].size or 0)
    bytes_left = _DIGESTED_BYTES
    for done, index in enumerate(on_disk):
        max_bytes = min(files[index].size or 0, bytes_left // (len(on_disk) - done))
        digests[index] = _digest(files[index], max_bytes)
        bytes_left -= max_bytes
    return digests


@functools.lru_cache(maxsize=2**16)
def _digest(file: DataFile, max_bytes: int) -> str:
    """Hashes about `max_bytes` of the file, in evenly spaced blocks."""
    size = file.size or 0
    stride = max(math.ceil(size / max(max_bytes, _DIGEST_BLOCK_BYTES)), 1)
    digest = hashlib.sha256()
    with Path(file.location).open("rb") as stream:
        for offset in range(0, size, stride * _DIGEST_BLOCK_BYTES):
            stream.seek(offset)
            digest.update(stream.read(_DIGEST_BLOCK_BYTES))
    return digest.hexdigest()[:16]


def _describe(entry: dict[str, Any] | None) -> str:
    if entry is None:
        return "no further file"
    weight = "" if entry["weight"] is None else f"@{entry['weight']}"
    content = entry["content"]
    if entry.get("digest"):
        size = content.partition(",")[0]
        content = f"{size}, sha256 {entry['digest']}"
    return f"{hide_secrets(entry['file'])}{weight} ({content})"
