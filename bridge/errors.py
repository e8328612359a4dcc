"""The bridge's one exception."""

from collections.abc import Iterable


class BridgeError(ValueError):
    """A file, config or set of tensors that cannot be converted. The message says why."""


def some(keys: Iterable[str], most: int = 6) -> str:
    ordered = sorted(keys)
    return ", ".join(ordered[:most]) + (f" and {len(ordered) - most} more" if len(ordered) > most else "")
