"""Finding the tables and lists in the data that name its pictures."""

import json
import re
import shlex
from collections.abc import Iterable, Sequence
from pathlib import Path

from truestep.errors import InputError
from truestep.recipes.classify.label_tables import LabelTable
from truestep.recipes.classify.source import ClassifySource
from truestep.recipes.common.folders import list_images, split_named
from truestep.recipes.common.picture_index import PictureIndex
from truestep.recipes.common.picture_tables import mentions_pictures, split_in_name

TABLES, _OTHER_FORMATS = (".csv", ".tsv", ".jsonl"), (".json", ".parquet")
TABLE_SUFFIXES = (*TABLES, ".txt")
_MOST_HEADER_BYTES = 1 << 16
_USUAL_NAMES = ("labels", "metadata", "_classes")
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
    source: ClassifySource,
    paths: Sequence[Path],
    *,
    named: bool = False,
    index: PictureIndex | None = None,
) -> list[LabelTable]:
    """Parse the files in `paths` that name pictures. If the user has `named` them, all must.

    `index` has the pictures, if they are not the data's files.
    """
    tree, settings, tables = source.tree, source.settings, []
    root = source.root if all(path.is_relative_to(source.root) for path in paths) else tree.root
    index = index or PictureIndex(root, list_images(root, tree=tree) if paths else [])
    ignored = PictureIndex(tree.root, source.ignored_pictures())
    for path in paths:
        try:
            table = LabelTable(path, index, settings.file_column, settings.split_column)
            if table.rows and (named or not table.is_of_other_things) and table.entries:
                table.drop_rows_of(ignored)
                tables += [table] if table.rows else []
                continue
            if named:
                raise names_no_pictures(path, root)
        except InputError as error:
            if named:
                raise
            if path.suffix.lower() == ".parquet" or mentions_pictures(path, index):
                tree.conflict([path], "may hold labels, but can't be read", str(error))
            continue
        is_expected = split_named(path.stem) or path.stem.lower() in _USUAL_NAMES
        if is_expected and path.suffix.lower() not in _OTHER_FORMATS and _is_blank(path, index):
            tree.conflict([path], "has no rows that name pictures", "Fill it.")
    return tables


def _is_blank(path: Path, index: PictureIndex) -> bool:
    """Return whether a text file has at most a header, as a failed export leaves it."""
    is_short = path.is_file() and path.stat().st_size < _MOST_HEADER_BYTES
    lines = path.read_bytes().strip().splitlines() if is_short else []
    return is_short and len(lines) < 2 and not mentions_pictures(path, index)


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
