"""Opens a data file on disk, in memory or at a URL, and decompresses it.

A file at a URL is read in ranges of up to 48 MB, ahead of the tokenizer. In a Parquet file, columns that are much
larger than the text are not downloaded. Proxy variables such as `HTTPS_PROXY` apply. If the server ignores ranges, the
whole file is held in memory.

A request is retried after a 429, a 5xx, a broken connection, or a 403 from a source that has answered before. There are
nine retries, with pauses that grow from 1 to 128 seconds, and each repeats only one range. For a Hub data set, the
`datasets` library only lists the files, which are then read like those at any other URL.
"""

import bisect
import contextlib
import gzip
import io
import logging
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

from jaxlm.data.policy import RULES, DataPolicy, policy_for
from jaxlm.errors import UserError
from jaxlm.network import fetch, open_file_system
from jaxlm.threads import in_background

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

log = logging.getLogger(__name__)

FORMATS = {
    ".txt": "text", ".text": "text", ".md": "text", ".markdown": "text", ".rst": "text",
    ".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "json", ".csv": "csv", ".tsv": "tsv",
    ".parquet": "parquet", ".arrow": "arrow", ".npy": "npy", ".bin": "bin", ".pt": "pt",
}  # fmt: skip
ID_FORMATS = ("npy", "bin", "pt")
"""The formats that hold token ids instead of text."""

_COMPRESSION_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd")
_GZIP_MAGIC = b"\x1f\x8b\x08"
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_ZSTD_OPTIONS: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 31}  # allows `zstd --long=31`
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"

UNPACKED_BYTES = 2**25
UNPACKED_RATIO = 250
"""Once it exceeds `UNPACKED_BYTES`, a file may unpack to this many times its size. Text reaches 10, and logs 50."""

_MAX_REQUEST_BYTES = 48 * 2**20  # large, since the Hub allows all hosts at one address only ten requests a second
# Two wanted ranges share a request if the gap between them is below this size, or this multiple of the second range.
_SMALL_GAP_BYTES = 2**18
_SMALL_GAP_RATIO = 8

_folders_that_answered: set[str] = set()
_files_warned_of: set[str] = set()


class Section(NamedTuple):
    """A range of rows of a Parquet file, or an approximate range of bytes of a text file.

    Checkpoints store hashes of its `repr`, so the class and its fields must keep their names.
    """

    start: int
    stop: int
    boundaries: tuple[bytes, ...] = ()
    """For a text file, the patterns after which a section may begin, best first. An example is a line ending."""

    def read(self, path: str) -> bytes:
        """Returns the section of a text file, with both of its ends moved forward to a boundary."""
        with Path(path).open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            return content[self._find_boundary(content, self.start) : self._find_boundary(content, self.stop)]

    def _find_boundary(self, content: mmap.mmap, offset: int) -> int:
        if offset == 0:
            return 0
        search_end = len(content)
        if len(self.boundaries) > 1:  # a worse boundary nearby is preferred to a better one far away
            search_end = offset + (self.stop - self.start) // 2
        for pattern in self.boundaries:
            match = re.compile(pattern).search(content, offset, search_end)
            if match:
                return match.end()
        return len(content)


