"""A file of data, wherever it is kept.

A file at a URL.

It is read in ranges of up to 48 MB, ahead of the tokenizer, and Parquet columns that are much larger than the text are
passed over. Proxy variables apply. A file from a server that ignores ranges is held in memory whole. After a 429, a
5xx, a cut connection, or a 403 from a source that has answered before, a read is retried nine times, with pauses that
grow from 1 to 128 seconds. `datasets` only resolves a Hub data set to its files, so that each format has one reader and
a failed request repeats one range.
"""

import bisect
import contextlib
import gzip
import io
import mmap
import re
import sys
import zlib
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from jaxlm.errors import UserError
from jaxlm.network import fetch, open_file_system
from jaxlm.threads import in_background

BLOCK_BYTES = 48 * 2**20
"""The most in one request. The Hub allows ten requests a second, for all the hosts at an address together."""
_CHEAP_GAP_BYTES = 2**18
_CHEAP_GAP_RATIO = 8

_admitted: set[str] = set()  # the folders from which this process has read


class RemoteFile(io.RawIOBase):
    """A seekable file. What it is told to `expect` comes in large blocks, each fetched before it is needed.

    Any other read is a request of its own. A retry repeats only one request.
    """

    def __init__(self, url: str) -> None:
        self._url, self._folder = url, url.partition("?")[0].rpartition("/")[0]
        self._fs, self._path = fetch(lambda: open_file_system(url), url)
        size = fetch(lambda: self._fs.size(self._path), url, admitted=self._folder in _admitted)
        self._whole: bytes | None = None  # from a server that ignores ranges, or states no size
        if size is None:
            self._whole = fetch(lambda: self._fs.cat_file(self._path), url)
            size = len(self._whole)
        self.size: int = size
        self._position = 0
        self._blocks: list[range] = []
        self._held: dict[range, Future[bytes]] = {}

    def expect(self, spans: Iterable[range]) -> None:
        """These bytes will be read, in this order. A gap between them is fetched too, unless it is much larger."""
        blocks: list[range] = []
        for span in sorted(spans, key=lambda span: span.start):
            for start in range(span.start, span.stop, BLOCK_BYTES):
                stop = min(start + BLOCK_BYTES, span.stop, self.size)
                near = blocks and start - blocks[-1].stop <= max(_CHEAP_GAP_BYTES, _CHEAP_GAP_RATIO * len(span))
                if near and stop - blocks[-1].start <= BLOCK_BYTES:
                    start = blocks.pop().start
                blocks.append(range(start, stop))
        self._blocks = blocks

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        first, stop = self._position, min(self._position + len(buffer), self.size)
        while self._position < stop:
            data = self._read_some(self._position, stop)
            buffer[self._position - first : self._position - first + len(data)] = data
            self._position += len(data)
        return self._position - first

    def _read_some(self, start: int, stop: int) -> bytes | memoryview:
        index = bisect.bisect_right(self._blocks, start, key=lambda block: block.start) - 1
        if index < 0 or start not in self._blocks[index]:
            return self._download(range(start, stop))
        block = self._blocks[index]
        self._held = {one: self._hold(one) for one in self._blocks[index : index + 2] if one in self._held}
        content = self._hold(block).result()
        if stop > block.start + len(block) // 4 and index + 1 < len(self._blocks):
            self._hold(self._blocks[index + 1])
        return memoryview(content)[start - block.start : stop - block.start]

    def _hold(self, block: range) -> Future[bytes]:
        if block not in self._held:
            self._held[block] = in_background(lambda: self._download(block))
        return self._held[block]

    def _download(self, span: range) -> bytes:
        data = fetch(lambda: self._request(span), self._url, admitted=self._folder in _admitted)
        _admitted.add(self._folder)
        return data

    def _request(self, span: range) -> bytes:
        if self._whole is None:
            # A synchronous back end opens a file for this, which would read megabytes ahead and drop them.
            options = {} if self._fs.async_impl else {"cache_type": "none"}
            data = self._fs.cat_file(self._path, start=span.start, end=span.stop, **options)  # s3fs has another order
            if len(data) == len(span):
                return data
            if len(data) != self.size:
                raise ConnectionError(f"the reply has {len(data)} bytes in place of {len(span)}")
            self._whole = data
        return self._whole[span.start : span.stop]


if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

