"""Notices when a run is resumed on other data. Only content counts, so files can be copied and moved."""

import hashlib
import itertools
from pathlib import Path
from typing import Any

from jaxlm.config import DataConfig
from jaxlm.data.readers.files import DataFile
from jaxlm.data.sources import Pins, Source, read_pin
from jaxlm.errors import UserError
from jaxlm.files import json_bytes

_HASHED_BYTES = 2**27  # shared among the files; beyond a file's share, its size stands for the rest
_HASHED_BYTES_OF_A_SOURCE = 2**24

_FIRST_ROW_SETTINGS = (
    "seq_len", "column", "split", "encoding", "shuffle_window", "pad_id", "bin_dtype", "task", "labels", "label_column",
)  # fmt: skip
_LATER_ROW_SETTINGS = ("separator", "fields", "roles", "turns", "pack")
ROW_SETTINGS = (*_FIRST_ROW_SETTINGS, *_LATER_ROW_SETTINGS)
"""Changing one of these moves the data under a saved position.

They are hashed in this order into that position's key, so the later ones count only when they are off their default.
"""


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
    before = read_pin(pins, _pin(stage), now)
    for old, new in itertools.zip_longest(before, now):
        if old is None or new is None or (old["weight"], old["content"]) != (new["weight"], new["content"]):
            raise UserError(
                f"The training data is not what this run began with.\n"
                f"  then: {_describe(old)}\n  now:  {_describe(new)}\n"
                "Restore it, or go on with the new data in another --run-dir, with --branch-from."
            )
    return hashlib.sha256(json_bytes([(entry["weight"], entry["content"]) for entry in now])).hexdigest()


def drop_pins(pins: Pins, first_stage: int) -> Pins:
    """The pins, less the training files of this stage and all later ones."""
    earlier = {_pin(stage) for stage in range(first_stage)}
    return {name: content for name, content in pins.items() if name in earlier or not name.startswith("files")}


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


def _describe(entry: dict[str, Any] | None) -> str:
    if entry is None:
        return "no further file"
    return f"{entry['file']}{'' if entry['weight'] is None else '@' + str(entry['weight'])} ({entry['content']})"
