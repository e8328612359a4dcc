"""Local paths, writes that a crash cannot leave half done, and JSON files."""

import contextlib
import errno
import itertools
import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from jaxlm.errors import UserError, require_valid_unicode

NESTING_LIMIT = 64
"""The most levels of nesting that a JSON or YAML config may have."""
VALUE_LIMIT = 10**6
"""The most values that a config may hold once its YAML aliases are expanded."""

_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EIO, errno.ESTALE)
# JSON allows these three characters unescaped, but `str.splitlines` breaks a line at them.
_ESCAPED_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


# Paths


def expand_home(path: str | Path) -> Path:
    """Replaces a leading `~` with the home folder. `Path.expanduser` would raise for a name such as `~draft`."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def local(path: str | Path) -> Path:
    """Returns a path that must be on this machine. It refuses a URL, which would become a folder such as `s3:`."""
    if "://" in str(path):
        raise UserError(f"{path} is a URL, but a local path is needed here. Give one, and copy the files yourself.")
    expanded = expand_home(path)
    absolute = str(expanded.absolute())
    require_valid_unicode(absolute, f"The path {absolute!a}")  # checkpoints cannot be saved under such a path
    return expanded


def cache_root() -> Path:
    """Returns the folder for files that can be rebuilt, such as tokenized data and compiled programs."""
    if folder := os.environ.get("JAXLM_CACHE"):
        return expand_home(folder)
    return expand_home(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "jaxlm"


def require_vacant(folder: Path) -> None:
    """Refuses a destination unless it is an empty folder or does not exist."""
    if folder.exists() and not _is_empty_folder(folder):
        raise UserError(f"{folder} exists and is not an empty folder. Nothing was changed; choose another place.")


def _is_empty_folder(path: Path) -> bool:
    return path.is_dir() and not any(path.iterdir())


# Writing


@contextlib.contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yields a temporary path at which to make a file or a folder, and renames it to `path` if the block succeeds."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"Cannot create the folder {path.parent}: {error.strerror}. Choose another place.") from error

    # A mount point cannot be replaced, and the working directory must not be. The new files are moved into those
    # one by one, with config.json last, so that a folder with a config.json is complete.
    fill_in_place = path.is_dir() and (path.is_mount() or path.samefile(".")) and _is_empty_folder(path)
    parent = path if fill_in_place else path.parent
    temporary = parent / f".{path.name}.{uuid.uuid4().hex[:8]}.tmp"
    try:
        yield temporary
        flush_to_disk(temporary)
        if fill_in_place and temporary.is_dir():
            for entry in sorted(temporary.iterdir(), key=lambda entry: entry.name == "config.json"):
                entry.rename(path / entry.name)
        else:
            temporary.replace(path)
    finally:
        if temporary.is_dir():
            shutil.rmtree(temporary)
        temporary.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes) -> None:
    """Writes a file atomically: a reader sees either the old content or all of the new."""
    with atomic(path) as temporary:
        temporary.write_bytes(content)


def flush_to_disk(path: Path, recursive: bool = True) -> None:
    """Calls fsync on a file, or on a folder and everything in it, so that it survives a power cut."""
    if not path.exists():
        return
    entries = [path]
    if recursive:
        entries += path.rglob("*")
    for entry in entries:
        descriptor = os.open(entry, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno != errno.EINVAL:  # some network file systems cannot sync a folder
                raise
        finally:
            os.close(descriptor)


def is_disk_error(error: BaseException) -> bool:
    """Tells whether an error comes from a full, read-only or failing disk, as opposed to a wrong path."""
    return isinstance(error, OSError) and error.errno in _DISK_ERRORS


# JSON files


def json_bytes(value: object) -> bytes:
    """Returns the content of an indented JSON file."""
    return (json.dumps(value, indent=2, ensure_ascii=False) + "\n").encode(errors="backslashreplace")


def read_json(path: Path) -> dict[str, Any]:
    """Reads a JSON object in UTF-8 or UTF-16, with or without a byte order mark."""
    try:
        value = json.loads(path.read_bytes())
    except RecursionError:
        raise nesting_error(path) from None
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {path} as JSON: {error}. Repair or restore the file.") from error
    if not isinstance(value, dict):
        raise UserError(f"{path} must hold a JSON object, not a {type(value).__name__}. Repair or restore the file.")
    require_within_limits(value, path)
    return value


def read_json_if_any(path: Path) -> dict[str, Any]:
    """Reads a JSON object, or returns an empty one if the file does not exist."""
    return read_json(path) if path.is_file() else {}


def _json_children(value: object) -> Iterable[object]:
    if isinstance(value, dict):
        return value.values()
    if isinstance(value, list):
        return value
    return ()


def require_within_limits(
    root: object, path: Path, children_of: Callable[[Any], Iterable[object]] = _json_children
) -> None:
    """Refuses a parsed config that exceeds `NESTING_LIMIT` or `VALUE_LIMIT`, by walking it one level at a time."""
    level = [root]
    values_left = VALUE_LIMIT
    for _ in range(NESTING_LIMIT + 1):
        children = itertools.chain.from_iterable(map(children_of, level))
        level = list(itertools.islice(children, values_left + 1))
        values_left -= len(level)
        if values_left < 0:
            raise UserError(f"{path} expands to more than the limit of {VALUE_LIMIT:,} values. Is it the right file?")
    if level:
        raise nesting_error(path)


def nesting_error(path: Path) -> UserError:
    return UserError(f"{path} is nested deeper than the limit of {NESTING_LIMIT} levels. Is it the right file?")


# JSON Lines files


def json_line(record: Mapping[str, object]) -> bytes:
    """Returns a record as one line of a JSON Lines file."""
    line = json.dumps(record, ensure_ascii=False).translate(_ESCAPED_LINE_BREAKS)
    return (line + "\n").encode(errors="backslashreplace")


def as_json_values(value: object) -> Any:
    """JSON has no dates, bytes or NaN, which a Parquet file may. So the first two become text, and NaN None."""
    text = json.dumps(value, default=lambda other: other.tolist() if hasattr(other, "tolist") else str(other))
    return json.loads(text, parse_constant=lambda _: None)


def append_line(path: Path, record: Mapping[str, object]) -> None:
    with path.open("ab") as stream:
        stream.write(json_line(record))


def read_lines(path: Path, containing: str = "") -> list[dict[str, Any]]:
    """Reads the records of a run's log, such as metrics.jsonl. Each of them has a `step`.

    Only the lines with the text `containing` are parsed, which saves time on a long log.
    """
    if not path.exists():
        return []
    content = path.read_bytes()
    text = content.decode(json.detect_encoding(content), errors="replace")
    records = []
    for line in text.split("\n"):
        if containing not in line:
            continue
        try:
            record = json.loads(line)
        except ValueError:  # the process was killed while it wrote this line
            continue
        if isinstance(record, dict) and "step" in record:
            records.append(record)
    return records
