"""Paths as users type them."""

from pathlib import Path

from truestep.errors import InputError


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
