"""Lines of text and lists of names, as editors save them."""

import gzip
import unicodedata
import zlib
from pathlib import Path

from truestep.errors import InputError

MAX_LINE_CHARACTERS = 1_000_000
MAX_NAMES = 100_000


def tidy(text: str) -> str:
    """Without surrounding space, and with accents composed (macOS stores them apart)."""
    return unicodedata.normalize("NFC", text).strip()


def read_lines(path: Path, *, most: int | None = None) -> list[str]:
    """The tidied lines of a UTF-8 file, gzipped if it is named so. Empty lines keep their place.

    Only LF, CRLF and CR end a line, so a form feed or U+2028 can't shift parallel text.
    """
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    lines: list[str] = []
    try:
        with opener(path, "rt", encoding="utf-8-sig") as file:
            while line := file.readline(MAX_LINE_CHARACTERS + 1):
                if len(line) > MAX_LINE_CHARACTERS:
                    raise InputError(
                        f"{path}:{len(lines) + 1}: the line is longer than the limit of "
                        f"{MAX_LINE_CHARACTERS:,} characters."
                    )
                if len(lines) == most:
                    raise InputError(f"{path} has more than the limit of {most:,} lines.")
                if "\0" in line:  # UTF-16 without a byte-order mark decodes, as nonsense
                    raise UnicodeError
                lines.append(tidy(line))
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is not a whole gzip file ({error}). Copy it again.") from None
    return lines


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
