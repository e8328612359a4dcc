"""Local folders for references that may be Hugging Face Hub ids."""

import fnmatch
import logging
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from jaxlm import network
from jaxlm.errors import Outage, UserError
from jaxlm.files import expand_home
from jaxlm.threads import in_background

log = logging.getLogger(__name__)
T = TypeVar("T")

PATIENCE_SECONDS = 8.0
_FILE_ENDINGS = (".pt", ".pth", ".ckpt", ".bin", ".model", ".json", ".safetensors")


class Unreachable(UserError):
    """The Hub did not hand over a model, a tokenizer or a data set."""


class _Down(Unreachable, Outage):
    pass


def refusal(error: Exception, message: str) -> Unreachable:
    """An outage if the failure may pass, and otherwise a mistake."""
    cause = error.__cause__ if type(error) is ConnectionError and isinstance(error.__cause__, Exception) else error
    return _Down(message) if network.may_pass(cause) else Unreachable(message)


def ask(question: Callable[[], T]) -> T:
    """Makes one small request to the Hub. Raises `ConnectionError`, with a one-line reason, within seconds."""

    def request() -> T:
        return network.retry(question, network.START_UP_PAUSES, lambda error, _: network.is_hiccup(error))

    answer = in_background(request)  # the client's own timeouts cover neither name look-ups nor its retries
    try:
        failure = answer.exception(PATIENCE_SECONDS)
    except TimeoutError:
        raise ConnectionError(f"no answer in {PATIENCE_SECONDS:.0f} seconds") from None
    if failure is None:
        return answer.result()
    if (response := getattr(failure, "response", None)) is not None:
        raise ConnectionError(f"HTTP {response.status_code} {response.reason_phrase}") from failure
    raise ConnectionError(str(failure).strip().partition("\n")[0] or type(failure).__name__) from failure


def folder_of(ref: str, patterns: Sequence[str]) -> Path:
    """`ref` itself if it exists, or else the Hub repository ID[@REVISION], with its files that match `patterns`."""
    path = expand_home(ref)
    if path.exists():
        return path
    if (
        not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?(@[\w.-]+)?", ref)
        or ("/" in ref and path.parent.is_dir())
        or path.suffix in _FILE_ENDINGS
    ):
        raise UserError(f"{ref} does not exist. Give a local path, or a Hub id such as HuggingFaceTB/SmolLM2-135M.")

    import huggingface_hub

    repo, _, revision = ref.partition("@")
    where: dict[str, Any] = {"repo_id": repo, "revision": revision or None}

    def find_download(name: str) -> Path | None:
        file = huggingface_hub.try_to_load_from_cache(filename=name, **where)
        return Path(file).parent if isinstance(file, str) else None

    try:
        info = ask(lambda: huggingface_hub.model_info(**where))
    except ConnectionError as error:
        if cached := find_download("config.json") or find_download("tokenizer.json"):
            log.info("Cannot reach %s on the Hub (%s); using the downloaded copy.", ref, error)
            return cached
        raise refusal(
            error,
            f"{ref} is not a local path, and the Hugging Face Hub did not supply it ({error}). "
            "Check the name and the network, and run `hf auth login` for a private or gated repository.",
        ) from error
    names = [file.rfilename for file in info.siblings or () if "/" not in file.rfilename]
    folders = {find_download(name) for name in names if any(fnmatch.fnmatch(name, pattern) for pattern in patterns)}
    folder = folders.pop() if len(folders) == 1 else None
    if folder and folder.name == info.sha:
        return folder
    log.info("Downloading from %s.", ref)
    try:
        return Path(huggingface_hub.snapshot_download(**where, allow_patterns=list(patterns), ignore_patterns="*/*"))
    except Exception as error:  # besides OSError, those of its HTTP library and of Xet
        raise refusal(error, f"The download of {ref} failed: {error}\nRun the command again to continue it.") from error
