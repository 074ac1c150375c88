"""The layout of COCO's JSON, as COCO, Roboflow and other labelling tools arrange it."""

import logging
import re
from collections import defaultdict
from pathlib import Path

from truestep.errors import InputError
from truestep.recipes.common.folders import SPLITS, split_in
from truestep.recipes.common.text import some
from truestep.recipes.segment.classes import Classes, ClassList
from truestep.recipes.segment.coco_file import BACKGROUND, CocoFile, CocoMask, read_coco_file
from truestep.recipes.segment.pairing import PathEndings, name_key
from truestep.recipes.segment.source import FoundFiles, Pairs, SegmentSource

logger = logging.getLogger("truestep")

_FOLDERS = ("annotations", "annotation", "labels")
_OTHER_TASKS = re.compile(r"(captions|person_keypoints|image_info|panoptic|stuff)_", re.IGNORECASE)


def folder_of(path: Path) -> Path:
    """Return the folder with the images if `path` is a JSON file, and otherwise `path`."""
    if not (path.is_file() and path.suffix.lower() == ".json"):
        return path
    return path.parent.parent if path.parent.name.lower() in _FOLDERS else path.parent


def coco(source: SegmentSource) -> FoundFiles | None:
    """Read one COCO file for each split. A file or its folder names the split, or all is "train".

    The files are in the data's folder, in a split's folder, or in `annotations` below either.
    """
    if not (files := _files_by_split(source)):
        return None
    names = list(dict.fromkeys([BACKGROUND, *(name for f in files.values() for name in f.classes)]))
    if source.known and set(names) <= set(source.known):
        names = source.known
    origin = str(files["train"].path)
    indices = {name: n for n, name in enumerate(Classes.of(names, None, origin).names)}
    root = folder_of(source.path)
    pictures = source.pictures(root)
    splits = {split: _pairs(source, file, pictures, indices) for split, file in files.items()}
    used = set[Path]().union(*splits.values())
    source.tree.pass_over((path for path in pictures if path not in used), "no annotations")
    return FoundFiles(root, splits, classes=ClassList(origin, names, list(indices.values())))


def _split_of(path: Path, root: Path) -> str | None:
    """Return the split that a file's name mentions, or else the nearest folder below `root`."""
    return next(filter(None, map(split_in, reversed(path.relative_to(root).parts))), None)


def _candidates(source: SegmentSource) -> list[Path]:
    tree, root = source.tree, source.path
    if not root.is_dir():
        return [root] if root.suffix.lower() == ".json" else []
    places = [root, *(folder for folder in tree.folders(root) if split_in(folder.name))]
    places += [f for place in places for f in tree.folders(place) if f.name.lower() in _FOLDERS]
    return [
        path for place in places for path in tree.files(place) if path.suffix.lower() == ".json"
    ]


def _files_by_split(source: SegmentSource) -> dict[str, CocoFile]:
    """Read the COCO files, and return the file of each split, or {} if there is none."""
    root, tree = folder_of(source.path), source.tree
    paths = _candidates(source)
    found = defaultdict[str | None, list[CocoFile]](list)
    for path in [path for path in paths if not _OTHER_TASKS.match(path.name)] or paths:
        if file := read_coco_file(path):
            found[_split_of(path, root)].append(file)
    if not found:
        return {}
    if "train" not in found:
        if None not in found and source.training and source.path.is_dir():
            first = next(iter(found.values()))[0].path
            raise InputError(
                f"{root} has annotations such as {tree.name_of(first)}, but none for training. "
                "To train on that file, give it as --data."
            )
        found["train"] = found.pop(None if None in found else next(iter(found)))
    for split in (split for split in SPLITS if len(found.get(split, ())) > 1):
        names = some([tree.name_of(file.path) for file in found[split]])
        raise InputError(
            f"{root} has several COCO files for {split}: {names}. Leave out all but one with "
            "ignore_files."
        )
    files = {split: found[split][0] for split in SPLITS if split in found}
    if "test" in files and not files["test"].has_shapes:
        del files["test"]
    for file in files.values():
        if not file.has_shapes:
            raise InputError(
                f"{file.path} is COCO's JSON without polygons or masks. Boxes alone can't train "
                "segment: export the labels for segmentation."
            )
        if file.boxes:
            message = "%s: %d annotations have a box but no outline, so their boxes are ignored."
            logger.warning(message, file.path, file.boxes)
    others = {p for p in (*paths, *_siblings(source)) if all(p != f.path for f in files.values())}
    tree.pass_over(sorted(others), "other annotations")
    return files


def _siblings(source: SegmentSource) -> list[Path]:
    """Return all JSON files of the data if `--data` has chosen one of them."""
    below = [] if source.path.is_dir() else source.tree.below(source.tree.root)
    return [path for path in below if path.suffix.lower() == ".json"]


def _pairs(
    source: SegmentSource, file: CocoFile, pictures: list[Path], indices: dict[str, int]
) -> Pairs:
    """Return the images that `file` lists with their masks, in the order of their paths.

    They are looked for in the folders of the file's split if there are any, and else everywhere.
    """
    root = folder_of(source.path)
    split = _split_of(file.path, root)
    in_split = {f for f in {p.parent for p in pictures} if split and _split_of(f, root) == split}
    pictures = [path for path in pictures if path.parent in in_split] or pictures
    index = PathEndings(root, pictures)
    paths = [index.find(image.name) for image in file.images]
    if (first := next(filter(None, paths), None)) is None:
        raise InputError(
            f"{root} has none of the pictures of {file.path}, such as {file.images[0].name!r:.80}. "
            "Unpack them there."
        )
    ignored = PathEndings(source.tree.root, source.ignored_pictures())
    pairs: Pairs = {}
    for image, found in zip(file.images, paths, strict=True):
        if not found and ignored.has(image.name):
            continue
        path = found or first.parent / Path(image.name).name  # It will count as a bad picture.
        if path in pairs:
            raise InputError(f"{file.path} lists {path} twice. Merge its two entries.")
        pairs[path] = CocoMask(file.path, image, indices)
    return {path: pairs[path] for path in sorted(pairs, key=lambda p: name_key(p, root))}