@dataclass(frozen=True)
class DataFile:
    """One version of a data file, or of a section of it."""

    location: str
    """An absolute path, a redacted URL, or the name of a file in memory."""
    version: str
    """A string that changes whenever the content may have changed, such as the size and the modification time."""
    size: int | None = None
    content: bytes | None = field(default=None, repr=False)
    """The bytes of a file in memory."""
    rules: int = RULES
    """The format version under which the run began. It selects `policy`."""
    section: Section | None = None
    """None stands for the whole file."""

    @property
    def policy(self) -> DataPolicy:
        return policy_for(self.rules)

    @property
    def remote(self) -> bool:
        return "://" in self.location

    @property
    def name(self) -> PurePosixPath:
        """The file's name without a compression suffix: `a.jsonl` for `data/a.jsonl.gz`."""
        path = PurePosixPath(urlsplit(self.location).path if self.location.startswith("http") else self.location)
        is_compressed = path.suffix.lower() in _COMPRESSION_SUFFIXES
        return PurePosixPath(path.stem if is_compressed else path.name)

    @property
    def format(self) -> str | None:
        return FORMATS.get(self.name.suffix.lower())

    def refuse(self, message: str) -> None:
        """Refuses doubtful data that old releases accepted. A run that one of them began only gets a warning."""
        if self.policy.is_strict:
            raise UserError(message)
        if self.location not in _files_warned_of:
            _files_warned_of.add(self.location)
            log.warning("%s This run goes on, since the release that began it accepted the file.", message)

    @contextlib.contextmanager
    def open(self) -> Iterator[Any]:
        """Opens the file as a stream of bytes, and decompresses it if it is gzip or zstd."""
        try:
            with self._open_raw() as file:
                yield self._decompress(file)
        except (EOFError, gzip.BadGzipFile, zlib.error, zstd.ZstdError) as error:
            raise UserError(f"{self.location} is damaged or cut short ({error}). Fetch it again.") from error
        except OSError as error:
            raise UserError(f"Cannot read {self.location}: {error.strerror or error}.") from error

    def _open_raw(self) -> "io.BufferedReader | RemoteFile":
        if self.content is not None:
            return io.BufferedReader(io.BytesIO(self.content))
        if self.section and self.section.boundaries:
            return io.BufferedReader(io.BytesIO(self.section.read(self.location)))
        if not self.remote:
            return Path(self.location).open("rb")
        file = RemoteFile(self.location)
        if self.location.partition("?")[0].lower().endswith(".parquet"):
            return file  # the Parquet reader plans its own reads, of the columns that it needs
        file.plan_reads([range(file.size)])
        return io.BufferedReader(file)

    def _decompress(self, file: "io.BufferedReader | RemoteFile") -> Any:
        """Goes by the first bytes and not by the suffix, since browsers unpack a download without renaming it."""
        if isinstance(file, RemoteFile):
            return file
        start = file.peek(len(_LFS_POINTER))
        if start.startswith(_LFS_POINTER):
            self.refuse(f"{self.location} is a Git LFS pointer, and not the data. Run `git lfs pull`.")
        unpacked: io.BufferedIOBase
        if start.startswith(_GZIP_MAGIC):
            unpacked = gzip.GzipFile(fileobj=file)
        elif start.startswith(_ZSTD_MAGIC):
            unpacked = zstd.ZstdFile(file, options=_ZSTD_OPTIONS)
        else:
            return file
        # With a buffer this large, the first read already refuses a file that is beyond the limit.
        return io.BufferedReader(_UnpackLimit(unpacked, file, self.location), UNPACKED_BYTES)


def require_within_unpack_limit(unpacked_bytes: int, packed_bytes: int, location: str) -> None:
    """Refuses a decompression bomb: a small file that would unpack to enough data to fill the memory or the disk."""
    if unpacked_bytes >= max(UNPACKED_BYTES, UNPACKED_RATIO * packed_bytes):
        raise UserError(
            f"{location} unpacks to more than the limit of {UNPACKED_RATIO} times its size, which real text never "
            "does. If the file is right, store it without compression."
        )


class _UnpackLimit(io.RawIOBase):
    """Passes a decompressed stream through, and checks after each read how much it has grown."""

    def __init__(self, unpacked: io.BufferedIOBase, packed: io.BufferedReader, location: str) -> None:
        self._unpacked = unpacked
        self._packed = packed
        self._location = location

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count = self._unpacked.readinto(memoryview(buffer)[:UNPACKED_BYTES])
        require_within_unpack_limit(self._unpacked.tell(), self._packed.tell(), self._location)
        return count


