"""Reading files one record at a time: JSON, CSV, TSV, Parquet and Arrow.

JSON and CSV are parsed by Python's own modules. Arrow would infer one type for each column, and so
change the text to learn: it parses dates, turns 1 into 1.0, and merges objects of different shapes.
"""

import csv
import gzip
import hashlib
import itertools
import json
import re
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from truestep.errors import InputError
from truestep.recipes.common.hub import reading, require_datasets
from truestep.recipes.common.tables import DELIMITERS

TEXT_SUFFIXES = (".txt", ".md")
RECORD_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".arrow")
SUFFIXES = (*RECORD_SUFFIXES, *TEXT_SUFFIXES)
MAX_RECORD_CHARACTERS = 100_000_000

_BLOCK_CHARACTERS = 1 << 16
_ROWS_AT_ONCE = 256
_MOST_LINES_ABOVE_HEADER = 20
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")
_BLANK = re.compile(r"[\s\ufeff]*")
_SURROGATE_ESCAPE = re.compile(r"\\u[dD]")

Record = dict[str, Any]


def suffix_of(file: Path) -> str:
    """Return a file's suffix in lower case, with the dot and ignoring a final `.gz`."""
    return Path(file.name.lower().removesuffix(".gz")).suffix


def content_hash(file: Path) -> str:
    """Return a hash of all that decides the file's records."""
    _check_regular(file)
    with file.open("rb") as opened:
        return suffix_of(file) + hashlib.file_digest(opened, "sha256").hexdigest()


def read_records(file: Path, headings: Collection[str]) -> Iterator[tuple[str, Record]]:
    """Yield each record with its origin, which is "FILE:LINE" or "FILE: record N".

    Args:
        file: The file, whose suffix gives its format.
        headings: The names of columns, in lower case, by which a table's header is recognised.
    """
    if suffix_of(file) in (".parquet", ".arrow"):
        yield from _arrow_rows(file)
    elif suffix_of(file) in (".csv", ".tsv"):
        yield from _table_rows(file, headings)
    elif suffix_of(file) in RECORD_SUFFIXES:
        for origin, value in _json_values(file):
            if not isinstance(value, dict):
                raise InputError(f"{origin}: a record must be one JSON object, not {shown(value)}.")
            yield origin, value
    else:
        raise InputError(f"{file}: the name must end in {', '.join(SUFFIXES)}, or that and .gz.")


def read_blocks(path: Path) -> Iterator[str]:
    """Yield a UTF-8 file's text in blocks of a bounded size, with "\\n" for each line ending."""
    with _opened(path) as file:
        line = 1
        while block := file.read(_BLOCK_CHARACTERS):
            _check_text(path, block, line)
            line += block.count("\n")
            yield block


def parse_json(origin: str, text: str, what: str) -> Any:
    """Return the value in the JSON `text`. `what` says what it should be, for a message."""
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        raise InputError(f"{origin}: {what} ({error.msg}, column {error.colno}).") from None
    except (ValueError, RecursionError):
        raise _too_deep(origin) from None
    if _SURROGATE_ESCAPE.search(text):
        _check_characters(origin, value)
    return value


def shown(value: Any) -> str:
    """Return the start of `value` as JSON, for a message."""
    return json.dumps(value, ensure_ascii=False, default=repr)[:60]


def _json_values(path: Path) -> Iterator[tuple[str, Any]]:
    """Yield (origin, value) from JSON Lines, from an array, or from indented objects."""
    starts = (block.lstrip("\ufeff \t\n") for block in read_blocks(path))
    if re.match(r"\[|\{\s*\n", next(filter(None, starts), "")):
        yield from _JsonStream(path).values()
        return
    name = str(path)
    for number, line in enumerate(_lines(path), 1):
        # Concatenated files have a byte-order mark wherever one of them began.
        if line := line.removeprefix("\ufeff").rstrip():
            origin = f"{name}:{number}"
            yield origin, parse_json(origin, line, "each line must be one JSON object")


