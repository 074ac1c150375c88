"""Lines of text and lists of names, as editors save them."""

import gzip
import re
import unicodedata
import zlib
from collections.abc import Sequence
from pathlib import Path

from truestep.errors import InputError

MAX_LINE_CHARACTERS = 1_000_000
MAX_NAMES = 100_000
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")
"""A byte that did not decode, or a NUL: UTF-16 without a byte-order mark decodes, as nonsense."""


def tidy(text: str) -> str:
    """Without surrounding space, and with accents composed (macOS stores them apart)."""
    return unicodedata.normalize("NFC", text).strip()


def read_lines(path: Path, *, most: int | None = None, tidied: bool = True) -> list[str]:
    """The tidied lines of a UTF-8 file, gzipped if it is named so. Empty lines keep their place.

    LF and CRLF end a line. CR does so only in a file without them, and is otherwise a space. So
    neither it, nor a form feed or U+2028, can shift parallel text.
    """
    pieces = read_raw_lines(path, most=most)
    cr_ends_lines = not any(piece.endswith("\n") for piece in pieces)
    lines, start = [], ""
    for piece in pieces:
        if piece.endswith("\r") and not cr_ends_lines:
            start += f"{piece[:-1]} "
        else:
            lines.append(start + piece)
            start = ""
    lines += [start] if start else []
    return [tidy(line) if tidied else line.rstrip("\r\n") for line in lines]


def read_raw_lines(path: Path, *, most: int | None = None) -> list[str]:
    """A file's text, cut after each LF, CRLF and CR, and checked against the limits."""
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is not a regular file.")
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    lines: list[str] = []
    try:
        with opener(path, "rt", encoding="utf-8-sig", errors="surrogateescape", newline="") as file:
            while line := file.readline(MAX_LINE_CHARACTERS + 1):
                if len(line) > MAX_LINE_CHARACTERS:
                    raise InputError(
                        f"{path}:{len(lines) + 1}: the line is longer than the limit of "
                        f"{MAX_LINE_CHARACTERS:,} characters."
                    )
                if len(lines) == most:
                    raise InputError(f"{path} has more than the limit of {most:,} lines.")
                if _NOT_TEXT.search(line):
                    raise InputError(
                        f"{path} is not UTF-8 text, from line {len(lines) + 1}. Save it as UTF-8."
                    )
                lines.append(line)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is not a whole gzip file ({error}). Copy it again.") from None
    return lines


def some(names: Sequence[str], most: int = 8) -> str:
    """The first few names, for a message."""
    more = f" and {len(names) - most:,} more" if names[most:] else ""
    return ", ".join(map(repr, names[:most])) + more


def read_names(path: Path) -> list[str]:
    """A list of classes, one a line. Empty lines don't count, and no name may come twice."""
    names: dict[str, int] = {}
    for number, name in enumerate(read_lines(path, most=MAX_NAMES), 1):
        if name in names:
            raise InputError(
                f"{path}:{number}: {name!r} is already on line {names[name]}. Rename one of them."
            )
        if name:
            names[name] = number
    if not names:
        raise InputError(f"{path} is empty. Write one class name on each line.")
    return list(names)
