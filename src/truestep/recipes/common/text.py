"""Reading lines and lists of names from UTF-8 text files."""

import gzip
import re
import unicodedata
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path

from truestep.errors import InputError

MAX_LINE_CHARACTERS = 1_000_000
MAX_NAMES = 100_000
_ZERO_WIDTH = dict.fromkeys(map(ord, "\u200b\u2060\ufeff"))
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")
"""Matches a byte that is not UTF-8, or a NUL, which is how UTF-16 looks when read as UTF-8."""


def tidy(text: str) -> str:
    """Strip `text` and compose its accents (NFC), which macOS stores as separate characters."""
    return unicodedata.normalize("NFC", text).strip()


def plain_spaces(label: str) -> str:
    """Return `label` with one plain space for each run of any spaces, and none of zero width."""
    return " ".join(label.translate(_ZERO_WIDTH).split())


def read_lines(path: Path, *, most: int | None = None, tidied: bool = True) -> list[str]:
    """Return a text file's lines, empty ones included. LF, CRLF and CR each end a line.

    Each line is stripped and normalised to NFC, or with `tidied=False` loses only its line ending.
    A file of more than `most` lines is refused.
    """
    lines = read_raw_lines(path, most=most)
    return [tidy(line) if tidied else line.rstrip("\r\n") for line in lines]


def read_aligned_lines(path: Path) -> list[str]:
    """Return the lines of one side of a parallel corpus, without stripping or normalising them.

    Only LF and CRLF end a line. A stray CR becomes a space, so that the sides stay aligned.
    """
    return aligned_lines(read_raw_lines(path, newline="\n"), str(path))


def aligned_lines(raw_lines: Iterable[str], origin: str) -> list[str]:
    """Strip the endings from lines that were split at LF alone, as `wc -l` counts lines.

    A CR inside a line becomes a space. Crawled corpora have stray CRs inside sentences, and a
    break there would pair every later line with the wrong translation. `origin` is for messages.
    """
    lines = [line.rstrip("\r\n") for line in raw_lines]
    if len(lines) == 1 and "\r" in lines[0]:
        raise InputError(
            f"{origin} is a single line, since CR alone does not end a line here. Save the text "
            "with LF or CRLF line endings."
        )
    return [line.replace("\r", " ") for line in lines]


def read_raw_lines(path: Path, *, most: int | None = None, newline: str = "") -> list[str]:
    """Return a UTF-8 file's lines with their endings, as `csv.reader` needs them.

    A file named `.gz` is decompressed, and a byte-order mark is dropped. `newline` is passed to
    `open`. Text that is not UTF-8, an over-long line, or more than `most` lines raise `InputError`.
    """
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is not a regular file.")
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    lines: list[str] = []
    try:
        # Strict decoding fails on a whole buffer, so the message could not name the line.
        with opener(
            path, "rt", encoding="utf-8-sig", errors="surrogateescape", newline=newline
        ) as file:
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
    """Quote the first `most` names for a message, and say how many more there are."""
    more = f" and {len(names) - most:,} more" if names[most:] else ""
    return ", ".join(map(repr, names[:most])) + more


def read_names(path: Path) -> list[str]:
    """Read a file with one class name on each line. Skip empty lines, and refuse a repeat."""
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
