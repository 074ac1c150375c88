"""Paths as users type them."""

import re
from pathlib import Path

from truestep.errors import InputError

_HUB_NAME = re.compile(
    r"(?P<scheme>hf:/+datasets/)?(?P<name>(?P<owner>\w[\w.-]*)/\w[\w.-]*(:[\w.-]+)?(@[\w./-]+)?)",
    re.ASCII,
)


def hub_name(path: Path) -> str | None:
    """Return OWNER/NAME[:SUBSET][@REVISION] if `path` names a data set on the Hugging Face Hub.

    It does if it starts with `hf://datasets/`, or if the current folder has no entry OWNER.
    Nothing is looked up on the Hub.
    """
    match = _HUB_NAME.fullmatch(path.as_posix())
    if match is None or len(match["name"]) > 255:
        return None
    return match["name"] if match["scheme"] or not Path(match["owner"]).exists() else None


def expand(path: str | Path) -> Path:
    """Return `path` with a leading `~` or `~user` replaced by that home folder."""
    if "\0" in str(path):
        raise InputError(f"the path {str(path)!r} holds a NUL character. Remove it.")
    try:
        return Path(path).expanduser()
    except RuntimeError:
        raise InputError(
            f"{path} starts in the home of {Path(path).parts[0][1:]!r}, but there is no such user."
        ) from None
