"""The bridge's one exception."""


class BridgeError(ValueError):
    """A file, config or set of tensors that cannot be converted. The message says why."""
