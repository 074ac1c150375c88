"""Removing credentials from text that a library has written, before it is logged or raised."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

_SECRET_NAME = re.compile("key|secret|token|password|credential|connection_string", re.IGNORECASE)
_LOGIN_OR_QUERY = re.compile(r"(?<=://)\S*(?=@)|(?<=\?)\S*=[^\s'\"]*")
_SHORTEST_SECRET = 4


def without_secrets(text: str, options: Mapping[str, Any] | None = None) -> str:
    """Return `text` with `***` in place of each secret, and of each URL's login and query.

    A secret is the value of an environment variable, or of an entry in `options` at any depth,
    whose name has a word such as "key", "token" or "password" in it.
    """
    secrets = [*_secrets_in(options or {}), *_secrets_in(os.environ)]
    for secret in sorted(secrets, key=len, reverse=True):  # One secret may contain another.
        text = text.replace(secret, "***")
    return _LOGIN_OR_QUERY.sub("***", text)


def _secrets_in(options: Mapping[str, Any], all_are_secret: bool = False) -> Iterator[str]:
    for name, value in options.items():
        is_secret = all_are_secret or bool(_SECRET_NAME.search(str(name)))
        if isinstance(value, Mapping):
            yield from _secrets_in(value, is_secret)
        elif is_secret and isinstance(value, str) and len(value) >= _SHORTEST_SECRET:
            yield value
