"""From a data folder to classes, training pictures and validation pictures."""

import logging
from pathlib import Path

from truestep.errors import InputError, did_you_mean
from truestep.recipes.classify.packed import by_split, packed_files, read_packed
from truestep.recipes.classify.pictures import (
    PictureArray,
    PictureFiles,
    PictureRecords,
    Pictures,
    Splits,
    hold_out,
)
from truestep.recipes.classify.settings import ClassifySettings
from truestep.recipes.common.images import class_folders, find_split, image_size, visible_entries
from truestep.recipes.common.text import MAX_NAMES, read_names

logger = logging.getLogger("truestep")


def read_splits(root: Path, settings: ClassifySettings, *, training: bool = True) -> Splits:
    """Unless `training`, data that has only one split is all for validation."""
    root = _unwrapped(root)
    val: Pictures | None
    if files := packed_files(root):
        train_files, val_files = by_split(files)
        if not (train_files or training):
            train_files, val_files = val_files, []
        if not train_files:
            raise InputError(f"{root} holds no training file, only {val_files[0].name}. Add it.")
        classes, train, val = _read_packed(root, train_files, val_files, settings)
    else:
        train_folder, val_folder = _split_folders(root, settings, training)
        if files := packed_files(train_folder):
            val_files = packed_files(val_folder) if val_folder else []
            if val_folder and not val_files:
                raise InputError(f"{val_folder} holds no file like {files[0]}. Add it.")
            classes, train, val = _read_packed(root, files, val_files, settings)
        else:
            classes, train, val = _read_folders(train_folder, val_folder, settings.check_images)
    if len(classes) < 2:
        raise InputError(f"{root} has only the class {classes[0]!r}. Add at least one more.")
    if val is None and not training:
        train, val = train.take([]), train
    if val is None:
        train, val = hold_out(train, settings.holdout, root)
        share = f"{len(val)} of the {len(train) + len(val)} pictures"
        logger.info("There is no validation split, so %s are held out (see holdout).", share)
    return Splits(classes, train, val)


def _unwrapped(root: Path) -> Path:
    """Step into the lone folder that unpacking an archive tends to add."""
    folders = [Path(entry) for entry in visible_entries(root) if entry.is_dir()]
    if len(folders) == 1 and not packed_files(root) and not _held_folder(root):
        inner = folders[0]
        if packed_files(inner) or any(entry.is_dir() for entry in visible_entries(inner)):
            return inner
    return root


def _held_folder(root: Path) -> Path | None:
    return find_split(root, "val") or find_split(root, "test")


def _split_folders(
    root: Path, settings: ClassifySettings, training: bool
) -> tuple[Path, Path | None]:
    names = [entry.name for entry in visible_entries(root) if entry.is_dir()]
    for key in ("train_split", "val_split"):
        name = getattr(settings, key)
        if name is not None and not (root / name).is_dir():
            raise InputError(f"{key}={name}: {root} has no such folder.{did_you_mean(name, names)}")
    train = root / settings.train_split if settings.train_split else find_split(root, "train")
    val = root / settings.val_split if settings.val_split else _held_folder(root)
    if train is not None and not settings.train_split and _is_class_folder(train):
        return root, None  # "train" is the name of a class here
    if train is None and val is not None and not _is_class_folder(val):
        if not training:
            return val, None
        raise InputError(
            f"{root} has a folder {val.name!r} but none called 'train'. Rename the folder of "
            "training pictures, or name it with train_split=NAME."
        )
    return (train, val) if train else (root, None)


def _is_class_folder(folder: Path) -> bool:
    """Whether a folder with a split's name holds plain pictures, among other classes' folders."""
    siblings = [entry for entry in visible_entries(folder.parent) if entry.is_dir()]
    splits = [find_split(folder.parent, split) for split in ("train", "val", "test")]
    flat = not any(entry.is_dir() for entry in visible_entries(folder))
    return flat and not packed_files(folder) and len(siblings) > 1 == len(set(splits) - {None})


def _read_folders(
    train_folder: Path, val_folder: Path | None, check: bool
) -> tuple[list[str], Pictures, Pictures | None]:
    train = class_folders(train_folder)
    if val_folder is None:
        return list(train), _labelled(list(train.values()), check), None
    val = class_folders(val_folder)
    spelling = {name.casefold(): name for name in train}
    respelt = {name if name in train else spelling.get(name.casefold(), name): name for name in val}
    if len(respelt) != len(val) or respelt.keys() != train.keys():
        extra = [name for name in val if name not in train]
        missing = [name for name in train if name not in respelt]
        only = [(train_folder, missing), (val_folder, extra)]
        raise InputError(
            "the splits have different classes. "
            + "".join(f"Only in {folder}: {_some(names)}. " for folder, names in only if names)
            + "Give both the same class folders."
        )
    matching = [val[respelt[name]] for name in train]
    return list(train), _labelled(list(train.values()), check), _labelled(matching, check)


def _some(names: list[str]) -> str:
    return ", ".join(map(repr, names[:8])) + (f" and {len(names) - 8} more" if names[8:] else "")


def _labelled(classes: list[list[Path]], check: bool) -> PictureFiles:
    files = PictureFiles([], [])
    for label, paths in enumerate(classes):
        for path in paths:
            if check:
                image_size(path)
            files.paths.append(str(path))
            files.labels.append(label)
    return files


def _read_packed(
    root: Path, train_files: list[Path], val_files: list[Path], settings: ClassifySettings
) -> tuple[list[str], Pictures, Pictures | None]:
    lists = [root / name for name in ("classes.txt", "batches.meta.txt") if (root / name).exists()]
    names = read_names(lists[0]) if lists else None
    count = len(names) if names else settings.num_classes
    train = read_packed(train_files, count)
    val = read_packed(val_files, count) if val_files else None
    highest = max(_highest_label(part, count) for part in (train, val) if part is not None)
    if highest >= (count or MAX_NAMES):
        repair = f"Add their names to {lists[0]}." if lists else "Raise num_classes."
        raise InputError(f"the labels in {root} go up to {highest}, past the last class. {repair}")
    return names or [str(label) for label in range(count or highest + 1)], train, val


def _highest_label(pictures: Pictures, count: int | None) -> int:
    if isinstance(pictures, PictureArray):
        return int(pictures.labels.max())
    assert isinstance(pictures, PictureRecords)
    if not len(pictures):
        raise InputError(f"{pictures.path} has no rows.")
    # With a known number of classes, rows are checked as they are loaded: there may be millions.
    return max(pictures.read(index)[1] for index in range(1 if count else len(pictures)))
