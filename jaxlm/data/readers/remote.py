"""A file at a URL.

It is read in ranges of up to 48 MB, ahead of the tokenizer, and Parquet columns that are much larger than the text are
passed over. Proxy variables apply. A file from a server that ignores ranges is held in memory whole. After a 429, a
5xx, a cut connection, or a 403 from a source that has answered before, a read is retried nine times, with pauses that
grow from 1 to 128 seconds. `datasets` only resolves a Hub data set to its files, so that each format has one reader and
a failed request repeats one range.
"""

import bisect
import io
from collections.abc import Iterable
from concurrent.futures import Future
from typing import Any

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
