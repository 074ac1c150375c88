"""Reading one file of COCO's JSON, and drawing its polygons and run-length masks as labels."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from truestep.errors import InputError
from truestep.recipes.common.folders import is_printable
from truestep.recipes.common.images import MAX_PIXELS
from truestep.recipes.common.tables import MAX_JSON_BYTES
from truestep.recipes.common.text import plain_spaces, tidy
from truestep.recipes.segment.masks import IGNORED

BACKGROUND = "background"
_RUN_LENGTHS = re.compile(r"(?:[P-o]{0,6}+[0-O])++")
"""COCO's compressed run lengths. A number is up to seven characters, of which the last is low."""


class Shape(NamedTuple):
    """An annotation's class, or None for pixels to ignore, and its compressed run lengths."""

    name: str | None
    counts: bytes


class CocoImage(NamedTuple):
    """An entry of a COCO file's images, with its annotations."""

    name: str
    height: int
    width: int
    shapes: list[Shape]


@dataclass
class CocoFile:
    """A COCO file's class names and images, and how many of its annotations have only a box."""

    path: Path
    classes: list[str]
    images: list[CocoImage]
    boxes: int

    @property
    def has_shapes(self) -> bool:
        return any(shape.name for image in self.images for shape in image.shapes)


@dataclass(frozen=True, eq=False)
class CocoMask:
    """The mask of an image in the COCO file `path`. `indices` has each class name's index."""

    path: Path
    image: CocoImage
    indices: Mapping[str, int] = field(repr=False)

    def __str__(self) -> str:
        return f"{self.path} ({self.image.name!r})"

    def draw(self) -> Image.Image:
        """Return the class indices, with smaller shapes over larger, and 0 where there is none."""
        tools, size = _pycocotools(), [self.image.height, self.image.width]
        shapes = [(name, {"size": size, "counts": counts}) for name, counts in self.image.shapes]
        areas = [int(tools.area(runs)) for _, runs in shapes]
        labels = np.zeros(size, np.uint8, order="F")  # the order in which pycocotools decodes
        for index in sorted(range(len(shapes)), key=lambda i: (bool(shapes[i][0]), -areas[i])):
            name, runs = shapes[index]
            try:
                inside = tools.decode(runs)
                if np.count_nonzero(inside) != areas[index]:
                    raise ValueError
            except ValueError:
                raise InputError(f"{self} has a run-length mask of another size.") from None
            np.copyto(labels, self.indices[name] if name else IGNORED, where=inside.view(bool))
        return Image.fromarray(labels)


def _pycocotools() -> ModuleType:
    try:
        from pycocotools import mask
    except ImportError:
        raise InputError(
            'COCO\'s JSON needs pycocotools: pip install "path/to/truestep[coco]"'
        ) from None
    return mask


def read_coco_file(path: Path) -> CocoFile | None:
    """Read and check a JSON file, or return None if it does not have COCO's three lists."""
    if not path.is_file():
        raise InputError(f"{path} is not a regular file.")
    if path.stat().st_size > MAX_JSON_BYTES:
        raise InputError(f"{path} is larger than the limit of {MAX_JSON_BYTES >> 30} GiB for JSON.")
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{path} is not valid JSON ({error}). Copy it again, or leave it out with ignore_files."
        ) from None
    keys = "images", "annotations", "categories"
    if not (isinstance(content, dict) and all(isinstance(content.get(k), list) for k in keys)):
        return None

    categories: dict[str, str] = {}
    images: dict[str, CocoImage] = {}
    boxes = 0
    for key in ("categories", "images", "annotations"):
        for index, entry in enumerate(content[key]):
            try:
                if key == "categories":
                    _add(categories, entry["id"], _class_name(entry["name"]))
                elif key == "images":
                    _add(images, entry["id"], _image(entry))
                else:
                    boxes += not _annotate(entry, images, categories)
            except InputError:
                raise
            except (KeyError, TypeError, ValueError, OverflowError) as error:
                fault = f"lacks {error}" if isinstance(error, KeyError) else f"is faulty ({error})"
                raise InputError(f"{path}: entry {index} of its {key} {fault}.") from None
    used = {shape.name for image in images.values() for shape in image.shapes}
    classes = _classes(content["categories"], categories, used)
    return CocoFile(path, classes, list(images.values()), boxes)


