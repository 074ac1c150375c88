"""Thumbnails of the images that a run has logged, to embed in the report."""

import warnings
from collections.abc import Iterator
from pathlib import Path

from PIL import Image

from truestep.recipes.common.findings import Gallery, Thumbnail

MAX_IMAGES_PER_NAME = 4
MAX_NAMES = 12
MAX_PIXELS = 25_000_000
_SIDE, _HEIGHT = 768, 220


def galleries(folder: Path, logged: dict[str, dict[int, str]]) -> Iterator[Gallery]:
    """Yield a gallery of the latest few images that were logged under each name.

    `logged` holds the images' paths, relative to `folder`, by name and then by step.
    """
    for name, paths in list(logged.items())[:MAX_NAMES]:
        latest = sorted(paths)[-MAX_IMAGES_PER_NAME:]
        read = (_read(folder, paths[step], f"step {step:,}") for step in latest)
        if pictures := [picture for picture in read if picture]:
            note = f"the latest {len(pictures)} of {len(paths)}" if len(paths) > len(latest) else ""
            yield Gallery(title=name, note=note, height=_HEIGHT, pictures=pictures)


def _read(folder: Path, name: str, caption: str) -> Thumbnail | None:
    """Return a thumbnail of the PNG file `folder / name`, or warn and return None if it is bad."""
    try:
        path = (folder / name).resolve()
        if not (path.is_relative_to(folder.resolve()) and path.is_file()):
            raise ValueError(f"it is not a file inside {folder}")
        with Image.open(path, formats=["PNG"]) as image:
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(f"it has more than {MAX_PIXELS:,} pixels")
            return Thumbnail.of(image.convert("RGBA"), caption, _SIDE)
    except (OSError, ValueError, SyntaxError, RuntimeError, Image.DecompressionBombError) as error:
        warnings.warn(f"The image {name!r} is left out of the report: {error}.", stacklevel=1)
        return None
