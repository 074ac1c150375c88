"""The classes of a segmentation data set, and the mask value that stands for each class."""

import logging
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from truestep.errors import InputError
from truestep.recipes.common.folders import is_printable
from truestep.recipes.common.inventory import Inventory
from truestep.recipes.common.tables import DELIMITERS, TOTALS, as_integer, parse_rows
from truestep.recipes.common.text import MAX_NAMES, read_names, read_raw_lines
from truestep.recipes.segment.masks import COLOUR, IGNORED, spelt, stored_value
from truestep.recipes.segment.settings import SegmentSettings

logger = logging.getLogger("truestep")

_LISTS = ("classes.txt", "label_colors.txt", "class_dict.csv", "labelmap.txt", "class_names.txt")
_MOST_UNNAMED = 40
_VOID = ("void", "ignore", "ignored", "unlabelled", "unlabeled", "__ignore__")
_GAP, _BYTE = r"[\s,;:=]+", r"(?:25[0-5]|2[0-4]\d|1?\d?\d)"
_RGB = rf"#[0-9a-fA-F]{{6}}|{_BYTE}(?:[\s,;]+{_BYTE}){{2}}"
_LINES = (
    rf"(?P<value>{_RGB}){_GAP}(?P<name>.+)",
    rf"(?P<name>.+?){_GAP}(?P<value>{_RGB}):*",
    rf"(?P<value>\d{{1,5}})[.)]?{_GAP}(?P<name>.+)",
    r"(?P<name>.+?)\s*[\t,;:=]\s*(?P<value>\d{1,5})",
)


@dataclass(frozen=True)
class Classes:
    """Class names, a `table` from mask values to class indices, and their `source` for messages."""

    names: list[str]
    table: dict[int, int]
    source: str

    @classmethod
    def of(cls, names: Sequence[str], values: Sequence[int] | None, source: str) -> "Classes":
        """Return the classes `names`, stored in masks as `values`, or as 0, 1, ... if that is None.

        The mask value 255 means "ignore" unless a class has that value.
        """
        if len(names) > IGNORED:
            raise InputError(f"{source} names {len(names)} classes. The limit is {IGNORED}.")
        if len(set(names)) < len(names):
            raise InputError(f"{source} gives two classes the same name. Rename one of them.")
        numbers = {value: n for n, value in enumerate(values or range(len(names)))}
        if len(numbers) != len(names):
            raise InputError(f"{source} must give each of {len(names)} classes a value of its own.")
        return cls(list(names), {IGNORED: IGNORED} | numbers, source)

    def ignoring(self, values: Collection[int]) -> "Classes":
        """Return a copy in which pixels with any of the mask `values` are ignored."""
        return Classes(self.names, self.table | dict.fromkeys(values, IGNORED), self.source)

    def describe(self) -> str:
        ordered = sorted(self.table.items(), key=lambda item: item[1])
        names = dict(enumerate(self.names))
        return ", ".join(f"{spelt(value)} {names.get(n, 'ignored')}" for value, n in ordered)


@dataclass(frozen=True)
class ClassList:
    """The class names in a file, with each class's mask value if the file gives ids or colours."""

    source: str
    names: list[str]
    values: list[int] | None = None
    lines: Sequence[str] = ()
    """The file's whole lines, if they were split into names and values."""

    @property
    def by_colour(self) -> bool:
        return any(value >= COLOUR for value in self.values or ())


def read_class_list(tree: Inventory, folders: Sequence[Path]) -> ClassList | None:
    """Read the first class list, such as `classes.txt`, in `folders`, or return None."""
    path = next(filter(None, (tree.child(folder, *_LISTS) for folder in folders)), None)
    if path is None:
        return None
    tree.read("classes", [path])
    if path.suffix.lower() == ".csv":
        return _read_colour_table(path)
    lines = read_names(path)
    entries = [line.replace('"', "") for line in lines if not line.startswith("# ")]
    for pattern in _LINES:
        matches = [re.fullmatch(pattern, line) for line in entries]
        has_heading = len(entries) > 2 and re.search(r"(?i)\b(name|class|label|id)", entries[0])
        first = 1 if has_heading and not matches[0] else 0
        found = [match for match in matches if match]
        if found and len(found) == len(entries) - first:
            names = [match["name"].strip() for match in found]
            return ClassList(str(path), names, [_parsed(match["value"]) for match in found], lines)
        if len(found) > max(len(entries) / 2, 1):
            odd = entries[matches.index(None, first)]
            raise InputError(f"most lines of {path} give a value and a name, but {odd!r} does not.")
    return ClassList(str(path), lines)


