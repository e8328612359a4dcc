"""Notices when a run is resumed on other data. Only content counts, so files can be copied and moved."""

import dataclasses
import functools
import hashlib
import itertools
from pathlib import Path
from typing import Any

from jaxlm.config import DataConfig
from jaxlm.data.readers.documents import Reading
from jaxlm.data.readers.files import DataFile
from jaxlm.data.sources import Pins, Source, read_pin
from jaxlm.errors import UserError
from jaxlm.files import json_bytes
from jaxlm.urls import hide_secrets

# A fingerprint names the data. It takes the start of each file, up to the file's share of these bytes, and its size.
_HASHED_BYTES = 2**27
_HASHED_BYTES_OF_A_SOURCE = 2**24
_HASHED_BYTES_OF_A_FILE = 2**16
# A digest guards against edits. It takes the files whole, smallest first, and evenly spaced blocks of any beyond this.
_DIGESTED_BYTES = 2**31
_DIGEST_BLOCK = 2**16

_FIRST_ROW_SETTINGS = (
    "seq_len", "column", "split", "encoding", "shuffle_window", "pad_id", "bin_dtype", "task", "labels", "label_column",
)  # fmt: skip
_LATER_ROW_SETTINGS = ("separator", "fields", "roles", "turns", "pack")
ROW_SETTINGS = (*_FIRST_ROW_SETTINGS, *_LATER_ROW_SETTINGS)
"""Changing one of these moves the data under a saved position.

They are hashed in this order into that position's key, so the later ones count only when they are off their default.
"""


class OtherData(UserError):
    """The files are not those that a run has trained on."""


@functools.lru_cache(maxsize=2**16)
def identify_reading(reading: Reading) -> str:
    """A file by its content and by how it is read, whatever source holds it."""
    file = dataclasses.replace(reading.file, section=None)
    described = [_identify_file(file), reading.column, reading.split, reading.separator]
    return hashlib.sha256(repr(described).encode()).hexdigest()[:16]


@functools.lru_cache(maxsize=16)
def _identify_file(file: DataFile) -> str:
    return _content(file, _HASHED_BYTES_OF_A_FILE) + (file.name.name if file.remote else "")


def fingerprint_rows(files: object, config: DataConfig) -> str:
    """Of the rows that these settings make of files, which are given by a hash."""
    rows = [files, bool(config.validation), *(getattr(config, name) for name in _FIRST_ROW_SETTINGS)]
    rows += [(x, getattr(config, x)) for x in _LATER_ROW_SETTINGS if getattr(config, x) != getattr(DataConfig, x)]
    return hashlib.sha256(repr(rows).encode()).hexdigest()[:12]


def fingerprint_source(source: Source, config: DataConfig) -> str:
    """The same in every mixture that holds it."""
    share = _HASHED_BYTES_OF_A_SOURCE // len(source.readings)
    return fingerprint_rows([(_content(one.file, share), one.column, one.split) for one in source.readings], config)


def pin_training_files(sources: list[Source], pins: Pins, stage: int = 0) -> str:
    """Records a stage's training files on the first start, refuses different ones after that, and returns a hash."""
    files = [(source.weight, reading.file) for source in sources for reading in source.readings]
    share = _HASHED_BYTES // len(files)
    now = [{"file": file.location, "weight": weight, "content": _content(file, share)} for weight, file in files]
    for entry, digest in zip(now, _digest_files([file for _, file in files]), strict=True):
        entry["digest"] = digest
    before = read_pin(pins, _pin(stage), now)
    for old, new in itertools.zip_longest(before, now):
        if old is None or new is None or any(old[key] != new[key] for key in old if key != "file"):
            raise OtherData(
                f"The training data is not what this run began with.\n"
                f"  then: {_describe(old)}\n  now:  {_describe(new)}\n"
                "Restore it, or go on with the new data in another --run-dir, with --branch-from."
            )
    return hashlib.sha256(json_bytes([(entry["weight"], entry["content"]) for entry in now])).hexdigest()


def drop_pins(pins: Pins, first_stage: int) -> Pins:
    """The pins, less the training files of this stage and all later ones."""
    earlier = {_pin(stage) for stage in range(first_stage)}
    return {name: content for name, content in pins.items() if name in earlier or not name.startswith("files")}


def has_pin(pins: Pins, stage: int) -> bool:
    return _pin(stage) in pins


def _pin(stage: int) -> str:
    return f"files-{stage + 1}.json" if stage else "files.json"


def _content(file: DataFile, limit: int) -> str:
    if file.remote:
        return file.version or file.location
    if file.content is not None:
        return file.version
    try:
        with Path(file.location).open("rb") as stream:
            return f"{file.size} bytes, sha256 {hashlib.sha256(stream.read(limit)).hexdigest()[:16]}"
    except OSError as error:
        raise UserError(f"Cannot read {file.location}: {error.strerror}.") from error


def _digest_files(files: list[DataFile]) -> list[str | None]:
    """None for a file that is not on this machine."""
    digests: list[str | None] = [None] * len(files)
    local = [index for index, file in enumerate(files) if not file.remote and file.content is None]
    left = _DIGESTED_BYTES
    for done, index in enumerate(sorted(local, key=lambda index: files[index].size or 0)):
        share = min(files[index].size or 0, left // (len(local) - done))
        digests[index] = _digest(files[index], share)
        left -= share
    return digests


@functools.lru_cache(maxsize=2**16)
def _digest(file: DataFile, most_bytes: int) -> str:
    digest, blocks = hashlib.sha256(), -(-(file.size or 0) // _DIGEST_BLOCK)
    stride = -(-(file.size or 1) // max(most_bytes, _DIGEST_BLOCK))
    with Path(file.location).open("rb") as stream:
        for block in range(0, blocks, stride):
            stream.seek(block * _DIGEST_BLOCK)
            digest.update(stream.read(_DIGEST_BLOCK))
    return digest.hexdigest()[:16]


def _describe(entry: dict[str, Any] | None) -> str:
    if entry is None:
        return "no further file"
    weight = "" if entry["weight"] is None else f"@{entry['weight']}"
    content = entry["content"]
    if entry.get("digest"):
        content = f"{content.partition(',')[0]}, sha256 {entry['digest']}"
    return f"{hide_secrets(entry['file'])}{weight} ({content})"
