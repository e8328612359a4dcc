"""The one exception for a user's mistake."""


class UserError(Exception):
    """Something that the user can put right. The message names the value, the cause and the remedy."""

    status = 2
    """With which a command exits."""
