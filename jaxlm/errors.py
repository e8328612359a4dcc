"""The one exception for a user's mistake, and how another library's error is quoted in it."""


class UserError(Exception):
    """Something that the user can put right. The message names the value, the cause and the remedy."""

    status = 2
    """With which a command exits."""


def reason(error: BaseException) -> str:
    """As a clause of one line."""
    return " ".join(str(error).split())[:400].rstrip(".") or type(error).__name__
