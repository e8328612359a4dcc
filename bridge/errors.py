"""The exception that the bridge raises, and helpers for its messages."""

import contextlib
from collections.abc import Iterable, Iterator


class BridgeError(ValueError):
    """A file, config or set of tensors cannot be converted. The message says why."""


def list_briefly(keys: Iterable[str], limit: int = 6) -> str:
    """Lists keys in sorted order for a message, as in "a, b and 3 more"."""
    ordered = sorted(keys)
    listed = ", ".join(ordered[:limit])
    if len(ordered) > limit:
        return f"{listed} and {len(ordered) - limit} more"
    return listed


@contextlib.contextmanager
def report_malformed(part: str) -> Iterator[None]:
    """Turns the errors of reading a value of the wrong type or structure into a `BridgeError`.

    A pickle can hold anything, so the code that reads one assumes the usual structure and runs inside this block.
    """
    try:
        yield
    except BridgeError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise BridgeError(
            f"The file's {part} has an unexpected structure ({type(error).__name__}: {error!s:.200})."
        ) from error
