"""Reading over a network that fails now and then."""

import logging
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

import fsspec

from jaxlm.errors import UserError, reason, require_extra

log = logging.getLogger(__name__)
T = TypeVar("T")

DATA_PAUSES: Sequence[float] = (1, 2, 4, 8, 16, 32, 64, 128, 128)  # longer than the Hub's five-minute rate window
START_UP_PAUSES: Sequence[float] = (0.25, 0.5, 1, 2)  # a mistyped address should fail in seconds


def require_back_end(url: str) -> None:
    protocol = url.partition("://")[0].rpartition("::")[2]
    if protocol in ("s3", "s3a"):
        require_extra("s3", url)
    try:
        fsspec.get_filesystem_class(protocol)
    except (ImportError, ValueError) as error:
        raise UserError(f"Cannot use {url}: {error}. Check the URL.") from error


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


def fetch(request: Callable[[], T], what: str, pauses: Sequence[float] | None = None) -> T:
    """Retries while a failure may pass, and says so. One that lasts is the user's to see."""

    def warn(error: Exception, pause: float) -> bool:
        if not _may_pass(error):
            return False
        log.warning("Reading %s failed (%s). Trying again in %g s.", what, _cause(error), pause)
        return True

    try:
        return retry(request, DATA_PAUSES if pauses is None else pauses, warn)
    except Exception as error:
        if _may_pass(error):
            remedy = ", also after retries. Run the same command once it answers again."
        else:
            remedy = ". Check the address and your access to it."
        raise UserError(f"Cannot read {what}: {_cause(error)}{remedy}") from error


def is_hiccup(error: Exception) -> bool:
    """Whether a server is there, and was busy or broke off its reply."""
    status = _status(error) or 0
    return status in (408, 429) or status >= 500 or type(error).__name__ in ("RemoteProtocolError", "ReadError")


def _may_pass(error: Exception) -> bool:
    return is_hiccup(error) if _status(error) else not _is_final(error)


def _cause(error: Exception) -> str:
    status = _status(error)
    return f"HTTP {status}" if status else reason(error)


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
