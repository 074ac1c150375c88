"""Checking and decoding image files of any depth, orientation and colour mode."""

import io
import math
import os
import struct
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageFile, ImageOps
from PIL.JpegImagePlugin import JpegImageFile

from truestep.errors import InputError
from truestep.recipes.common.members import Location, Member

MAX_PIXELS = 80_000_000
MAX_ASPECT = 1000
"""The limit of the longer side over the shorter. Resizing by the shorter side needs a limit."""

# Pillow reads more formats, among them EPS, which it would hand to Ghostscript.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_LAST_BYTES = {"JPEG": b"\xff\xd9", "PNG": b"IEND\xaeB`\x82"}

PixelRange = tuple[float, float]
Size = tuple[int, int]
"""A picture's (width, height) in pixels."""


class Part(NamedTuple):
    """A crop box in an upright picture, in pixels.

    `least_side` is the size to which the crop will be resized. A JPEG may be decoded at a reduced
    size as long as both sides of the crop keep that many pixels.
    """

    left: int
    top: int
    width: int
    height: int
    least_side: int

    def box(self, reduction: int = 1) -> tuple[int, int, int, int]:
        """Return (left, top, right, bottom) divided by `reduction`, and rounded outwards."""
        right, bottom = self.left + self.width, self.top + self.height
        start = self.left // reduction, self.top // reduction
        return *start, math.ceil(right / reduction), math.ceil(bottom / reduction)


Choice = Callable[[Size], Part]
"""A function that takes a picture's size and returns the part to decode."""


class BadPicture(InputError):
    """The error for a picture that can't be used. `source` is its file or its record's name."""

    def __init__(self, message: str, source: Path | str = "") -> None:
        super().__init__(message)
        self.source = source


@contextmanager
def _opened(source: Location | bytes, name: str | None) -> Iterator[ImageFile.ImageFile]:
    """Open a file or encoded bytes without decoding, and turn any failure into `BadPicture`."""
    shown: Path | str = name or "an image record"
    if not isinstance(source, bytes):
        shown = Path(source.path) if isinstance(source, Member) else source

    def bad(fault: str) -> BadPicture:
        return BadPicture(f"{shown} {fault}", shown)

    too_large = f"has more than the limit of {MAX_PIXELS:,} pixels. Scale it down."
    try:
        if isinstance(source, Path) and not source.is_file() and source.exists():
            raise bad("is not a regular file.")  # Opening a FIFO would wait for a writer.
        file = io.BytesIO(source) if isinstance(source, bytes) else source
        with (
            file.open() if isinstance(file, Member) else nullcontext(file) as opened,
            Image.open(opened, formats=_FORMATS) as image,
        ):
            if image.width * image.height > MAX_PIXELS:
                raise bad(too_large)
            if max(image.size) > MAX_ASPECT * min(image.size):
                size = f"{image.width:,} x {image.height:,}"
                raise bad(f"is {size} pixels, narrower than the limit of {MAX_ASPECT:,} to 1.")
            yield image
    except InputError:
        raise
    except Image.DecompressionBombError:
        raise bad(too_large) from None
    except Image.UnidentifiedImageError:
        raise bad(f"is not a picture in a known format ({', '.join(_FORMATS)}).") from None
    except FileNotFoundError:
        raise bad("does not exist.") from None
    except (OSError, ValueError, SyntaxError, EOFError, struct.error) as error:
        raise bad(f"can't be read ({error}).") from None


def image_size(source: Location | bytes, *, name: str | None = None) -> Size:
    """Return a picture's (width, height) after EXIF rotation. Only the header is read."""
    with _opened(source, name) as image:
        return _upright_size(image)


def _upright_size(image: Image.Image) -> Size:
    # The base method reads the header only. PNG's override would decode the pixels.
    turned = Image.Image.getexif(image).get(0x0112) in (5, 6, 7, 8) and image.format != "TIFF"
    return (image.height, image.width) if turned else image.size


def is_picture(path: Path) -> bool:
    """Return whether the file has the header of a usable picture, whatever its name."""
    try:
        with _opened(path, None):
            return True
    except BadPicture:
        return False


def is_deep(image: Image.Image) -> bool:
    """Return whether the image is "deep": its pixels are floats, or integers of over 8 bits."""
    return image.mode[0] in "IF"


def examine(path: Location, *, thoroughly: bool = False) -> PixelRange | None:
    """Check a picture file, and raise `BadPicture` if it can't be used.

    Returns the lowest and highest pixel value of a deep picture (see `is_deep`), and None for any
    other. Unless `thoroughly`, a JPEG or PNG with a valid header and ending is not decoded.
    """
    with _opened(path, None) as image:
        if is_deep(image):
            values = np.asarray(image)
            values = values[np.isfinite(values)]
            return (float(values.min()), float(values.max())) if values.size else None
        if ";16" in str(image.tile) and np.asarray(image.convert("RGB")).max() < 32:
            warnings.warn(
                "Some colour pictures have 16 bits a channel. Only the upper 8 are read, and these "
                "are nearly black. Scale them to the full range, or save them as grey.",
                stacklevel=1,
            )
        if thoroughly or not _ends_in(path, _LAST_BYTES.get(image.format or "")):
            image.load()
    return None


def _ends_in(path: Location, ending: bytes | None) -> bool:
    with path.open("rb") as file:
        file.seek(-len(ending or b""), os.SEEK_END)
        return file.read() == ending


def open_stored(
    source: Location | bytes, *, name: str | None = None, choose: Choice | None = None
) -> Image.Image:
    """Decode a picture and apply its EXIF rotation, but keep its stored values, as masks need.

    `choose` takes the picture's size and returns a crop box, and only that crop is returned. A JPEG
    is then decoded at a half, a quarter or an eighth of its size, if that leaves the crop at least
    its `least_side` pixels each way.
    """
    with _opened(source, name) as stored:
        if choose is None or not isinstance(stored, JpegImageFile):
            return part_of(ImageOps.exif_transpose(stored), choose)
        part = choose(_upright_size(stored))
        spare = min(part.width, part.height) // part.least_side
        reduction = next((factor for factor in (8, 4, 2) if factor <= spare), 1)
        stored.draft(None, (stored.width // reduction, stored.height // reduction))
        ImageOps.exif_transpose(stored, in_place=True)
        return stored.crop(part.box(reduction))


def part_of(picture: Image.Image, choose: Choice | None) -> Image.Image:
    """Return the crop that `choose` picks, or the whole picture if `choose` is None."""
    return picture.crop(choose(picture.size).box()) if choose else picture


def as_rgb(image: Image.Image, pixel_range: PixelRange | None = None) -> Image.Image:
    """Convert an image to 8-bit RGB, with white where it is transparent.

    In a deep image (see `is_deep`), `pixel_range` is mapped to 0-255. Without a range, integers are
    taken to have 16 bits, and floats to run from 0 to 255.
    """
    if is_deep(image) and pixel_range:
        low, high = pixel_range
        levels = (np.asarray(image, dtype=np.float64) - low) * (255 / (high - low))
        image = Image.fromarray(np.nan_to_num(levels).clip(0, 255).round().astype(np.uint8))
    elif image.mode.startswith("I"):  # which `convert` would clip to white
        image = Image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def open_image(
    source: Location | bytes, *, name: str | None = None, choose: Choice | None = None
) -> Image.Image:
    """Decode a picture to upright 8-bit RGB. Errors name the file, or `name` for bytes.

    `choose` gets the picture's size, and returns the part of the picture to decode.
    """
    return as_rgb(open_stored(source, name=name, choose=choose))
