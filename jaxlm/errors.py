"""The exceptions for a user's mistake and for an outage, and the wording of common ones."""

import importlib.util
import re
import shlex
import sys

from jaxlm.urls import redact


class UserError(Exception):
    """Something that the user can put right. The message names the value, the cause and the remedy."""

    status = 2
    """With which a command exits."""

    def __init__(self, message: str) -> None:
        super().__init__(redact(message))


class Outage(UserError):
    """Something outside has failed for now, and the same command may well work later."""

    status = 75  # EX_TEMPFAIL


def reason(error: BaseException) -> str:
    """As a clause of one line. A client library's message may quote a URL with its secret."""
    return " ".join(redact(str(error)).split())[:400].rstrip(".") or type(error).__name__


def require_valid_unicode(text: str, subject: str) -> None:
    """Refuses text that UTF-8 cannot encode. A JSON escape or a badly encoded argument can produce such text."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        half = text[error.start]
        raise UserError(f"{subject} is not valid UTF-8: {half!a} is half of a surrogate pair. Remove it.") from None


_MODULES = {"eval": "lm_eval", "s3": "s3fs"}


def require_extra(name: str, purpose: str) -> None:
    module = _MODULES.get(name, name)
    if importlib.util.find_spec(module) is None:
        raise UserError(f"{purpose} needs {module}. Add it with: {install_command(name)}")


def install_command(extra: str) -> str:
    """Names this interpreter and the extra's own packages. On an index, the name jaxlm could be anyone's."""
    from importlib.metadata import requires

    entries = (entry.partition(";") for entry in requires("jaxlm") or ())
    wanted = [package.strip() for package, _, marker in entries if re.search(rf"extra == .{extra}.$", marker)]
    return shlex.join([sys.executable, "-m", "pip", "install", *wanted])
