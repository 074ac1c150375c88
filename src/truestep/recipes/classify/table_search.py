"""Finding the tables and lists in the data that name its pictures."""

import json
import re
import shlex
from collections.abc import Container, Iterable, Sequence
from pathlib import Path

from truestep.errors import InputError
from truestep.recipes.classify.label_tables import LabelTable, split_in_name
from truestep.recipes.classify.picture_index import PictureIndex
from truestep.recipes.classify.source import ClassifySource
from truestep.recipes.common.folders import has_suffix, list_images

TABLES, _OTHER_FORMATS = (".csv", ".tsv", ".jsonl"), (".json", ".parquet")
TABLE_SUFFIXES = (*TABLES, ".txt")
_NEVER_LABELS = re.compile(r"submission|^~\$|^classes\.txt$", re.IGNORECASE)


def table_files(source: ClassifySource) -> list[Path]:
    """Return the files that may be tables or lists of pictures, those nearest the root first.

    A file with the name of a picture beside it describes that picture alone, as a caption does. A
    JSON or Parquet file with the name of a table beside it is a copy of that table.
    """
    named = (p for p in source.tree.paths() if p.lower().endswith(TABLE_SUFFIXES + _OTHER_FORMATS))
    paths = list(filter(_is_named_as_table, map(Path, named)))
    pictures = source.all_pictures if paths else []
    described = {str(path).rpartition(".")[0] for path in pictures}
    paths = [path for path in paths if str(path.with_suffix("")) not in described]
    tables = {path for path in paths if path.suffix.lower() in TABLE_SUFFIXES}
    stems = {path.with_suffix("") for path in tables}
    paths = [path for path in paths if path in tables or path.with_suffix("") not in stems]
    return sorted(paths, key=lambda p: (len(p.parts), p.suffix.lower() not in TABLES, p))


def _is_named_as_table(path: Path) -> bool:
    """Return whether a file may be a table. In a format of many uses, its name must suggest so."""
    if _NEVER_LABELS.search(path.name):
        return False
    is_suggested = split_in_name(path) or re.search("label|split|metadata", path.stem.lower())
    return path.suffix.lower() in TABLES or bool(is_suggested)


def open_tables(
    source: ClassifySource, paths: Sequence[Path], *, named: bool = False
) -> list[LabelTable]:
    """Parse the files in `paths` that name pictures. If the user has `named` them, all must."""
    is_inside = all(path.is_relative_to(source.root) for path in paths)
    root, tables = source.root if is_inside else source.tree.root, []
    index = PictureIndex(root, list_images(root, tree=source.tree) if paths else [])
    ignored = PictureIndex(source.tree.root, source.ignored_pictures())
    for path in paths:
        try:
            table = LabelTable(path, index, source.settings)
            if table.rows and (named or not table.is_of_other_things) and table.entries:
                table.drop_rows_of(ignored)
                if table.rows:
                    tables.append(table)
            elif named:
                raise names_no_pictures(path, root)
        except InputError as error:
            if named:
                raise
            if path.suffix.lower() == ".parquet" or _mentions_pictures(path, index):
                source.tree.conflict([path], "may hold labels, but can't be read", str(error))
    return tables


def _mentions_pictures(path: Path, index: PictureIndex) -> bool:
    """Return whether a picture's name is near the start of a file that can't be parsed."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        text = file.read(1 << 20).replace(b"\0", b"").decode(errors="ignore")
    words = set(re.split(r'[,;|"\s]+', text)) | set(re.split(r'[,;|"\t\r\n]+', text))
    return any(has_suffix(word) or index.matches(word) for word in words if word)


def check_split_columns(
    source: ClassifySource, tables: Sequence[LabelTable], train: Container[Path]
) -> None:
    """Stop at an unread column that puts one of the pictures `train` in val or test."""
    chosen = source.settings.split_column
    if chosen and all(table.split_column is None for table in tables):
        raise InputError(f"split_column: no table in {source.path} has the column {chosen!r}.")
    for table in tables if chosen is None else ():
        for column in filter(table.holds_splits, table.other_columns):
            splits = table.splits_in(column)
            scored = (e for e, split in zip(table.entries, splits, strict=True) if split != "train")
            if "train" in splits and any(entry.picture in train for entry in scored):
                key = shlex.quote(f"split_column={table.heading(column) or column + 1}")
                source.tree.disagree(
                    f"{table.path} has splits in its column {column + 1}, which would be pooled.",
                    f"To split by it, set {key}. To pool them, set split_column=false.",
                )


def names_no_pictures(table: Path, root: Path) -> InputError:
    return InputError(
        f"{table} must have a column that names pictures in or below {root}, and a column of "
        "labels."
    )


def labels_key(source: ClassifySource, tables: Iterable[LabelTable]) -> str:
    """Return the setting `labels` that names `tables`, as it is typed in a shell."""
    names = [source.tree.name_of(table.path) for table in tables]
    shared = {name.rpartition("/")[2] for name in names}
    if len(names) > 1 and len(shared) == 1 and shared.isdisjoint(names):
        names = list(shared)
    value = json.dumps(names, ensure_ascii=False) if len(names) > 1 else names[0]
    return shlex.quote(f"labels={value}")