FORMATS = {
    **dict.fromkeys((".txt", ".text", ".md", ".markdown", ".rst"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson"), "jsonl"),
    **{f".{name}": name for name in ("json", "csv", "tsv", "parquet", "arrow", "npy", "bin", "pt")},
}
ID_FORMATS = ("npy", "bin", "pt")
_COMPRESSED = (".gz", ".gzip", ".zst", ".zstd")
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
UNPACKED_BYTES = 2**25
UNPACKED_RATIO = 250
"""Beyond that many bytes, a file may unpack to this many times its size. Text does to under 10, and logs to 50."""


RULES = 3
"""The format version whose rules a new run follows to read, hold out and order its data."""


class Section(NamedTuple):
    """Some rows of a Parquet file, or about these bytes of a text file."""

    start: int
    stop: int
    boundaries: tuple[bytes, ...] = ()
    """Each end moves on to just after the first of these patterns that is near."""

    def read(self, path: str) -> bytes:
        with Path(path).open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            return content[self._align(content, self.start) : self._align(content, self.stop)]

    def _align(self, content: mmap.mmap, offset: int) -> int:
        if offset == 0:
            return 0
        reach = len(content) if len(self.boundaries) == 1 else offset + (self.stop - self.start) // 2
        matches = (re.compile(pattern).search(content, offset, reach) for pattern in self.boundaries)
        return next((match.end() for match in matches if match), len(content))


@dataclass(frozen=True)
class DataFile:
    location: str
    """An absolute path, a URL in its clean form, or the name of a file in memory."""
    version: str
    """Changes whenever the content may have."""
    size: int | None = None
    content: bytes | None = field(default=None, repr=False)
    rules: int = RULES
    """Lower for a run that an earlier release began, whose position holds only if the file is read as it was then."""
    section: Section | None = None
    """None: all of it."""

    @property
    def as_first_release(self) -> bool:
        return self.rules == 1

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
    def open(self) -> Iterator[Any]:
        """The bytes, unpacked if they begin as gzip or zstd do."""
        try:
            with self._open_raw() as file:
                start = b"" if isinstance(file, RemoteFile) else file.peek(len(_LFS_POINTER))
                magic = start[:4]
                if start.startswith(_LFS_POINTER) and not self.as_first_release:
                    raise UserError(f"{self.location} is a Git LFS pointer, and not the data. Run `git lfs pull`.")
                if magic[:3] == b"\x1f\x8b\x08":
                    yield _unpack(gzip.GzipFile(fileobj=file), file, self.location)
                elif magic == b"\x28\xb5\x2f\xfd":
                    options: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 31}
                    yield _unpack(zstd.ZstdFile(file, options=options), file, self.location)
                else:
                    yield file
        except (EOFError, gzip.BadGzipFile, zlib.error, zstd.ZstdError) as error:
            raise UserError(f"{self.location} is damaged or cut short ({error}). Fetch it again.") from error
        except OSError as error:
            raise UserError(f"Cannot read {self.location}: {error.strerror or error}.") from error

    def _open_raw(self) -> io.BufferedReader | RemoteFile:
        if self.content is not None:
            return io.BufferedReader(io.BytesIO(self.content))
        if self.section and self.section.boundaries:
            return io.BufferedReader(io.BytesIO(self.section.read(self.location)))
        if not self.remote:
            return Path(self.location).open("rb")
        file = RemoteFile(self.location)
        if self.location.partition("?")[0].lower().endswith(".parquet"):  # its reader says which ranges it needs
            return file
        file.expect([range(file.size)])
        return io.BufferedReader(file)


def require_plausible(unpacked: int, packed: int, place: str) -> None:
    if unpacked >= max(UNPACKED_BYTES, UNPACKED_RATIO * packed):
        raise UserError(
            f"{place} unpacks to more than the limit of {UNPACKED_RATIO} times its size, as no real text does. "
            "If it is what you mean, store it without compression."
        )


def _unpack(stream: io.BufferedIOBase, packed: Any, place: str) -> io.BufferedReader:
    """The buffer is so large that the first read already shows a file that is beyond the limit."""
    return io.BufferedReader(_Unpacking(stream, packed, place), UNPACKED_BYTES)


class _Unpacking(io.RawIOBase):
    def __init__(self, stream: io.BufferedIOBase, packed: Any, place: str) -> None:
        self._stream, self._packed, self._place = stream, packed, place

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count = self._stream.readinto(memoryview(buffer)[:UNPACKED_BYTES])
        require_plausible(self._stream.tell(), self._packed.tell(), self._place)
        return count
