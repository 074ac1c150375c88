"""Opening the `Storage` for a path or a URL."""

import os
import re
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Any

from truestep._support.credentials import masked_urls
from truestep.checkpoint.storage.base import Storage
from truestep.checkpoint.storage.client import Client
from truestep.checkpoint.storage.disk import Disk
from truestep.checkpoint.storage.object_calls import Objects
from truestep.checkpoint.storage.objects import ObjectStore
from truestep.errors import InputError

Location = str | os.PathLike[str]

_URL = re.compile(r"([a-zA-Z][\w+.-]*::)*[a-zA-Z][\w+.-]+://.*", re.DOTALL)


def resolve(location: Location) -> Path | str:
    """Return a remote URL as text, and a local path or `file://` URL as a `Path`."""
    text = os.fspath(location) if not _URL.fullmatch(str(location)) else str(location)
    if isinstance(location, PurePath) and (match := re.match(r"(\w\w+):/(?!/)", text)):
        from fsspec import available_protocols

        # `Path("s3://bucket")` has lost a slash.
        if match[1] in available_protocols():
            text = text.replace(":/", ":///" if match[1] in ("file", "local") else "://", 1)
    if not _URL.fullmatch(text):
        return Path(text)
    scheme, _, rest = text.partition("://")
    if scheme in ("file", "local"):
        return Path(rest)
    if masked_urls(text) != text or "?" in text:
        raise InputError(
            f"The {scheme}:// URL holds a password, a token, a fragment or a query, which would "
            "reach logs. Give credentials in storage_options, or where the store's library "
            "looks for them."
        )
    if not rest.strip("/"):
        raise InputError(f"{text} names no bucket or folder. Write it as {scheme}://bucket/run.")
    return text.rstrip("/")


def open_storage(location: Location, storage_options: Mapping[str, Any] | None = None) -> Storage:
    """Return the `Storage` for the folder at a path or an fsspec URL.

    Args:
        location: The folder's path or URL. The folder need not exist.
        storage_options: Options for the URL's file system, such as its endpoint or credentials.
    """
    if storage_options is not None and not isinstance(storage_options, Mapping):
        kind = type(storage_options).__name__
        raise InputError(f"storage_options must be a dict, got a {kind}.")
    where = resolve(location)
    if isinstance(where, Path):
        return Disk(where)
    client = Client(where, storage_options or {})
    return ObjectStore(where, Objects(client, client.root))
