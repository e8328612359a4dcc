"""A file at a URL."""

import io
from typing import Any

import fsspec

from jaxlm.network import fetch


class RemoteFile(io.RawIOBase):
    """A seekable file whose every read is a ranged request of its own, so that a retry repeats only that read."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._fs, self._path = fetch(lambda: fsspec.url_to_fs(url), url)
        self._size = fetch(lambda: self._fs.size(self._path), url)
        self._position = 0
        self._whole: bytes | None = None  # from a server that ignores ranges, or states no size
        if self._size is None:
            self._whole = fetch(lambda: self._fs.cat_file(self._path), url)
            self._size = len(self._whole)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        start, stop = self._position, min(self._position + len(buffer), self._size)
        if start >= stop:
            return 0
        buffer[: stop - start] = fetch(lambda: self._fetch(start, stop), self._url)
        self._position = stop
        return stop - start

    def _fetch(self, start: int, stop: int) -> bytes:
        if self._whole is None:
            # A synchronous back end opens a file for this, which would read megabytes ahead and drop them.
            options = {} if self._fs.async_impl else {"cache_type": "none"}
            data = self._fs.cat_file(self._path, start=start, end=stop, **options)  # s3fs has another order
            if len(data) == stop - start:
                return data
            if len(data) != self._size:
                raise ConnectionError(f"the reply has {len(data)} bytes in place of {stop - start}")
            self._whole = data
        return self._whole[start:stop]
