"""Listing folders of pictures, and recognising the folders of classes and splits."""

import re
import unicodedata
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path

from truestep.errors import InputError
from truestep.recipes.common.file_tree import FileTree
from truestep.recipes.common.formats import unread_format
from truestep.recipes.common.images import is_picture
from truestep.recipes.common.text import tidy
from truestep.recipes.config.paths import expand

SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm"}
)
UNREAD = frozenset({".heic", ".heif", ".avif", ".jxl"})
_LITTER = ("thumbs.db", "desktop.ini")
_ANY_SUFFIX = re.compile(r"\.(?!jpe$)[a-z][a-z0-9]{0,4}", re.IGNORECASE)

SPLITS = ("train", "val", "test")
SPLIT_NAMES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "dev", "eval", "evaluation"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}
"""The split that each word names."""
_FILLER = re.compile(r"[-_ ]?(set|data|images)$")


def has_suffix(name: str) -> bool:
    """Return whether `name` ends in the suffix of an image file."""
    return "." in name and f".{name.rpartition('.')[2].lower()}" in SUFFIXES


def list_images(
    folder: Path, *, removed: Iterable[Path] = (), tree: FileTree | None = None
) -> list[Path]:
    """Return the pictures in and below `folder`, in an order that is the same on every system.

    A file without an extension counts if its header is a picture's. The paths in `removed` that lie
    below `folder` are listed in their sorted position, although their files are gone.
    """
    found = []
    for path in (tree or FileTree(folder)).below(folder):
        if path.suffix.lower() in SUFFIXES:
            found.append(path)
        elif path.suffix.lower() in UNREAD:
            message = f"{path.suffix} pictures are left out. Convert them to JPEG or PNG."
            warnings.warn(message, stacklevel=1)
        elif not _ANY_SUFFIX.fullmatch(path.suffix) and is_picture(path):
            found.append(path)
    if gone := {path for path in removed if path.is_relative_to(folder)}:
        return sorted(gone.union(found), key=lambda path: [tidy(part) for part in path.parts])
    return found


def find_pictures(inputs: Sequence[str]) -> list[Path]:
    """Return the picture files that a command's inputs name, directly or as folders."""
    paths: list[Path] = []
    for path in (expand(name) for name in inputs if name.strip()):
        if not path.exists():
            raise InputError(f"{path} does not exist.")
        found = list_images(path) if path.is_dir() else [path]
        if not found:
            raise InputError(f"{path} holds no pictures.")
        paths += found
    return paths


def class_folders(
    root: Path, *, removed: Sequence[Path] = (), tree: FileTree | None = None
) -> dict[str, list[Path]]:
    """Return each class's pictures, sorted by class name, from one subfolder for each class.

    A folder with only other files, such as `docs`, is no class. `removed` is as in `list_images`.
    """
    tree = tree or FileTree(root)
    classes: dict[str, list[Path]] = {}
    for folder in tree.folders(root):
        name, images = tidy(folder.name), list_images(folder, removed=removed, tree=tree)
        if not images:
            unread = unread_format(tree, folder)
            if not unread and any(path.name.lower() not in _LITTER for path in tree.below(folder)):
                continue
            raise InputError(
                f"{folder} holds no pictures.{unread or ' Add those of its class.'} If it is not a "
                f"class, add {tree.key_to_ignore([folder])}"
            )
        if not is_printable(name):
            raise InputError(f"the name of {str(folder)!r} is not printable UTF-8. Rename it.")
        if name in classes:
            raise InputError(f"{root} has two folders for the class {name!r}. Merge them.")
        classes[name] = images
    if not classes:
        raise InputError(
            f"{root} holds no class folders."
            + (unread_format(tree, root) or " Put each class's pictures in a folder of its name.")
        )
    return classes


def is_printable(name: str) -> bool:
    """Return whether a class name can be written as one line of UTF-8 in `classes.txt`."""
    return bool(name) and all(unicodedata.category(char) not in ("Cc", "Cs") for char in name)


def split_named(name: str) -> str | None:
    """Return the split of a name that says nothing else, such as `Valid` or `test_images`."""
    return SPLIT_NAMES.get(_FILLER.sub("", name.lower()))


def split_in(name: str) -> str | None:
    """Return the split that a name mentions, or None if it mentions none or several.

    `seg_train`, `TrainingSet` and `train2017` all give "train".
    """
    found = set(map(split_named, re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name))) - {None}
    return found.pop() if len(found) == 1 else None


def find_split(root: Path, split: str, *, loosely: bool = False, tree: FileTree) -> Path | None:
    """Return the subfolder of `root` for the split "train", "val" or "test", or None.

    Any letter case and usual spelling counts, such as `Validation`. With `loosely`, so does a
    folder whose name only mentions the split, such as `seg_train`, if there is exactly one.
    """
    folders = {tidy(folder.name).lower(): folder for folder in tree.folders(root)}
    spellings = (name for name in SPLIT_NAMES if name.startswith(split))
    usual = next((folders[name] for name in spellings if name in folders), None)
    if usual or not loosely:
        return usual
    mentioning = [folder for folder in folders.values() if split_in(folder.name) == split]
    return mentioning[0] if len(mentioning) == 1 else None


def find_splits(root: Path, *, loosely: bool, tree: FileTree) -> dict[str, Path]:
    """Return the folder of each split that `root` has, as `find_split` finds it."""
    found = {split: find_split(root, split, loosely=loosely, tree=tree) for split in SPLITS}
    return {split: folder for split, folder in found.items() if folder}
