"""URLs that hold a password or a signature.

Settings keep only a URL's clean form, so no file, log or message can have the secret. The secret stays in this
process's memory, and is put back only to make a request.
"""

import hashlib
import re
import urllib.parse
from dataclasses import dataclass, field

REDACTED = "REDACTED"


def _compile_url(ends: str) -> re.Pattern[str]:
    """For a URL that any of these characters ends."""
    return re.compile(
        rf"(?P<scheme>\b[a-z][a-z0-9+.-]*://)(?:(?P<user>[^/?{ends}]+)@)?(?P<host>[^/?{ends}]*)(?P<path>[^?{ends}]*)"
        rf"(?:\?(?P<query>[^{ends}]*?))?(?P<weight>@[\d.]+(?:e-?\d+)?)?(?=[{ends}]|$)",
        re.IGNORECASE,
    )


_URL_IN_TEXT, _WHOLE_URL = _compile_url(r"\s'\""), _compile_url(r"\n")
_HARMLESS_PARAMETERS = ("download", "dl", "raw", "export", "format", "ref", "revision")
# These change when a URL is signed anew, and the file stays the same.
_SIGNATURE_PARAMETER = re.compile(
    r"x-(amz|goog)-.*|.*(signature|token|key|keyid|accessid|secret|password|expires)|policy|key-pair-id|sig|s[eprtv]|sk.*",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Secret:
    """Shows nothing when it is printed."""

    value: str = field(repr=False)


_secrets: dict[str, Secret] = {}  # by the clean start of a URL, or by a whole clean URL for its query


def redact(text: str) -> str:
    """The text with each URL in its clean form."""
    return _URL_IN_TEXT.sub(lambda url: _clean(url)[0], text)


def hide_secrets(setting: str) -> str:
    """A value that may be a URL, in its clean form. `reveal` undoes this."""

    def hide(url: re.Match[str]) -> str:
        clean, secrets = _clean(url)
        _secrets.update(secrets)
        return clean

    return _WHOLE_URL.sub(hide, setting)


def reveal(clean: str) -> str:
    """The URL as it was given, for a request. Raises KeyError if this process was not given it."""

    def restore(url: re.Match[str]) -> str:
        user, query = url["user"], url["query"]
        if user == REDACTED:
            user = (_secrets.get(_join(url, REDACTED, None)) or _secrets[url["scheme"] + url["host"]]).value
        if query and query.startswith(REDACTED):
            query = _secrets[_join(url, url["user"], query)].value
        return _join(url, user, query) + (url["weight"] or "")

    return _WHOLE_URL.sub(restore, clean)


def _clean(url: re.Match[str]) -> tuple[str, dict[str, Secret]]:
    user, query, secrets = url["user"], url["query"], {}
    is_http = url["scheme"].lower().startswith("http")
    if user and user != REDACTED and (is_http or ":" in user):  # elsewhere, a name alone is no secret
        secrets[url["scheme"] + url["host"]] = secrets[_join(url, REDACTED, None)] = Secret(user)
        user = REDACTED
    parameters = urllib.parse.parse_qsl(query or "", keep_blank_values=True)
    is_query = is_http or "=" in (query or "")  # elsewhere, a question mark may belong to a glob
    if is_query and not all(name in _HARMLESS_PARAMETERS or name.startswith(REDACTED) for name, _ in parameters):
        lasting = [(name, value) for name, value in parameters if not _SIGNATURE_PARAMETER.fullmatch(name)]
        tag = f"-{hashlib.sha256(repr(lasting).encode()).hexdigest()[:8]}" if lasting else ""  # tells files apart
        secrets[_join(url, user, REDACTED + tag)] = Secret(query)
        query = REDACTED + tag
    return _join(url, user, query) + (url["weight"] or ""), secrets


def _join(url: re.Match[str], user: str | None, query: str | None) -> str:
    start = url["scheme"] + (f"{user}@" if user else "") + url["host"]
    return start + url["path"] + ("" if query is None else f"?{query}")
