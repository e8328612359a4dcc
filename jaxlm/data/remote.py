"""Reading over a network that fails now and then."""

import io
import logging
import time
from collections.abc import Callable
from typing import Any, TypeVar

import fsspec

from jaxlm.errors import UserError, reason
from jaxlm.extras import require_extra

log = logging.getLogger(__name__)
T = TypeVar("T")

RETRY_DELAYS: tuple[float, ...] = (1, 2, 4, 8, 16, 32, 64, 128, 128)  # longer than the Hub's five-minute rate window


def require_back_end(url: str) -> None:
    protocol = url.partition("://")[0].rpartition("::")[2]
    if protocol in ("s3", "s3a"):
        require_extra("s3", url)
    try:
        fsspec.get_filesystem_class(protocol)
    except (ImportError, ValueError) as error:
        raise UserError(f"Cannot use {url}: {error}. Check the URL.") from error


def retried(request: Callable[[], T], what: str, delays: tuple[float, ...] | None = None) -> T:
    """Repeats a request after a 429, a 5xx or a cut connection, with growing pauses."""
    remaining = list(RETRY_DELAYS if delays is None else delays)
    while True:
        try:
            return request()
        except Exception as error:  # each fsspec back end raises its own client library's exceptions
            status = _status(error)
            cause = f"HTTP {status}" if status else reason(error)
            passing = status in (408, 429) or status >= 500 if status else not _is_final(error)
            if not passing:
                raise UserError(f"Cannot read {what}: {cause}. Check the address and your access to it.") from error
            if not remaining:
                raise UserError(
                    f"Cannot read {what}: {cause}, also after retries. Run the same command once it answers again."
                ) from error
            log.warning("Reading %s failed (%s). Trying again in %g s.", what, cause, remaining[0])
            time.sleep(remaining.pop(0))


class RemoteFile(io.RawIOBase):
    """A seekable file whose every read is a ranged request of its own, so that a retry repeats only that read."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._fs, self._path = retried(lambda: fsspec.url_to_fs(url), url)
        self._size = retried(lambda: self._fs.size(self._path), url)
        self._position = 0
        self._whole: bytes | None = None  # from a server that ignores ranges, or states no size
        if self._size is None:
            self._whole = retried(lambda: self._fs.cat_file(self._path), url)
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
        buffer[: stop - start] = retried(lambda: self._fetch(start, stop), self._url)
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


def _status(error: BaseException | None) -> int | None:
    """The HTTP status behind an error. fsspec reports some as a missing file, with the real one as the cause."""
    if error is None:
        return None
    response = getattr(error, "response", None)
    status = getattr(error, "status", None) or getattr(response, "status_code", None)
    if isinstance(response, dict):  # botocore's, where a request that timed out has status 400
        timed_out = response.get("Error", {}).get("Code") == "RequestTimeout"
        status = 408 if timed_out else response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    return status if isinstance(status, int) and status >= 400 else _status(error.__cause__)


def _is_final(error: BaseException) -> bool:
    if isinstance(error, FileNotFoundError) and error.__cause__ is not None:
        return _is_final(error.__cause__)
    final = FileNotFoundError | PermissionError | ImportError | ValueError | TypeError
    return isinstance(error, final) or lacks_credentials(error)


def lacks_credentials(error: BaseException) -> bool:
    """botocore and Google's client each have errors of their own for that."""
    return "Credentials" in type(error).__name__
