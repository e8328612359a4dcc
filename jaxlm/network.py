"""Opens remote file systems, retries failed requests, and tells a temporary outage from a user's mistake."""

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

DATA_PAUSES: Sequence[float] = (1, 2, 4, 8, 16, 32, 64, 128, 128)
"""Seconds between retries during a run. Together they outlast the five-minute window of the Hub's rate limit."""
START_UP_PAUSES: Sequence[float] = (0.25, 0.5, 1, 2)
"""Seconds between retries at start-up, where a mistyped address should fail quickly."""


def with_secrets(url: str) -> str:
    """Returns a redacted URL with its password or signature restored. Never log or store the result."""
    try:
        return reveal(url)
    except KeyError:
        raise UserError(
            f"{url} had a password or a signature, which jaxlm never stores. Give the whole URL again, with the flag "
            "that first named it."
        ) from None


def require_back_end(url: str) -> None:
    """Refuses a URL whose secrets are unknown, or whose protocol fsspec cannot use with the installed packages."""
    with_secrets(url)
    protocol = url.partition("://")[0].rpartition("::")[2]
    if protocol in ("s3", "s3a"):
        require_extra("s3", url)
    try:
        fsspec.get_filesystem_class(protocol)
    except (ImportError, ValueError) as error:
        raise UserError(f"Cannot use {url}: {error}. Check the URL.") from error


def open_file_system(url: str, **options: object) -> tuple[fsspec.AbstractFileSystem, str]:
    """Returns the fsspec file system of a URL, and the URL's path in it."""
    if url.startswith(("http://", "https://")):
        options["headers"] = {"Accept-Encoding": "identity"}  # or byte ranges may refer to a gzipped copy
        options["client_kwargs"] = {"trust_env": True}  # or aiohttp ignores HTTP_PROXY and HTTPS_PROXY
    return fsspec.url_to_fs(with_secrets(url), **options)


def retry(request: Callable[[], T], pauses: Sequence[float], should_retry: Callable[[Exception, float], bool]) -> T:
    """Calls `request`, and again after each pause for as long as it fails and `should_retry(error, pause)` is true."""
    for pause in pauses:
        try:
            return request()
        except Exception as error:  # each client library raises exceptions of its own
            if not should_retry(error, pause):
                raise
            time.sleep(pause)
    return request()


def fetch(request: Callable[[], T], what: str, pauses: Sequence[float] | None = None, retry_403: bool = False) -> T:
    """Calls `request`, and retries temporary failures with a warning. `what` names the thing that is read.

    Raises `Outage` when the retries run out, and `UserError` at once for a failure that no retry can cure. Set
    `retry_403` for a source that has answered before: the Hub's CDN sometimes answers 403 for a while by mistake.
    """

    def is_temporary(error: Exception) -> bool:
        return is_transient(error) or (retry_403 and _http_status(error) == 403)

    def should_retry(error: Exception, pause: float) -> bool:
        if not is_temporary(error):
            return False
        log.warning("Reading %s failed (%s). Trying again in %g s.", what, _describe(error), pause)
        return True

    if pauses is None:
        pauses = DATA_PAUSES
    try:
        return retry(request, pauses, should_retry)
    except Exception as error:
        if is_disk_error(error):  # the local disk that receives a download has failed, and not the network
            raise
        failure = f"Cannot read {what}: {_describe(error)}"
        if is_temporary(error):
            raise Outage(f"{failure}, also after retries. Run the same command once it answers again.") from error
        if is_denied(error):
            raise UserError(f"{failure}. Check the address and your credentials.") from error
        raise UserError(f"{failure}. Check the address and your access to it.") from error


def is_server_failure(error: Exception) -> bool:
    """Returns whether the server was reached, but was overloaded, failed internally or broke off its reply."""
    if type(error).__name__ in ("RemoteProtocolError", "ReadError"):  # from httpx
        return True
    status = _http_status(error)
    return status is not None and (status in (408, 429) or status >= 500)


def is_transient(error: Exception) -> bool:
    """Returns whether a failure may be temporary, so that the same request could succeed later."""
    if _http_status(error):
        return is_server_failure(error)
    return not _is_permanent(error)


def is_denied(error: BaseException) -> bool:
    """Returns whether a request failed because its credentials are missing, expired or not sufficient."""
    if isinstance(error, PermissionError) or _http_status(error) in (401, 403):
        return True
    # botocore, google-auth and gcsfs are optional packages, so their errors are recognised by name.
    name = type(error).__name__
    return "Credentials" in name or name in ("NonRetryableError", "RefreshError")


def _describe(error: Exception) -> str:
    status = _http_status(error)
    return f"HTTP {status}" if status else reason(error)


def _http_status(error: BaseException | None) -> int | None:
    """Returns the HTTP error status of an exception or of one of its causes, or None if there is none.

    The causes matter because fsspec reports some statuses as `FileNotFoundError`.
    """
    while error is not None:
        status = _stated_status(error)
        if isinstance(status, int) and status >= 400:
            return status
        error = error.__cause__
    return None


def _stated_status(error: BaseException) -> object:
    """Reads the status from wherever the exception's client library keeps it."""
    response = getattr(error, "response", None)
    if isinstance(response, dict):  # botocore
        if response.get("Error", {}).get("Code") == "RequestTimeout":  # S3 reports a timeout with status 400
            return 408
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    if type(error) is OSError and str(error).startswith("Forbidden"):  # gcsfs
        return 403
    if type(error).__name__ == "HttpError":  # gcsfs
        return getattr(error, "code", None)
    return getattr(error, "status", None) or getattr(response, "status_code", None)  # aiohttp, or else httpx


def _is_permanent(error: BaseException) -> bool:
    """Returns whether a failure that has no HTTP status would happen again on every retry."""
    if isinstance(error, FileNotFoundError) and error.__cause__ is not None:
        return _is_permanent(error.__cause__)
    if isinstance(error, FileNotFoundError | NotADirectoryError | ImportError | ValueError | TypeError):
        return True
    return is_denied(error) or is_disk_error(error) or type(error).__name__ == "OfflineModeIsEnabled"
