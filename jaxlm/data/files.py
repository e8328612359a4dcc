"""A file of data, wherever it is kept, and finding such files."""

import contextlib
import glob
import gzip
import io
import logging
import os
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO
from urllib.parse import urlsplit

import fsspec
import zstandard

from jaxlm.data.remote import RemoteFile, retried
from jaxlm.errors import UserError

log = logging.getLogger(__name__)

FORMATS = {
    **dict.fromkeys((".txt", ".text", ".md", ".markdown", ".rst"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson"), "jsonl"),
    ".json": "json",
    ".parquet": "parquet",
}
_COMPRESSED = (".gz", ".gzip", ".zst", ".zstd")
_REMOTE_READ_BYTES = 2**22
_START_UP_DELAYS = (0.5, 1, 2)  # a mistyped address should fail in seconds
_VERSION_KEYS = ("size", "etag", "mtime", "last-modified", "lastmodified", "last_modified", "updated", "blob_id")


@dataclass(frozen=True)
class DataFile:
    location: str
    """An absolute path, a URL, or the name of a file in memory."""
    version: str
    """Changes whenever the content may have."""
    size: int | None = None
    content: bytes | None = field(default=None, repr=False)

    @property
    def remote(self) -> bool:
        return "://" in self.location

    @property
    def name(self) -> PurePosixPath:
        """The last part of the location, less a suffix for compression."""
        name = PurePosixPath(urlsplit(self.location).path if self.location.startswith("http") else self.location)
        return PurePosixPath(name.stem if name.suffix.lower() in _COMPRESSED else name.name)

    @property
    def format(self) -> str | None:
        return FORMATS.get(self.name.suffix.lower())

    @contextlib.contextmanager
    def open(self) -> Iterator[BinaryIO]:
        """The bytes, unpacked if they begin as gzip or zstd do."""
        try:
            with self._open_raw() as file:
                magic = file.peek(4)[:4]
                if magic[:3] == b"\x1f\x8b\x08":
                    yield gzip.GzipFile(fileobj=file)  # type: ignore[misc]
                elif magic == b"\x28\xb5\x2f\xfd":
                    yield io.BufferedReader(_Zstd(file))
                else:
                    yield file
        except (EOFError, gzip.BadGzipFile, zlib.error, zstandard.ZstdError) as error:
            raise UserError(f"{self.location} is damaged or cut short ({error}). Fetch it again.") from error
        except OSError as error:
            raise UserError(f"Cannot read {self.location}: {error.strerror or error}.") from error

    def _open_raw(self) -> io.BufferedReader:
        if self.content is not None:
            return io.BufferedReader(io.BytesIO(self.content))
        if self.remote:
            return io.BufferedReader(RemoteFile(self.location), _REMOTE_READ_BYTES)
        return Path(self.location).open("rb")


class _Zstd(io.RawIOBase):
    """zstandard's own reader takes a file that is cut short for a whole one."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._frame: Any = None
        self._ready = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._ready:
            between_frames = self._frame is None or self._frame.eof
            packed = (self._frame and self._frame.unused_data) or self._file.read(2**14)
            if not packed:
                if between_frames:
                    return 0
                raise EOFError("it ends within a frame")
            if between_frames:
                self._frame = zstandard.ZstdDecompressor(max_window_size=2**31).decompressobj()
            self._ready = memoryview(self._frame.decompress(packed))
        count = min(len(buffer), len(self._ready))
        buffer[:count], self._ready = self._ready[:count], self._ready[count:]
        return count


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
    if strays := [
        file.name.name for file in found if not file.format and not (wanted and file.location.endswith(wanted))
    ]:
        log.warning(
            "Skipping %d file(s) in %s that are in no known format, such as %s.", len(strays), location, strays[0]
        )
    if not files:
        raise UserError(f"{location} holds no data files. The suffixes looked for: {' '.join(FORMATS)}.")
    return sorted(files, key=lambda file: file.location)


def _local_files(location: str) -> tuple[list[DataFile], bool]:
    path = Path(location).expanduser()
    if path.is_file():
        return [_local_file(path)], True
    matches = [path] if path.is_dir() else [Path(match) for match in glob.glob(str(path), recursive=True)]  # noqa: PTH207
    if not matches:
        raise UserError(f"{location} does not exist. A source is builtin, a file, a folder, a glob, a URL or hf:NAME.")
    files = {file for match in matches for file in (_walk(match) if match.is_dir() else [match])}
    return [_local_file(file) for file in files if file.is_file() and not _is_litter(file.name)], False


def _walk(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if not _is_litter(name)]
        yield from (Path(parent, name) for name in names)


def _local_file(path: Path) -> DataFile:
    stat = path.stat()
    # Copying tools preserve mtime; nothing preserves ctime.
    return DataFile(os.path.abspath(path), f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}", stat.st_size)  # noqa: PTH100


def _remote_files(url: str) -> tuple[list[DataFile], bool]:
    def listing() -> tuple[list[DataFile], bool]:
        fs, path = fsspec.url_to_fs(url)
        if "*" in path:
            entries = fs.glob(path, detail=True)
        elif not path.endswith("/") and (info := fs.info(path))["type"] == "file":
            return [_remote_file(url, info)], True
        else:
            entries = fs.find(path, detail=True)
        root = path.partition("*")[0].rpartition("/")[0] if "*" in path else path
        return [
            _remote_file(fs.unstrip_protocol(name), fs.info(name) if info.get("size") is None else info)
            for name, info in entries.items()
            if info["type"] == "file" and not any(map(_is_litter, name.removeprefix(root).split("/")))
        ], False

    return retried(listing, url, _START_UP_DELAYS)


def _remote_file(url: str, info: dict[str, Any]) -> DataFile:
    version = " ".join(str(info[key]) for key in sorted(info) if key.lower() in _VERSION_KEYS)
    return DataFile(url, version, info.get("size"))


def _is_litter(name: str) -> bool:
    """What operating systems and editors leave in folders."""
    return name.startswith((".", "~$", "__")) or name.endswith("~") or name.lower() in ("thumbs.db", "desktop.ini")
