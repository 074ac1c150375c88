"""Pairing images with mask files by their names."""

import re
import warnings
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from truestep.errors import InputError
from truestep.recipes.common.file_tree import MAX_DEPTH
from truestep.recipes.common.text import tidy
from truestep.recipes.segment.source import Pairs, SegmentSource

MASK_ENDING = re.compile(r"[_-](mask|label|labels|seg|gt|l)$")
SATELLITE_ENDING = "_sat"
"""The ending of DeepGlobe's images, which their masks lack."""

ByName = dict[str, Path]


class PathEndings:
    """An index that finds a file below `root` by as much of its path as a COCO file gives."""

    def __init__(self, root: Path, paths: Iterable[Path]) -> None:
        self._paths = defaultdict[tuple[str, ...], list[Path]](list)
        for path in paths:
            parts = _parts(path.relative_to(root).as_posix())
            for first in range(len(parts)):
                self._paths[tuple(parts[first:])].append(path)

    def has(self, name: str) -> bool:
        """Return whether some file has the last part of `name` as its name."""
        return (_parts(name)[-1],) in self._paths

    def find(self, name: str) -> Path | None:
        """Return the file with the longest ending in common with `name`, or None."""
        parts = _parts(name)[-MAX_DEPTH:]
        for first in range(len(parts)):
            if paths := self._paths.get(tuple(parts[first:])):
                if len(paths) > 1:
                    raise InputError(
                        f"{name!r} can mean {paths[0]} or {paths[1]}. Give its folder too, or "
                        "leave one of them out with ignore_files."
                    )
                return paths[0]
        return None


def _parts(name: str) -> list[str]:
    return re.split(r"[/\\]", tidy(name).casefold())


def name_key(path: Path, folder: Path) -> str:
    """Return the path from `folder` in lower case and without its suffix, to match or sort by."""
    return tidy(path.relative_to(folder).with_suffix("").as_posix()).casefold()


def by_name(source: SegmentSource, folder: Path, ending: str = "") -> ByName:
    """Return the images in `folder` whose stem ends in `ending`, by `name_key` without it."""
    found: ByName = {}
    for path in source.pictures(folder):
        name = name_key(path, folder)
        if name.endswith(ending):
            first = found.setdefault(name.removesuffix(ending), path)
            if first != path:
                raise InputError(
                    f"{first} and {path} have the same name. Rename one of them, or leave it out "
                    "with ignore_files."
                )
    return found


def pair_folders(
    source: SegmentSource, images: Path, masks: Path, image_ending: str = "", mask_ending: str = ""
) -> Pairs:
    """Pair each image in the folder `images` with the mask of the same name in `masks`."""
    pictures, labels = by_name(source, images, image_ending), by_name(source, masks, mask_ending)
    return matched(source, pictures, labels, images, masks, mask_ending)


def matched(
    source: SegmentSource, pictures: ByName, labels: ByName, images: Path, masks: Path, ending: str
) -> Pairs:
    """Pair each image with the mask of the same name, and refuse an image without a mask.

    A mask's name may add an ending such as `_mask`, or any ending that all the masks share. The
    last three arguments are for messages.
    """
    if not pictures:
        raise InputError(f"{images} holds no pictures. Add some, or remove the split.")
    mask_of = {MASK_ENDING.sub("", n): path for n, path in labels.items() if n not in pictures}
    mask_of |= labels
    if pictures.keys().isdisjoint(mask_of):
        if all(name.endswith(SATELLITE_ENDING) for name in pictures):
            pictures = {n.removesuffix(SATELLITE_ENDING): path for n, path in pictures.items()}
        mask_of = _without_shared_ending(labels, pictures) | mask_of
    removed = set(source.removed)
    mask_of = {n: masks / f"{n}.png" for n, path in pictures.items() if path in removed} | mask_of
    if alone := [name for name in pictures if name not in mask_of]:
        more = f" Nor have {len(alone) - 1} more." if len(alone) > 1 else ""
        raise InputError(
            f"{pictures[alone[0]]} has no mask in {masks}.{more} "
            f"Add {alone[0]}{ending}.png there, or leave the picture out with ignore_files."
        )
    if unused := sorted(set(labels.values()) - {mask_of[name] for name in pictures}):
        # A picture may have further masks, such as a coloured copy.
        stems = {tidy(path.stem).casefold() for path in source.ignored_pictures()}
        stems.update(name.rpartition("/")[2] for name in pictures)
        if lost := [path for path in unused if stems.isdisjoint(_starts(path.stem))]:
            fault = f"{images} lacks the pictures of {len(lost):,} masks, such as {lost[0].name}."
            source.check_share(len(lost) / (len(lost) + len(pictures)), fault, "Add the pictures. ")
        warnings.warn(
            f"{unused[0]} has no picture in {images}. Masks left out: {len(unused)}.", stacklevel=2
        )
    return {pictures[name]: mask_of[name] for name in sorted(pictures)}


def _starts(stem: str) -> list[str]:
    """Return `stem` in lower case, and each of its starts that ends before a gap."""
    stem = tidy(stem).casefold()
    return [stem[: gap.start()] for gap in re.finditer(r"[_.-]|$", stem)]


def _without_shared_ending(labels: ByName, pictures: ByName) -> ByName:
    """Return the masks by their pictures' names if all add one ending, such as `_manual1`."""
    first = next(iter(labels), "")
    for gap in re.finditer(r"[_.-](?=[^/]*$)", first):
        ending = first[gap.start() :]
        if first[: gap.start()] in pictures and all(name.endswith(ending) for name in labels):
            return {name.removesuffix(ending): path for name, path in labels.items()}
    return {}
