"""Removing credentials from text and settings, before they are logged, raised or stored."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

_SECRET_NAME = re.compile("key|secret|token|password|credential|connection_string", re.IGNORECASE)
_LOGIN_OR_QUERY = re.compile(r"(?<=://)\S*(?=@)|(?<=\?)\S*=[^\s'\"]*")
_SHORTEST_SECRET = 4
# A URL that has been through `Path` has lost a slash.
_URL = re.compile(r"(?P<scheme>[a-zA-Z][\w+.-]+)(?P<slashes>:/+)(?P<rest>(?:(?!::\w+:/)[^\s'\"])*)")
_LOGIN = re.compile(r"[^/@]*:.*@|[^/]*@")
"""A password may hold a slash, and a token in place of a user's name may not."""
_HOST_AND_PORT = re.compile(r"[\w.-]*:\d+/")
_NAMES_BEFORE_AT = re.compile(
    r"abfss?|az|wasbs?|oci|s?ftp|ssh|smb|(web)?hdfs|postgres.*|m[sy]sql.*"
)
"""The schemes in which a login without a colon is the name of a user or a container."""


def without_secrets(text: str, options: Mapping[str, Any] | None = None) -> str:
    """Return `text` with `***` in place of each secret, and of each URL's login and query.

    A secret is the value of an environment variable, or of an entry in `options` at any depth,
    whose name has a word such as "key", "token" or "password" in it.
    """
    secrets = [*_secrets_in(options or {}), *_secrets_in(os.environ)]
    for secret in sorted(secrets, key=len, reverse=True):  # One secret may contain another.
        text = text.replace(secret, "***")
    return _LOGIN_OR_QUERY.sub("***", masked_urls(text))


def masked_urls(text: str) -> str:
    """Return `text` with `***` in place of each URL's secret login, query and fragment."""
    return _URL.sub(lambda url: _cleaned(url, "***"), text)


def without_url_secrets(value: Any) -> Any:
    """Return a setting's value without the secret login, query and fragment of its URLs.

    Dicts and lists are searched at any depth. A text counts as a URL only if it has no whitespace,
    so a prompt that quotes an address stays as it is.
    """
    if isinstance(value, dict):
        return {key: without_url_secrets(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [without_url_secrets(inner) for inner in value]
    if isinstance(value, str) and len(value.split()) == 1:
        return _URL.sub(lambda url: _cleaned(url, ""), value)
    return value


def _cleaned(url: re.Match[str], mask: str) -> str:
    """Return a URL with `mask` in place of each part that may be secret, or without that part."""
    scheme, slashes, rest = url.groups()
    login = None if len(slashes) > 3 or _HOST_AND_PORT.match(rest) else _LOGIN.match(rest)
    if login and (":" in login[0] or not _NAMES_BEFORE_AT.fullmatch(scheme)):
        rest = (mask and f"{mask}@") + rest[login.end() :]
    # In a web page's address, "#/" begins a path.
    rest = re.sub(r"(\?|#(?!/[^?=]*$)).+", lambda tail: mask and tail[1] + mask, rest)
    return scheme + slashes + rest


def _secrets_in(options: Mapping[str, Any], all_are_secret: bool = False) -> Iterator[str]:
    for name, value in options.items():
        is_secret = all_are_secret or bool(_SECRET_NAME.search(str(name)))
        if isinstance(value, Mapping):
            yield from _secrets_in(value, is_secret)
        elif is_secret and isinstance(value, str) and len(value) >= _SHORTEST_SECRET:
            yield value
