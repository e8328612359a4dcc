"""Turns a local path or a Hugging Face Hub id into a local folder, and makes small requests to the Hub."""

import fnmatch
import logging
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from jaxlm import network
from jaxlm.errors import Outage, UserError
from jaxlm.files import expand_home
from jaxlm.threads import in_background

log = logging.getLogger(__name__)
T = TypeVar("T")

_TIMEOUT_SECONDS = 8.0
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(@[\w.-]+)?")
_FILE_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".model", ".json", ".safetensors")


class Unreachable(UserError):
    """A model, a tokenizer or a data set could not be fetched from the Hub."""


class _HubOutage(Unreachable, Outage):
    """The Hub could not be reached for a reason that may be temporary."""


def folder_of(ref: str, patterns: Sequence[str]) -> Path:
    """Returns `ref` itself if it is a local path, and otherwise a download of the Hub repository `ID[@REVISION]`.

    Only the top-level files that match `patterns` are downloaded. If the Hub is down, an earlier download is used.
    """
    path = expand_home(ref)
    if path.exists():
        return path
    is_in_local_folder = "/" in ref and path.parent.is_dir()
    if not _HUB_ID.fullmatch(ref) or is_in_local_folder or path.suffix in _FILE_SUFFIXES:
        raise UserError(f"{ref} does not exist. Give a local path, or a Hub id such as HuggingFaceTB/SmolLM2-135M.")
    return _download(ref, patterns)


def request(function: Callable[[], T]) -> T:
    """Makes one small request to the Hub. If it fails, raises `ConnectionError` with a one-line reason in seconds."""

    def request() -> T:
        return network.retry(function, network.START_UP_PAUSES, lambda error, _: network.is_server_failure(error))

    answer = in_background(request)  # the Hub client's own timeouts cover neither DNS look-ups nor its retries
    try:
        failure = answer.exception(_TIMEOUT_SECONDS)
    except TimeoutError:
        raise ConnectionError(f"no answer in {_TIMEOUT_SECONDS:.0f} seconds") from None
    if failure is None:
        return answer.result()
    response = getattr(failure, "response", None)
    if response is not None:
        raise ConnectionError(f"HTTP {response.status_code} {response.reason_phrase}") from failure
    first_line = str(failure).strip().partition("\n")[0]
    raise ConnectionError(first_line or type(failure).__name__) from failure


def refusal(error: Exception, message: str) -> Unreachable:
    """Returns the exception to raise for a failed Hub request. It is an `Outage` if the failure may be temporary."""
    if type(error) is ConnectionError and isinstance(error.__cause__, Exception):  # `request` wraps the real error
        error = error.__cause__
    return _HubOutage(message) if network.is_transient(error) else Unreachable(message)


def _download(ref: str, patterns: Sequence[str]) -> Path:
    import huggingface_hub

    repo, _, named_revision = ref.partition("@")
    revision = named_revision or None

    def find_cached_folder(name: str) -> Path | None:
        file = huggingface_hub.try_to_load_from_cache(repo_id=repo, filename=name, revision=revision)
        return Path(file).parent if isinstance(file, str) else None

    try:
        info = request(lambda: huggingface_hub.model_info(repo_id=repo, revision=revision))
    except ConnectionError as error:
        cached = find_cached_folder("config.json") or find_cached_folder("tokenizer.json")
        if cached:
            log.info("Cannot reach %s on the Hub (%s); using the downloaded copy.", ref, error)
            return cached
        raise refusal(
            error,
            f"{ref} is not a local path, and the Hugging Face Hub did not supply it ({error}). "
            "Check the name and the network, and run `hf auth login` for a private or gated repository.",
        ) from error

    # If every wanted file of the current commit is in the cache, no further request is needed.
    names = [file.rfilename for file in info.siblings or () if "/" not in file.rfilename]
    wanted = [name for name in names if any(fnmatch.fnmatch(name, pattern) for pattern in patterns)]
    cached_folders = {find_cached_folder(name) for name in wanted}
    if len(cached_folders) == 1:
        cached = cached_folders.pop()
        if cached and cached.name == info.sha:
            return cached

    log.info("Downloading from %s.", ref)
    try:
        folder = huggingface_hub.snapshot_download(
            repo_id=repo, revision=revision, allow_patterns=list(patterns), ignore_patterns="*/*"
        )
    except Exception as error:  # besides OSError, the client raises errors of its HTTP library and of Xet
        raise refusal(error, f"The download of {ref} failed: {error}\nRun the command again to continue it.") from error
    return Path(folder)
