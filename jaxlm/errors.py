"""The one exception for a user's mistake, and the wording of two common ones."""

import importlib.util


class UserError(Exception):
    """Something that the user can put right. The message names the value, the cause and the remedy."""

    status = 2
    """With which a command exits."""


def reason(error: BaseException) -> str:
    """As a clause of one line."""
    return " ".join(str(error).split())[:400].rstrip(".") or type(error).__name__


_MODULES = {"eval": "lm_eval", "s3": "s3fs"}


def require_extra(name: str, purpose: str) -> None:
    module = _MODULES.get(name, name)
    if importlib.util.find_spec(module) is None:
        raise UserError(f"{purpose} needs {module}. Add it with: pip install 'jaxlm[{name}]'")
