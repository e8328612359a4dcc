"""The exceptions for a user's mistake and for an outage, and the checks that many modules share."""

import importlib.util
import re
import shlex
import sys

from jaxlm.urls import redact

# The module that an extra installs, where its name differs from the extra's.
_MODULE_OF_EXTRA = {"eval": "lm_eval", "s3": "s3fs"}


class UserError(Exception):
    """A mistake that the user can fix, such as a bad setting. The message names the value, the cause and the remedy."""

    status = 2
    """The exit status of a command that fails with this error."""

    def __init__(self, message: str) -> None:
        super().__init__(redact(message))

    def _render_traceback_(self) -> list[str]:
        """IPython and notebooks show these lines in place of a traceback through jaxlm's code."""
        return [f"{type(self).__name__}: {self}"]


class Outage(UserError):
    """An outside service, such as the Hub, is failing for now. The same command may work later."""

    status = 75  # EX_TEMPFAIL


def reason(error: BaseException) -> str:
    """Returns a library's error as one short line to quote in a message, with the secrets in its URLs removed."""
    one_line = " ".join(redact(str(error)).split())
    return one_line[:400].rstrip(".") or type(error).__name__


def require_valid_unicode(text: str, subject: str) -> None:
    """Refuses text that UTF-8 cannot encode. A JSON escape or a badly encoded argument can produce such text."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UserError(
            f"{subject} is not valid UTF-8: {text[error.start]!a} is half of a surrogate pair. Remove that character."
        ) from None


def require_extra(name: str, purpose: str) -> None:
    """Refuses `purpose`, such as "--verify", if the optional dependency `jaxlm[name]` is not installed."""
    module = _MODULE_OF_EXTRA.get(name, name)
    if importlib.util.find_spec(module) is None:
        raise UserError(f"{purpose} needs {module}. Add it with: {install_command(name)}")


def install_command(extra: str) -> str:
    """Returns the pip command that installs an extra's packages for this interpreter.

    It lists the packages instead of `jaxlm[extra]`, because anyone could publish a package named jaxlm on an index.
    """
    from importlib.metadata import requires

    packages = []
    for requirement in requires("jaxlm") or ():
        package, _, marker = requirement.partition(";")
        if re.search(rf"extra == .{extra}.$", marker):
            packages.append(package.strip())
    return shlex.join([sys.executable, "-m", "pip", "install", *packages])
