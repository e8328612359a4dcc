"""Keeps passwords and signatures in URLs out of files, logs and messages.

For example, `https://ada:pw@host/a.txt?sig=abc` becomes `https://REDACTED@host/a.txt?REDACTED`. A config holds only
this redacted URL. The secret stays in the memory of the process, and `reveal` puts it back just before a request.
"""

import hashlib
import re
import urllib.parse
from dataclasses import dataclass, field

REDACTED = "REDACTED"


def _compile_url(terminators: str) -> re.Pattern[str]:
    """Returns a pattern for a URL that ends before any of these characters. The URL may be followed by `@WEIGHT`."""
    return re.compile(
        r"(?P<scheme>\b[a-z][a-z0-9+.-]*://)"
        rf"(?:(?P<user>[^/?{terminators}]+)@)?"
        rf"(?P<host>[^/?{terminators}]*)"
        rf"(?P<path>[^?{terminators}]*)"
        rf"(?:\?(?P<query>[^{terminators}]*?))?"
        r"(?P<weight>@[\d.]+(?:e-?\d+)?)?"
        rf"(?=[{terminators}]|$)",
        re.IGNORECASE,
    )


_URL_IN_TEXT = _compile_url(r"\s'\"")
_WHOLE_URL = _compile_url(r"\n")  # a setting is one URL, which may contain spaces and quotes
_HARMLESS_PARAMETERS = ("download", "dl", "raw", "export", "format", "ref", "revision")
# These query parameters change whenever a URL is signed again, although it still names the same file.
_SIGNATURE_PARAMETER = re.compile(
    r"x-(amz|goog)-.*|.*(signature|token|key|keyid|accessid|secret|password|expires)|policy|key-pair-id|sig|s[eprtv]|sk.*",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Secret:
    """A string that is left out of every `repr`."""

    value: str = field(repr=False)


# A `user:password` is stored under its host and under its redacted URL. A query is stored under its redacted URL.
_secrets: dict[str, Secret] = {}


def redact(text: str) -> str:
    """Returns the text with the secrets of all its URLs removed. The secrets are not remembered."""

    def replace(url: re.Match[str]) -> str:
        redacted, _ = _split_off_secrets(url)
        return redacted

    return _URL_IN_TEXT.sub(replace, text)


def hide_secrets(setting: str) -> str:
    """Redacts a setting that may be a URL, and remembers its secrets so that `reveal` can restore them."""

    def hide(url: re.Match[str]) -> str:
        redacted, secrets = _split_off_secrets(url)
        _secrets.update(secrets)
        return redacted

    return _WHOLE_URL.sub(hide, setting)


def reveal(redacted: str) -> str:
    """Returns the URL as the user gave it. Raises `KeyError` if this process has never seen its secrets."""

    def restore(url: re.Match[str]) -> str:
        user = url["user"]
        if user == REDACTED:
            secret = _secrets.get(_format_url(url, REDACTED, None))
            if secret is None:  # for example, a file that was found by listing a folder on this host
                secret = _secrets[url["scheme"] + url["host"]]
            user = secret.value
        query = url["query"]
        if query and query.startswith(REDACTED):
            query = _secrets[_format_url(url, url["user"], query)].value
        return _format_url(url, user, query) + (url["weight"] or "")

    return _WHOLE_URL.sub(restore, redacted)


def _split_off_secrets(url: re.Match[str]) -> tuple[str, dict[str, Secret]]:
    """Returns the redacted URL, and the entries for `_secrets` that can restore it."""
    secrets = {}
    is_http = url["scheme"].lower().startswith("http")

    user = url["user"]
    # Over HTTP, a user name alone may be an access token. In other protocols it is only a name.
    if user and user != REDACTED and (is_http or ":" in user):
        secrets[url["scheme"] + url["host"]] = Secret(user)
        secrets[_format_url(url, REDACTED, None)] = Secret(user)
        user = REDACTED

    query = url["query"]
    # Outside HTTP, a question mark may be the wildcard of a glob.
    if query and (is_http or "=" in query):
        parameters = urllib.parse.parse_qsl(query, keep_blank_values=True)
        if not all(name in _HARMLESS_PARAMETERS or name.startswith(REDACTED) for name, _ in parameters):
            placeholder = _make_placeholder(parameters)
            secrets[_format_url(url, user, placeholder)] = Secret(query)
            query = placeholder
    return _format_url(url, user, query) + (url["weight"] or ""), secrets


def _make_placeholder(parameters: list[tuple[str, str]]) -> str:
    """Returns what replaces a query. It tells `?id=1` from `?id=2`, but stays the same under a new signature."""
    identifying = [(name, value) for name, value in parameters if not _SIGNATURE_PARAMETER.fullmatch(name)]
    if not identifying:
        return REDACTED
    digest = hashlib.sha256(repr(identifying).encode()).hexdigest()
    return f"{REDACTED}-{digest[:8]}"


def _format_url(url: re.Match[str], user: str | None, query: str | None) -> str:
    """Returns the matched URL with this user and this query in place of its own."""
    text = url["scheme"]
    if user:
        text += f"{user}@"
    text += url["host"] + url["path"]
    if query is not None:
        text += f"?{query}"
    return text
