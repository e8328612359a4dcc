"""Where caches live, and writes that a crash cannot leave half done."""

import contextlib
import errno
import itertools
import json
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from jaxlm.errors import UserError

NESTING_LIMIT = 64
VALUE_LIMIT = 10**6
"""Of a config: the most levels, and the most values with each YAML alias written out."""
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EIO, errno.ESTALE)


def expand_home(path: str | Path) -> Path:
    """With `~` for the home folder. `Path.expanduser` would fail on a name that only begins with one."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def local(path: str | Path) -> Path:
    """For what has to be on this machine. A URL would quietly become a folder named after its scheme."""
    if "://" in str(path):
        raise UserError(f"{path} is a URL, and this has to be a local path. Give one, and copy the files yourself.")
    found = expand_home(path).absolute()
    if re.search("[\ud800-\udfff]", str(found)):
        raise UserError(f"The path {str(found)!a} is not valid UTF-8, which checkpoints need. Choose another.")
    return expand_home(path)


def cache_root() -> Path:
    """The folder for everything that can be made again: tokens and compiled programs."""
    if folder := os.environ.get("JAXLM_CACHE"):
        return expand_home(folder)
    return expand_home(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "jaxlm"


@contextlib.contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yields a scratch path to make a file or a folder at, and renames that to `path` if the block succeeds."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"Cannot create the folder {path.parent}: {error.strerror}. Choose another place.") from error
    # A mount point cannot be replaced, and the working directory must not be. Those are filled, config.json last.
    filled = path.is_dir() and (path.is_mount() or path.samefile(".")) and not any(path.iterdir())
    scratch = (path if filled else path.parent) / f".{path.name}.{uuid.uuid4().hex[:8]}.tmp"
    try:
        yield scratch
        flush_to_disk(scratch)
        if filled and scratch.is_dir():
            for entry in sorted(scratch.iterdir(), key=lambda entry: entry.name == "config.json"):
                entry.rename(path / entry.name)
        else:
            scratch.replace(path)
    finally:
        if scratch.is_dir():
            shutil.rmtree(scratch)
        scratch.unlink(missing_ok=True)


def is_disk_error(error: BaseException) -> bool:
    """Whether a disk is full or has failed, whatever the path."""
    return isinstance(error, OSError) and error.errno in _DISK_ERRORS


def flush_to_disk(path: Path, recursive: bool = True) -> None:
    """Makes a file, or a folder and all in it, outlast a power cut."""
    for entry in [path, *(path.rglob("*") if recursive else ())] if path.exists() else ():
        descriptor = os.open(entry, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno != errno.EINVAL:  # some network file systems cannot sync a folder
                raise
        finally:
            os.close(descriptor)


def write_bytes(path: Path, content: bytes) -> None:
    with atomic(path) as scratch:
        scratch.write_bytes(content)


def json_bytes(value: object) -> bytes:
    return (json.dumps(value, indent=2, ensure_ascii=False) + "\n").encode(errors="backslashreplace")


def read_json(path: Path) -> dict[str, Any]:
    """Reads a JSON object in UTF-8 or UTF-16, with or without a byte order mark."""
    try:
        value = json.loads(path.read_bytes())
    except RecursionError:
        raise too_deep(path) from None
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {path} as JSON: {error}. Repair or restore the file.") from error
    if not isinstance(value, dict):
        raise UserError(f"{path} must hold a JSON object, not a {type(value).__name__}. Repair or restore the file.")
    require_modest(value, path)
    return value


def _members(value: object) -> Iterable[object]:
    return value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()


def require_modest(root: object, path: Path, members: Callable[[Any], Iterable[object]] = _members) -> None:
    """Refuses a config that is nested or unfolds beyond the limits."""
    level, room = [root], VALUE_LIMIT
    for _ in range(NESTING_LIMIT + 1):
        level = list(itertools.islice((inner for value in level for inner in members(value)), room + 1))
        room -= len(level)
        if room < 0:
            raise UserError(f"{path} unfolds to more than the limit of {VALUE_LIMIT:,} values. Is it the right file?")
    if level:
        raise too_deep(path)


def too_deep(path: Path) -> UserError:
    return UserError(f"{path} is nested beyond the limit of {NESTING_LIMIT} levels. Is it the right file?")


def read_json_if_any(path: Path) -> dict[str, Any]:
    return read_json(path) if path.is_file() else {}


def json_line(record: Mapping[str, object]) -> bytes:
    """Escapes the three characters that are legal in JSON, but at which `splitlines` breaks."""
    line = json.dumps(record, ensure_ascii=False).translate({c: f"\\u{c:04x}" for c in (0x85, 0x2028, 0x2029)})
    return (line + "\n").encode(errors="backslashreplace")


def append_line(path: Path, record: Mapping[str, object]) -> None:
    with path.open("ab") as stream:
        stream.write(json_line(record))


def read_lines(path: Path, containing: str = "") -> list[dict[str, Any]]:
    """The records of one of a run's JSON Lines files, less any that a kill has cut short."""
    records, content = [], path.read_bytes() if path.exists() else b""
    for line in content.decode(json.detect_encoding(content), errors="replace").split("\n"):
        with contextlib.suppress(ValueError):
            record = json.loads(line) if containing in line else None
            if isinstance(record, dict) and "step" in record:
                records.append(record)
    return records


def require_vacant(folder: Path) -> None:
    """Refuses a destination that already holds something."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} exists and is not an empty folder. Nothing was changed; choose another place.")