class _JsonStream:
    """A reader of a JSON array, or of a series of objects, that holds one record at a time."""

    def __init__(self, path: Path) -> None:
        self._path, self._blocks = path, read_blocks(path)
        self._text, self._position, self._lines_before = "", 0, 0
        self._decode = json.JSONDecoder().raw_decode

    def values(self) -> Iterator[tuple[str, Any]]:
        is_array = self._takes("[")
        for number in itertools.count(1):
            origin = f"{self._path}: record {number}"
            if self._takes("]") if is_array else not self._next_character():
                break
            if is_array and number > 1 and not self._takes(","):
                raise InputError(f"{origin}: a comma or the array's closing ] is missing.")
            yield origin, self._value(origin)
        if self._next_character():
            raise InputError(f"{self._path}: more follows the end of the JSON array.")

    def _value(self, origin: str) -> Any:
        self._next_character()
        while True:
            try:
                value, end = self._decode(self._text, self._position)
                break
            except json.JSONDecodeError as error:
                line = self._lines_before + error.lineno
                is_cut = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if len(self._text) - self._position > MAX_RECORD_CHARACTERS:
                    raise _too_long(origin) from None
                if not (is_cut and self._read_more()):
                    cause = f"{error.msg}, line {line}"
                    raise InputError(f"{origin}: it must be one JSON object ({cause}).") from None
            except (ValueError, RecursionError):
                raise _too_deep(origin) from None
        if _SURROGATE_ESCAPE.search(self._text, self._position, end):
            _check_characters(origin, value)
        self._position = end
        return value

    def _takes(self, character: str) -> bool:
        """Move past `character` if it comes next, and return whether it did."""
        is_next = self._next_character() == character
        self._position += is_next
        return is_next

    def _next_character(self) -> str:
        """Move past white space, and return the next character, or "" at the end of the file."""
        while True:
            self._position = _BLANK.match(self._text, self._position).end()  # type: ignore[union-attr]
            if self._position < len(self._text) or not self._read_more():
                return self._text[self._position : self._position + 1]

    def _read_more(self) -> bool:
        """Double the unread text, so that a long record is parsed only a few times over."""
        self._lines_before += self._text.count("\n", 0, self._position)
        rest = self._text[self._position :]
        more = "".join(itertools.islice(self._blocks, len(rest) // _BLOCK_CHARACTERS + 1))
        self._text, self._position = rest + more, 0
        return bool(more)


def _table_rows(path: Path, headings: Collection[str]) -> Iterator[tuple[str, Record]]:
    """Yield the rows below the header of a CSV or TSV file. Their cells are not stripped."""
    lines = _lines(path)
    first = list(itertools.islice(lines, _MOST_LINES_ABOVE_HEADER))
    if not any(map(str.strip, first)):
        return
    above, delimiter = _header_of(first, headings)
    reader = csv.reader(
        itertools.chain(first[above:], lines),
        delimiter=delimiter,
        skipinitialspace=f"{delimiter} " in first[above],
        strict=True,
    )
    names: list[str] = []
    while True:
        origin = f"{path}:{above + reader.line_num + 1}"
        usual_limit = csv.field_size_limit(MAX_RECORD_CHARACTERS)
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise InputError(f"{origin}: {error}. Is a quote left open, or not doubled?") from None
        finally:
            csv.field_size_limit(usual_limit)
        if cells is None:
            return
        if not names:
            names = [cell.strip().lower() for cell in cells]
            if twice := [name for name in headings if names.count(name) > 1]:
                raise InputError(f"{origin}: two columns are called {twice[0]!r}. Rename one.")
        elif any(map(str.strip, cells[len(names) :])):
            raise InputError(
                f"{origin}: the row has {len(cells)} cells, but the header has {len(names)}. Put "
                f"a cell that contains {delimiter!r} in double quotes."
            )
        elif any(map(str.strip, cells)):
            yield origin, dict(zip(names, cells, strict=False))


def _header_of(lines: list[str], headings: Collection[str]) -> tuple[int, str]:
    """Return the index of the header among a table's first `lines`, and its delimiter.

    The header is the first line that is not blank, unless that is a title: a line with fewer cells
    than a later line that names a known column.
    """

    def cells(line: str, delimiter: str) -> list[str]:
        return [cell for part in line.split(delimiter) if (cell := part.strip('" \t\n').lower())]

    for index, line in enumerate(lines):
        known = {each: sum(cell in headings for cell in cells(line, each)) for each in DELIMITERS}
        delimiter = max(known, key=known.__getitem__)
        width = len(cells(line, delimiter))
        if known[delimiter] and all(len(cells(each, delimiter)) < width for each in lines[:index]):
            return index, delimiter
    index = next(index for index, line in enumerate(lines) if line.strip())
    return index, max(DELIMITERS, key=lines[index].count)


def _batches(path: Path) -> Iterator[Any]:
    """Yield the rows of a Parquet file, or of an Arrow file of `datasets`, a few at a time."""
    require_datasets(path)
    import pyarrow.ipc
    import pyarrow.parquet

    _check_regular(path)
    if suffix_of(path) == ".arrow":
        with pyarrow.OSFile(str(path)) as stream:
            yield from pyarrow.ipc.open_stream(stream)
    else:
        with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            yield from file.iter_batches(_ROWS_AT_ONCE, use_threads=False)


def _arrow_rows(file: Path) -> Iterator[tuple[str, Record]]:
    numbers = itertools.count(1)
    with reading(file):
        for table in _batches(file):
            kinds = {field.name: field.type for field in table.schema}
            for row in table.to_pylist():
                record = {key: _as_written(value, kinds[key]) for key, value in row.items()}
                yield f"{file}: record {next(numbers)}", record


def _as_written(value: Any, kind: Any) -> Any:
    """Return a value of the Arrow type `kind` as the JSON value that it was made from.

    Arrow gives each object the keys of all objects in its column, so null keys are removed.
    """
    if isinstance(value, str):
        is_json = getattr(kind, "extension_name", "") == "arrow.json"
        return json.loads(value) if is_json else value
    if isinstance(value, dict):
        return {k: _as_written(v, kind.field(k).type) for k, v in value.items() if v is not None}
    if isinstance(value, list) and hasattr(kind, "item_type"):  # Arrow's map
        return {key: _as_written(item, kind.item_type) for key, item in value}
    if isinstance(value, list):
        return [_as_written(item, kind.value_type) for item in value]
    return value


def _lines(path: Path) -> Iterator[str]:
    with _opened(path) as file:
        for number in itertools.count(1):
            if not (line := file.readline(MAX_RECORD_CHARACTERS + 1)):
                return
            if len(line) > MAX_RECORD_CHARACTERS:
                raise _too_long(f"{path}:{number}")
            _check_text(path, line, number)
            yield line


@contextmanager
def _opened(path: Path) -> Iterator[IO[str]]:
    _check_regular(path)
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        # Strict decoding fails on a whole buffer, so the message could not name the line.
        with opener(path, "rt", encoding="utf-8-sig", errors="surrogateescape") as file:
            yield file
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is not a whole gzip file ({error}). Copy it again.") from None


def _check_regular(path: Path) -> None:
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is not a regular file.")


def _check_text(path: Path, text: str, first_line: int) -> None:
    if ("\0" in text or not text.isascii()) and (found := _NOT_TEXT.search(text)):
        line = first_line + text.count("\n", 0, found.start())
        raise InputError(f"{path} is not UTF-8 text, from line {line}. Save it as UTF-8.")


def _check_characters(origin: str, value: Any) -> None:
    try:
        json.dumps(value, ensure_ascii=False).encode()
    except UnicodeError:
        raise InputError(f"{origin}: a \\u escape is half of a character. Remove it.") from None
    except RecursionError:
        raise _too_deep(origin) from None


def _too_deep(origin: str) -> InputError:
    return InputError(f"{origin}: it nests too deeply, or a number is too long.")


def _too_long(origin: str) -> InputError:
    return InputError(
        f"{origin}: it is longer than the limit of {MAX_RECORD_CHARACTERS:,} characters."
    )
