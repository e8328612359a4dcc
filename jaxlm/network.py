"""Reading over a network that fails now and then."""

import logging
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

import fsspec

from jaxlm.errors import Outage, UserError, reason, require_extra
from jaxlm.files import is_disk_error
from jaxlm.urls import reveal

log = logging.getLogger(__name__)
T = TypeVar("T")

DATA_PAUSES: Sequence[float] = (1, 2, 4, 8, 16, 32, 64, 128, 128)  # longer than the Hub's five-minute rate window
START_UP_PAUSES: Sequence[float] = (0.25, 0.5, 1, 2)  # a mistyped address should fail in seconds
_FAILED_REFRESHES = ("NonRetryableError", "RefreshError")


def with_secrets(url: str) -> str:
    """The URL as it was given, for a request and for nothing else."""
    try:
        return reveal(url)
    except KeyError:
        raise UserError(
            f"{url} had a password or a signature, which jaxlm never stores. Give the whole URL again, with the flag "
            "that first named it."
        ) from None


def require_back_end(url: str) -> None:
    with_secrets(url)
    protocol = url.partition("://")[0].rpartition("::")[2]
    if protocol in ("s3", "s3a"):
        require_extra("s3", url)
    try:
        fsspec.get_filesystem_class(protocol)
    except (ImportError, ValueError) as error:
        raise UserError(f"Cannot use {url}: {error}. Check the URL.") from error


def open_file_system(url: str, **options: object) -> tuple[fsspec.AbstractFileSystem, str]:
    """With the path in it. Left alone, aiohttp ignores proxy variables, and asks for ranges of a compressed form."""
    if url.startswith(("http://", "https://")):
        options |= {"headers": {"Accept-Encoding": "identity"}, "client_kwargs": {"trust_env": True}}
    return fsspec.url_to_fs(with_secrets(url), **options)


def retry(request: Callable[[], T], pauses: Sequence[float], should_retry: Callable[[Exception, float], bool]) -> T:
    """Repeats a request after each pause. `should_retry` is given the error and the pause that would follow."""
    for pause in pauses:
        try:
            return request()
        except Exception as error:  # each client library raises exceptions of its own
            if not should_retry(error, pause):
                raise
            time.sleep(pause)
    return request()


def fetch(request: Callable[[], T], what: str, pauses: Sequence[float] | None = None, admitted: bool = False) -> T:
    """Retries while a failure may pass, and says so. One that lasts is the user's to see.

    `admitted`: the source has been read before, so a 403 is a fault of its server. The Hub's CDN has such spells.
    """

    def passes(error: Exception) -> bool:
        return may_pass(error) or (admitted and _status(error) == 403)

    def warn(error: Exception, pause: float) -> bool:
        if passes(error):
            log.warning("Reading %s failed (%s). Trying again in %g s.", what, _cause(error), pause)
        return passes(error)

    try:
        return retry(request, DATA_PAUSES if pauses is None else pauses, warn)
    except Exception as error:
        failure = f"Cannot read {what}: {_cause(error)}"
        if is_disk_error(error):
            raise  # of the place that it is downloaded to
        if passes(error):
            raise Outage(f"{failure}, also after retries. Run the same command once it answers again.") from error
        doubtful = "your credentials" if is_denied(error) else "your access to it"
        raise UserError(f"{failure}. Check the address and {doubtful}.") from error


def is_hiccup(error: Exception) -> bool:
    """Whether a server is there, and was busy or broke off its reply."""
    status = _status(error) or 0
    return status in (408, 429) or status >= 500 or type(error).__name__ in ("RemoteProtocolError", "ReadError")


def may_pass(error: Exception) -> bool:
    return is_hiccup(error) if _status(error) else not _is_final(error)


def is_denied(error: BaseException) -> bool:
    """botocore, Google's client and gcsfs each have errors of their own for bad credentials."""
    kind = type(error).__name__
    by_kind = isinstance(error, PermissionError) or "Credentials" in kind or kind in _FAILED_REFRESHES
    return by_kind or _status(error) in (401, 403)


def _cause(error: Exception) -> str:
    status = _status(error)
    return f"HTTP {status}" if status else reason(error)


def _status(error: BaseException | None) -> int | None:
    """The HTTP status behind an error. fsspec reports some as a missing file, with the real one as the cause."""
    if error is None:
        return None
    response = getattr(error, "response", None)
    status = getattr(error, "status", None) or getattr(response, "status_code", None)
    if type(error).__name__ == "HttpError":  # gcsfs's
        status = getattr(error, "code", None)
    if type(error) is OSError and str(error).startswith("Forbidden"):  # gcsfs's too
        status = 403
    if isinstance(response, dict):  # botocore's, where a request that timed out has status 400
        timed_out = response.get("Error", {}).get("Code") == "RequestTimeout"
        status = 408 if timed_out else response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    return status if isinstance(status, int) and status >= 400 else _status(error.__cause__)


def _is_final(error: BaseException) -> bool:
    if isinstance(error, FileNotFoundError) and error.__cause__ is not None:
        return _is_final(error.__cause__)
    final = FileNotFoundError | NotADirectoryError | ImportError | ValueError | TypeError
    offline = type(error).__name__ == "OfflineModeIsEnabled"
    return isinstance(error, final) or is_denied(error) or is_disk_error(error) or offline
