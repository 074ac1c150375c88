"""Finding the tables and lists in the data that name its pictures."""

import json
import re
import shlex
from collections.abc import Iterable, Sequence
from pathlib import Path

from truestep.errors import InputError
from truestep.recipes.classify.label_tables import LabelTable, split_in_name
from truestep.recipes.classify.picture_index import PictureIndex
from truestep.recipes.classify.source import ClassifySource
from truestep.recipes.common.folders import list_images

TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".txt")
_NEVER_LABELS = re.compile(r"submission|^~\$|^classes\.txt$", re.IGNORECASE)


def table_files(source: ClassifySource) -> list[Path]:
    """Return the files that may be tables or lists of pictures, those nearest the root first.

    A text file counts only if its name mentions a split or labels. A file with the name of a
    picture beside it describes that picture alone, as a caption does.
    """
    paths = [Path(path) for path in source.tree.paths() if path.lower().endswith(TABLE_SUFFIXES)]
    paths = [
        path
        for path in paths
        if not _NEVER_LABELS.search(path.name)
        and (path.suffix.lower() != ".txt" or split_in_name(path) or "label" in path.stem.lower())
    ]
    pictures = list_images(source.tree.root, tree=source.tree) if paths else []
    described = {str(path).rpartition(".")[0] for path in pictures}
    paths = [path for path in paths if str(path.with_suffix("")) not in described]
    return sorted(paths, key=lambda path: (len(path.parts), path.suffix.lower() == ".txt", path))


def open_tables(
    source: ClassifySource, paths: Sequence[Path], *, named: bool = False
) -> list[LabelTable]:
    """Parse the files in `paths` that name pictures. If the user has `named` them, all must."""
    is_inside = all(path.is_relative_to(source.root) for path in paths)
    root, tables = source.root if is_inside else source.tree.root, []
    index = PictureIndex(root, list_images(root, tree=source.tree) if paths else [])
    for path in paths:
        try:
            table = LabelTable(path, index, source.settings.file_column)
            if table.rows and (named or not table.is_of_other_things) and table.entries:
                tables.append(table)
            elif named:
                raise names_no_pictures(path, root)
        except InputError as error:
            if named:
                raise
            source.tree.conflict([path], "may hold labels, but can't be read", str(error))
    return tables


def names_no_pictures(table: Path, root: Path) -> InputError:
    return InputError(
        f"{table} must have a column that names pictures in or below {root}, and a column of "
        "labels."
    )


def labels_key(source: ClassifySource, tables: Iterable[LabelTable]) -> str:
    """Return the setting `labels` that names `tables`, as it is typed in a shell."""
    names = [source.tree.name_of(table.path) for table in tables]
    shared = {name.rpartition("/")[2] for name in names}
    if names[1:] and len(shared) == 1 and shared.isdisjoint(names):
        names = list(shared)
    value = json.dumps(names, ensure_ascii=False) if names[1:] else names[0]
    return shlex.quote(f"labels={value}")