class RemoteFile(io.RawIOBase):
    """A seekable file at a URL. The ranges given to `plan_reads` are downloaded in large blocks, one block ahead.

    Any other read makes a request of its own. fsspec's caches cannot replace this class. `BackgroundBlockCache` uses a
    thread pool, so a download that hangs would keep the process from exiting, and it cannot skip Parquet columns.
    `open_parquet_file` downloads all the wanted row groups before it returns the first row.
    """

    def __init__(self, url: str) -> None:
        self._url = url
        self._folder = url.partition("?")[0].rpartition("/")[0]
        self._fs, self._path = fetch(lambda: open_file_system(url), url)
        self._whole_content: bytes | None = None  # only from a server that ignores ranges or states no size
        size = fetch(lambda: self._fs.size(self._path), url, retry_403=self._folder in _folders_that_answered)
        if size is None:
            self._whole_content = fetch(lambda: self._fs.cat_file(self._path), url)
            size = len(self._whole_content)
        self.size: int = size
        self._position = 0
        self._blocks: list[range] = []
        self._downloads: dict[range, Future[bytes]] = {}

    def plan_reads(self, spans: Iterable[range]) -> None:
        """Announces the byte ranges that will be read, from first to last, and groups them into blocks."""
        blocks: list[range] = []
        for span in sorted(spans, key=lambda span: span.start):
            max_gap = max(_SMALL_GAP_BYTES, _SMALL_GAP_RATIO * len(span))
            for start in range(span.start, span.stop, _MAX_REQUEST_BYTES):
                stop = min(start + _MAX_REQUEST_BYTES, span.stop, self.size)
                if blocks and start - blocks[-1].stop <= max_gap and stop - blocks[-1].start <= _MAX_REQUEST_BYTES:
                    blocks[-1] = range(blocks[-1].start, stop)
                else:
                    blocks.append(range(start, stop))
        self._blocks = blocks

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self.size}
        self._position = origins[whence] + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        stop = min(self._position + len(buffer), self.size)
        count = 0
        while self._position < stop:
            data = self._read_within_block(self._position, stop)
            buffer[count : count + len(data)] = data
            count += len(data)
            self._position += len(data)
        return count

    def _read_within_block(self, start: int, stop: int) -> bytes | memoryview:
        """Returns the bytes from `start` up to `stop`, or up to the end of their block if that comes first."""
        index = bisect.bisect_right(self._blocks, start, key=lambda block: block.start) - 1
        if index < 0 or start not in self._blocks[index]:
            return self._download(range(start, stop))
        block = self._blocks[index]
        needed = self._blocks[index : index + 2]  # this block and the next, so memory never holds more than two
        self._downloads = {kept: download for kept, download in self._downloads.items() if kept in needed}
        content = self._start_download(block).result()
        # A reader that only looks at the start of a block, as a resume does, should not pay for the next one.
        if len(needed) == 2 and stop > block.start + len(block) // 4:
            self._start_download(needed[1])
        return memoryview(content)[start - block.start : stop - block.start]

    def _start_download(self, block: range) -> Future[bytes]:
        if block not in self._downloads:
            self._downloads[block] = in_background(lambda: self._download(block))
        return self._downloads[block]

    def _download(self, span: range) -> bytes:
        data = fetch(lambda: self._request(span), self._url, retry_403=self._folder in _folders_that_answered)
        _folders_that_answered.add(self._folder)
        return data

    def _request(self, span: range) -> bytes:
        if self._whole_content is None:
            # A synchronous file system opens a file for `cat_file`, and its cache would read megabytes too many.
            options = {} if self._fs.async_impl else {"cache_type": "none"}
            # The range is passed by keyword, since s3fs has another order of arguments.
            data = self._fs.cat_file(self._path, start=span.start, end=span.stop, **options)
            if len(data) == len(span):
                return data
            if len(data) != self.size:
                raise ConnectionError(f"the reply has {len(data)} bytes instead of {len(span)}")
            self._whole_content = data
        return self._whole_content[span.start : span.stop]
