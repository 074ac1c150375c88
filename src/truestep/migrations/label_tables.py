"""The settings that keep a `classify` run of format 1 on the pictures and labels that it read.

Such a run read class folders whatever tables lay beside them. Without class folders it read only
the CSV and TSV files at the top of its data, and took no split from a folder's name.
"""

import functools
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

_PICTURES = re.compile(r"\.(jpe?g|jfif|png|bmp|gif|tiff?|webp|ppm|pgm)$")
_TABLES, _LISTS = (".csv", ".tsv", ".jsonl"), (".txt", ".json", ".parquet")
_LIST_NAME = re.compile("label|train.?val|split|metadata")
_WORDS = {"train": "train(ing)?", "val": "val(id(ation)?)?|dev|eval(uation)?", "test": "test(ing)?"}


class _Files(NamedTuple):
    """The tables and lists in some data, its pictures' stems, and the folders above pictures."""

    tables: list[Path]
    stems: set[str]
    folders: set[Path]


def table_settings(config: Mapping[str, Any], data: Path, *, read_tables: bool) -> dict[str, Any]:
    """Return the settings by which the folder or table `data` is read as the run read it.

    `read_tables` is False for the oldest runs, which read no table at all.
    """
    top = data.parent if data.is_file() else data
    files = _list_files(top)
    if not files.tables or config.get("dataset"):
        return {}
    inner = _subfolders(top, files)
    root = inner[0] if len(inner) == 1 and _split_in(inner[0].name) not in ("val", "test") else top
    if data.is_file() or config.get("labels"):
        read = [data if data.is_file() else top / config["labels"]]
    else:
        read = (_tables_in(top, files) or _tables_in(root, files)) if read_tables else []

    values, unread = dict[str, Any](), list(files.tables)
    if read:
        values["train_on_scored"] = True
        if read[1:] and len(set(map(_first_line, read))) > 1:  # Each had its own column of labels.
            values["labels"] = [path.relative_to(top).as_posix() for path in read]
        if any(_split_in(path.name) for path in files.folders if path != top):
            values |= {"train_split": ".", "val_split": None}
    elif read := _tables_of_flat_splits(root, files):  # Their numbers counted the sorted classes.
        unread += [path for path in root.iterdir() if path.name.lower() == "classes.txt"]
    kept = {path.name for path in read}  # A name alone stands for all files of that name.
    names = {
        path.relative_to(top).as_posix() if path.name in kept else path.name
        for path in unread
        if path not in read
    }
    values |= {"ignore_files": sorted(names)} if names else {}
    return values


@functools.lru_cache(maxsize=2)  # One command migrates its run's config several times.
def _list_files(top: Path) -> _Files:
    found = _Files([], set(), set())
    for parent, folders, names in os.walk(top, followlinks=True):
        here, real = Path(parent), Path(parent).resolve()
        folders[:] = [
            name
            for name in sorted(folders)
            if _is_data(here / name) and not real.is_relative_to((here / name).resolve())
        ]
        shown = sorted(name for name in names if not name.startswith("."))
        pictures = (name for name in shown if "." not in name or _PICTURES.search(name.lower()))
        if stems := {_PICTURES.sub("", name.lower()) for name in pictures}:
            found.stems.update(stems)
            found.folders.update(path for path in (here, *here.parents) if path.is_relative_to(top))
        for path in (here / name for name in shown if name.lower().endswith(_TABLES + _LISTS)):
            is_list = _split_in(path.stem) or _LIST_NAME.search(path.stem.lower())
            if (path.suffix.lower() in _TABLES or is_list) and path.stem.lower() not in stems:
                found.tables.append(path)
    return found


def _is_data(folder: Path) -> bool:
    is_run = (folder / "config.yaml").is_file() and (folder / "files").is_dir()
    return not (is_run or folder.name.startswith(".") or folder.name in ("__MACOSX", "@eaDir"))


def _subfolders(folder: Path, files: _Files) -> list[Path]:
    return sorted(path for path in files.folders if path.parent == folder != path)


def _tables_in(folder: Path, files: _Files) -> list[Path]:
    """Return the tables in `folder` that gave the labels, or none if class folders gave them."""
    classes = _subfolders(folder, files)
    trains = [path for path in classes if _split_in(path.name) == "train"]
    trains = [path for path in trains if path.name.lower() in ("train", "training")] or trains
    if len(trains) == 1:
        classes = _subfolders(trains[0], files)
        if [path.name for path in classes] == [trains[0].name]:
            classes = _subfolders(classes[0], files)
    if sum(not _split_in(path.name) for path in classes) > 1:
        return []
    tables = [
        path
        for path in files.tables
        if path.parent == folder
        and path.suffix.lower() in (".csv", ".tsv")
        and not re.search(r"submission|^~\$", path.name.lower())
        and _has_labels(path, files.stems)
    ]
    named = [path for path in tables if _split_in(path.stem)]
    return named if any(_split_in(path.stem) == "train" for path in named) else tables


def _first_line(table: Path) -> bytes:
    with table.open("rb") as file:
        return file.readline(1 << 20)


def _has_labels(table: Path, stems: set[str]) -> bool:
    """Return whether some row of `table` names a picture, and has another cell too."""
    with table.open(encoding="utf-8-sig", errors="replace") as lines:
        for line in lines:
            cells = [cell for part in re.split("[,;|\t]", line) if (cell := part.strip('" \r\n'))]
            names = (_PICTURES.sub("", re.split(r"[/\\]", cell.lower())[-1]) for cell in cells)
            if len(cells) > 1 and any(name.removesuffix(".0") in stems for name in names):
                return True
    return False


def _tables_of_flat_splits(root: Path, files: _Files) -> list[Path]:
    """Return the tables that may have labelled a scored split without class folders."""
    flat = [path for path in _subfolders(root, files) if len(_subfolders(path, files)) < 2]
    return [
        path
        for folder in flat
        if (split := _split_in(folder.name)) in ("val", "test")
        for path in files.tables
        if path.parent in (root, folder, folder / folder.name)
        if path.suffix.lower() in (".csv", ".tsv", ".txt")
        if _split_in(path.stem) == split
        or (not _split_in(path.stem) and "label" in path.stem.lower())
    ]


def _split_in(name: str) -> str | None:
    """Return the only split that `name` mentions, by the rule of format 1."""
    words = " ".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)).lower()
    found = [
        s for s, word in _WORDS.items() if re.search(rf"\b({word})(set|data|images)?\b", words)
    ]
    return found[0] if len(found) == 1 else None