def _add(entries: dict[str, Any], number: object, entry: object) -> None:
    if entries.setdefault(str(number), entry) is not entry:
        raise ValueError(f"the id {number!r:.40} is used twice")


def _class_name(name: object) -> str:
    if not (isinstance(name, str | int) and is_printable(text := tidy(plain_spaces(str(name))))):
        raise ValueError(f"{name!r:.40} is no class name")
    return BACKGROUND if text.strip("_").casefold() == BACKGROUND else text


def _classes(entries: list[Any], names: dict[str, str], used: set[str | None]) -> list[str]:
    """Return the class names in the order of their ids, without a parent that has no annotation.

    Roboflow lists the project's name as a category, and makes it the parent of all others.
    """
    parents = {str(e.get("supercategory")) for e in entries if e.get("supercategory") != e["name"]}
    roots = {str(e["id"]) for e in entries if e.get("supercategory") == "none"}
    ids = sorted(names, key=lambda number: (len(number), number))
    is_parent = {n: n in roots and names[n] in parents and names[n] not in used for n in ids}
    return [names[number] for number in ids if not is_parent[number]]


def _image(entry: Any) -> CocoImage:
    name, height, width = entry["file_name"], int(entry["height"]), int(entry["width"])
    if not (isinstance(name, str) and Path(name).name and "\0" not in name):
        raise ValueError(f"{name!r:.40} is no file name")
    if min(height, width) < 1 or height * width > MAX_PIXELS:
        raise ValueError(f"{width} x {height} is not from 1 to {MAX_PIXELS:,} pixels")
    return CocoImage(name, height, width, [])


def _annotate(entry: Any, images: dict[str, CocoImage], categories: dict[str, str]) -> bool:
    """Add an annotation to its image, and return whether it has an outline, and not only a box."""
    for key, known in (("image_id", images), ("category_id", categories)):
        if str(entry[key]) not in known:
            raise ValueError(f"the file lists no {key} {entry[key]!r:.40}")
    image, outline = images[str(entry["image_id"])], entry.get("segmentation")
    if counts := _run_lengths(outline, image) if outline else None:
        image.shapes.append(Shape(categories[str(entry["category_id"])], counts))
    elif not outline and entry.get("bbox"):
        x, y, width, height = map(float, entry["bbox"])
        corners = [x, y, x + width, y, x + width, y + height, x, y + height]
        image.shapes.append(Shape(None, _run_lengths([corners], image)))
    return bool(outline)


def _run_lengths(outline: Any, image: CocoImage) -> bytes:
    """Return polygons or a run-length mask in compressed form, or b"" if no polygon has an area.

    pycocotools trusts its input, so whatever could overrun its buffers is refused here.
    """
    tools, size = _pycocotools(), [image.height, image.width]
    if isinstance(outline, dict):
        if list(outline["size"]) != size:
            raise ValueError(f"its mask has the size {outline['size']!r:.40}, and not {size}")
        if isinstance(counts := outline["counts"], str):
            if not _RUN_LENGTHS.fullmatch(counts):
                raise ValueError("its counts are not COCO's run lengths")
            return counts.encode()
        if min(counts) < 0 or sum(counts) != image.height * image.width:
            raise ValueError("its counts don't add up to the picture's pixels")
        return tools.frPyObjects({"size": size, "counts": counts}, *size)["counts"]
    is_nested = isinstance(outline[0], list)
    polygons = [np.array(points, float).ravel() for points in (outline if is_nested else [outline])]
    if any(len(p) % 2 or not (np.abs(p) <= 10 * max(size)).all() for p in polygons):
        raise ValueError("a polygon must be pairs of x and y in or near the picture")
    polygons = [points for points in polygons if len(points) >= 6]
    return tools.merge(tools.frPyObjects(polygons, *size))["counts"] if polygons else b""
