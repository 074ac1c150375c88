"""Reading files that hold both sides of each sentence pair: TSV, CSV and JSON Lines."""

import json
import logging
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from truestep.errors import InputError
from truestep.recipes.common.tables import Row, parse_rows
from truestep.recipes.common.text import read_aligned_lines, read_lines, read_raw_lines, some, tidy

logger = logging.getLogger("truestep")

FORMATS = ("tsv", "csv", "jsonl", "json")
SIDE_NAMES = (("src", "tgt"), ("source", "target"), ("src", "trg"))
_LANGUAGE = re.compile(
    "arabic|bengali|chinese|czech|danish|dutch|english|finnish|french|german|greek|hebrew|hindi|"
    "hungarian|indonesian|italian|japanese|korean|persian|polish|portuguese|romanian|russian|"
    "spanish|swahili|swedish|tamil|thai|turkish|ukrainian|urdu|vietnamese|eng|deu|fra|spa|zho",
    re.IGNORECASE,
)
_QUOTED = re.compile(r'"((?:[^"]|"")*)"')
_QUOTED_CELL = re.compile(r'(?<![^\t\n])"(?:[^"]|"")*+"(?![^\t\n])')

Sides = tuple[list[str], list[str]]


def format_of(path: Path) -> str:
    """Return a file's extension in lower case, without the dot and ignoring a final `.gz`."""
    return path.name.lower().removesuffix(".gz").rpartition(".")[2]


def read_pair_file(path: Path, languages: tuple[str, str], line_breaks: bool = True) -> Sides:
    """Return the source and target sentences in a TSV, CSV or JSON Lines file.

    A file with an unknown extension is read as TSV. `line_breaks` is `tsv_line_breaks`.
    """
    if format_of(path) in ("jsonl", "json"):
        return _read_json_lines(path, languages)
    rows = _csv_rows(path) if format_of(path) == "csv" else _tsv_rows(path, line_breaks)
    headers = ((row, _side_names(row.cells, languages)) for row in rows[:10])
    header, names = next(((row, names) for row, names in headers if names), (None, None))
    if header and names:
        columns = [header.cells.index(name) for name in names]
        rows = [row for row in rows if row.line > header.line and row.cells != header.cells]
        width = len(header.cells)
    else:
        width = max(Counter(len(row.cells) for row in rows).most_common(1), default=(0, 0))[0]
        columns = _sentence_columns(path, rows, width, languages)
    if wide := next((row for row in rows if any(row.cells[width:])), None):
        raise InputError(
            f"{path}:{wide.line}: the row has more cells than the others' {width}. "
            "Does a sentence hold the separator?"
        )
    sources, targets = ([_one_line(row.cell(column)) for row in rows] for column in columns)
    return sources, targets


def are_languages(pair: tuple[str, str]) -> bool:
    """Return whether a table's first pair is rather a header, since it names two languages."""
    first, second = (_LANGUAGE.fullmatch(cell) for cell in pair)
    return bool(first and second) and pair[0].casefold() != pair[1].casefold()


def _one_line(text: str) -> str:
    return tidy(re.sub(r"[\r\n]+", " ", text))


def _side_names(names: Iterable[str], languages: tuple[str, str]) -> list[str] | None:
    """Return the two column names or keys that mean source and target, or None if absent."""
    spelling = {name.casefold(): name for name in names}
    for sides in ([language.casefold() for language in languages], *SIDE_NAMES):
        if spelling.keys() >= set(sides):
            return [spelling[side] for side in sides]
    return None


def _sentence_columns(
    path: Path, rows: list[Row], width: int, languages: tuple[str, str]
) -> list[int]:
    """Choose source and target in a table with no header: the first two non-numeric columns."""
    columns = [
        c for c in range(width) if not all(row.cell(c).isdecimal() for row in rows[1:] or rows)
    ]
    if len(columns) < 2:
        raise InputError(f"{path} must have two columns, with a sentence and its translation.")
    first = [rows[0].cell(column) for column in columns[:2]]
    if all(re.fullmatch(r"[a-z]{2}", cell) for cell in first):
        raise InputError(
            f"{path} has the columns {some(first)}, and not {some(languages)}. Set "
            "source_language and target_language."
        )
    message = "%s has no header that names the sides, so it is read from %.60r to %.60r."
    logger.info(message, path, *first)
    return columns[:2]


def _csv_rows(path: Path) -> list[Row]:
    """Parse a CSV file with the delimiter that gives the most rows of equal width."""
    lines = read_raw_lines(path)

    def regularity(delimiter: str) -> int:
        widths = Counter(len(row.cells) for row in parse_rows(path, lines[:200], delimiter))
        return max((count for width, count in widths.items() if width > 1), default=0)

    return parse_rows(path, lines, max("\t;,", key=regularity))


def _tsv_rows(path: Path, line_breaks: bool) -> list[Row]:
    """Parse a TSV file. Quotes are ordinary text, unless a spreadsheet has quoted the cells."""
    lines = read_aligned_lines(path)
    if line_breaks and _has_quoted_line_breaks(lines):
        return parse_rows(path, [f"{line}\n" for line in lines], "\t")
    rows = [Row(n, [tidy(cell) for cell in line.split("\t")]) for n, line in enumerate(lines, 1)]
    rows = [row for row in rows if any(row.cells)]
    with_quotes = [cell for row in rows for cell in row.cells if '"' in cell]
    every_cell = len(with_quotes) == sum(bool(cell) for row in rows for cell in row.cells)
    is_doubled = any('""' in cell for cell in with_quotes)
    is_quoted = (every_cell or is_doubled) and all(map(_QUOTED.fullmatch, with_quotes))
    return parse_rows(path, lines, "\t") if is_quoted else rows


def _has_quoted_line_breaks(lines: list[str]) -> bool:
    """Return whether the rows get more even if a quoted cell may go on in the next line.

    In a corpus whose quotes are text, such a reading would merge rows into uneven ones.
    """

    def uneven(rows: list[str]) -> int:
        widths = Counter(row.count("\t") for row in rows if row.strip())
        return widths.total() - max((n for tabs, n in widths.items() if tabs), default=0)

    joined = _QUOTED_CELL.sub(lambda cell: cell[0].replace("\n", " "), "\n".join(lines))
    quotes_are_marks = '"' not in _QUOTED_CELL.sub("", joined)
    return quotes_are_marks and uneven(joined.split("\n")) < uneven(lines)


def _read_json_lines(path: Path, languages: tuple[str, str]) -> Sides:
    sides: Sides = [], []
    for number, line in enumerate(read_lines(path), 1):
        if not line:
            continue
        try:
            row = json.loads(line)
            row = row.get("translation", row)
            names = _side_names(row.keys(), languages)
        except (ValueError, RecursionError, AttributeError):
            raise InputError(f"{path}:{number}: each line must be one JSON object.") from None
        if names is None:
            raise InputError(
                f"{path}:{number}: the object has the keys {some(list(row))}, and not "
                f"{some(languages)}. Set source_language and target_language."
            )
        for side, name in zip(sides, names, strict=True):
            if not isinstance(text := row[name] or "", str):
                raise InputError(f"{path}:{number}: {name!r} must be text, but is {text!r:.60}.")
            side.append(_one_line(text.encode(errors="replace").decode()))
    return sides