def _read_colour_table(path: Path) -> ClassList:
    """Read a class list from a CSV file with the columns name, r, g and b."""
    lines = read_raw_lines(path, most=MAX_NAMES)
    for rows in (parse_rows(path, lines, delimiter) for delimiter in DELIMITERS):
        for index, header in enumerate(rows):
            headings = [cell.casefold() for cell in header.cells]
            if {"name", *"rgb"} <= set(headings):
                name, *channels = map(headings.index, ("name", *"rgb"))
                entries = [row for row in rows[index + 1 :] if row.cells != header.cells]
                entries = [row for row in entries if row.cell(name).casefold() not in TOTALS]
                colours = {
                    row.line: " ".join(as_integer(row.cell(c)) for c in channels) for row in entries
                }
                for row in entries:
                    if not (re.fullmatch(_RGB, colours[row.line]) and is_printable(row.cell(name))):
                        raise InputError(
                            f"{path}:{row.line}: a row needs a name, and r, g and b from 0 to 255."
                        )
                values = [_parsed(colour) for colour in colours.values()]
                return ClassList(str(path), [row.cell(name) for row in entries], values)
    raise InputError(f"{path} needs a header with the columns name, r, g and b.")


def _parsed(text: str) -> int:
    numbers = [] if text.startswith("#") else [int(part) for part in re.findall(r"\d+", text)]
    return stored_value(numbers[0] if len(numbers) == 1 else numbers or text)


def settle_classes(
    stored: Collection[int], listed: ClassList | None, settings: SegmentSettings, root: Path
) -> Classes:
    """Return the class names and each class's mask value, for masks that hold the values `stored`.

    The values come from the `mask_values` setting, or else from the class list file `listed`, or
    else are inferred from `stored`. Raises `InputError` if that is ambiguous.
    """
    ignored = [stored_value(value) for value in settings.ignore_values]
    found = sorted(set(stored) - set(ignored))
    names = listed.names if listed else None
    source = listed.source if listed else "num_classes"
    if names is None and settings.num_classes:
        names = [str(label) for label in range(settings.num_classes)]

    if settings.mask_values:
        values = [stored_value(value) for value in settings.mask_values]
        classes = Classes.of(names or list(map(spelt, values)), values, "mask_values")
    elif listed and listed.values:
        entries = list(zip(listed.names, listed.values, strict=True))
        ignored += [value for name, value in entries if name.casefold() in _VOID]
        entries = [entry for entry in entries if entry[1] not in ignored]
        entries.sort(key=lambda entry: 0 if listed.by_colour else entry[1])
        classes = Classes.of([name for name, _ in entries], [v for _, v in entries], source)
    elif guessed := _from_values(found, names, source, root):
        classes = guessed
    elif names is None:
        largest = max((value for value in found if value < IGNORED), default=0)
        logger.info("%s has no classes.txt. Its masks hold labels 0 to %d.", root, largest)
        classes = Classes.of([str(label) for label in range(largest + 1)], None, "the masks")
    else:
        classes = Classes.of(names, None, source)
    if settings.num_classes not in (None, len(classes.names)):
        raise InputError(
            f"num_classes is {settings.num_classes}, but {classes.source} has "
            f"{len(classes.names)}. Leave num_classes out."
        )
    return classes.ignoring(ignored)


def _from_values(
    found: list[int], names: list[str] | None, source: str, root: Path
) -> Classes | None:
    """Infer the classes if the mask values `found` are clearly not indices, or return None.

    Such values are 0 and 255, colours, or widely spaced grey levels. Raise if they are ambiguous.
    """
    usual = [value for value in found if value != IGNORED]
    as_key = ",".join(f"'{spelt(v)}'" if v >= COLOUR else str(v) for v in found[:_MOST_UNNAMED])
    if found == [0, IGNORED] and len(names or ()) <= 2:
        names = ["background", *(names or ["object"])][-2:]
        return Classes.of(names, found, "the masks' two values")
    if usual and usual[-1] >= COLOUR:
        if names is None and len(found) <= _MOST_UNNAMED:
            return Classes.of(list(map(spelt, found)), found, "the masks' colours")
        raise InputError(
            f"the masks in {root} hold {len(found)} colours, and nothing says which class each "
            'stands for. Write lines such as "128 64 128 road" in classes.txt, or list the '
            f'colours in the order of the classes: "mask_values=[{as_key}]"'
        )
    is_spread_out = (
        bool(usual) and 32 <= usual[-1] < IGNORED and usual[-1] > min(8 * len(usual), 200)
    )
    if not is_spread_out or (names and usual[-1] < len(names)):
        return None
    if names and len(names) in (len(found), len(usual)):
        return Classes.of(names, found[: len(names)], source)
    if len(found) > _MOST_UNNAMED:
        raise InputError(
            f"the masks in {root} hold {len(found)} different values, up to {found[-1]}. If they "
            "were blurred, resize them with the nearest neighbour. If these are class numbers, "
            f"set num_classes={usual[-1] + 1}."
        )
    raise InputError(
        f"the masks in {root} hold the values {as_key}. If each is a class, set "
        f'"mask_values=[{as_key}]", without 255 if that marks pixels to ignore. If they are '
        f"class numbers as they are, set num_classes={usual[-1] + 1}."
    )
