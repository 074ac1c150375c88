"""The pixel values that mask files store, and their translation to class indices.

A stored value is one integer. A grey level or a palette index is used as it is, and a colour is
`COLOUR` plus its 24 bits. A colour whose three channels are equal counts as that grey level.
"""

import struct
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Protocol

import numpy as np
from PIL import Image, ImageChops, ImageFilter, ImageOps

from truestep.errors import InputError
from truestep.recipes.common.images import open_stored
from truestep.recipes.common.members import Location

IGNORED = 255
COLOUR = 1 << 24
_JPEG_SUFFIXES = (".jpg", ".jpeg", ".jfif")
_MOST_NOISE = 32
"""How far compression can move a whole patch of 5x5 pixels from black or from white."""


class DrawnMask(Protocol):
    """A mask that is drawn on demand, from shapes in the file `path`."""

    @property
    def path(self) -> Path: ...

    def draw(self) -> Image.Image: ...


Mask = Location | DrawnMask


def stored_value(value: int | str | Sequence[int]) -> int:
    """Convert a number, "#rrggbb" or (r, g, b) to the integer that represents it in a mask."""
    if isinstance(value, int):
        return value
    red, green, blue = bytes.fromhex(value[1:]) if isinstance(value, str) else value
    return red if red == green == blue else COLOUR | red << 16 | green << 8 | blue


def spelt(value: int) -> str:
    """Format a stored value for a message: "#rrggbb" for a colour, and otherwise the number."""
    return f"#{value - COLOUR:06x}" if value >= COLOUR else str(value)


def has_colours(values: Mapping[int, int]) -> bool:
    return any(value >= COLOUR for value in values)


def _values(mask: Image.Image, by_colour: bool) -> np.ndarray:
    if len(mask.getbands()) == 1 and not (by_colour and mask.mode == "P"):
        return np.asarray(mask).astype(np.int32)
    red, green, blue = np.asarray(mask.convert("RGB")).astype(np.int32).transpose(2, 0, 1)
    return np.where((red == green) & (red == blue), red, COLOUR | red << 16 | green << 8 | blue)


def is_pure(value: int) -> bool:
    """Return whether each channel of a stored value is 0 or 255."""
    return set((value % COLOUR).to_bytes(3)) <= {0, 255} if value >= COLOUR else value in (0, 255)


def _stored(mask: Mask) -> Image.Image:
    return open_stored(mask) if isinstance(mask, Location) else mask.draw()


def _is_jpeg(mask: Mask, picture: Image.Image) -> bool:
    is_named_so = isinstance(mask, Path) and mask.suffix.lower() in _JPEG_SUFFIXES
    return is_named_so or "jfif" in picture.info


def _denoised(mask: Mask, picture: Image.Image, rounded: bool) -> Image.Image:
    """Round a JPEG to black and white, and with `rounded` each channel of a mask to 0 or 255."""
    if _is_jpeg(mask, picture):
        picture = picture.convert("L")
    elif not (rounded and picture.mode in ("L", "RGB", "RGBA")):
        return picture
    return picture.point(lambda level: 255 * (level >= 128))


def _check_denoised(mask: Mask, stored: Image.Image, denoised: Image.Image) -> None:
    """Refuse a mask in which rounding has changed a whole patch, and not only noise and edges."""
    change = ImageChops.difference(stored.convert("RGB"), denoised.convert("RGB"))
    changed = change.point(lambda level: 255 * (level > _MOST_NOISE)).convert("L")
    if (box := changed.getbbox()) is None:
        return
    patches = ImageOps.expand(changed.crop(box), 1).point(bool).filter(ImageFilter.MinFilter(5))
    if patches.getbbox() and _is_jpeg(mask, stored):
        raise blurred(mask)
    if patches.getbbox():
        raise InputError(f"{mask} has an area whose colour is that of no class. Add the class.")


def blurred(mask: Mask) -> InputError:
    return InputError(
        f"{mask} is a JPEG, which blurs all labels but black and white. Save masks as PNG."
    )


@dataclass(frozen=True, slots=True)
class Survey:
    """A summary of one mask file: its PIL mode, size, palette, and pixel count per stored value."""

    mode: str
    size: tuple[int, int]
    packed_counts: bytes
    """Each value and its count as 32-bit integers, which take a fifth of the memory of a dict."""
    palette: bytes
    is_jpeg: bool

    @property
    def counts(self) -> Mapping[int, int]:
        return dict(struct.iter_unpack("ii", self.packed_counts))

    def pixels(self, by_colour: bool) -> Mapping[int, int]:
        """Return the pixel count per value. `by_colour` keys it by palette colour, not index."""
        if not (by_colour and self.palette):
            return self.counts
        colours: Counter[int] = Counter()
        for index, count in self.counts.items():
            colours[stored_value(self.palette[3 * index : 3 * index + 3].ljust(3, b"\0"))] += count
        return colours


def survey(path: Mask, *, rounded: bool = False) -> Survey:
    """Read a mask, check that it can hold labels, and count its pixel values.

    With `rounded`, each channel counts as 0 or 255, whichever is nearer.
    """
    stored = _stored(path)
    if (mask := _denoised(path, stored, rounded)) is not stored:
        _check_denoised(path, stored, mask)
    if mask.mode == "F":
        raise InputError(f"{path} holds floats, but labels are whole numbers. Save it as a PNG.")
    if mask.mode in ("L", "P"):
        counts = {value: count for value, count in enumerate(mask.histogram()) if count}
    else:
        values, numbers = np.unique(_values(mask, by_colour=False), return_counts=True)
        counts = dict(zip(values.tolist(), numbers.tolist(), strict=True))
    if len(counts) > IGNORED + 1:
        raise InputError(
            f"{path} holds {len(counts):,} different values, so it was blurred or is no mask. "
            "Resize masks with the nearest neighbour, and save them as PNG."
        )
    palette = _shared(bytes(mask.getpalette() or ())) if mask.mode == "P" else b""
    packed = b"".join(struct.pack("ii", *entry) for entry in counts.items())
    return Survey(mask.mode, mask.size, packed, palette, _is_jpeg(path, stored))


@lru_cache
def _shared(palette: bytes) -> bytes:
    """Return one object for equal palettes, since a survey of each mask is held in memory."""
    return palette


def read_labels(path: Mask, table: Mapping[int, int], *, rounded: bool = False) -> np.ndarray:
    """Read a mask as (H, W) uint8 class indices. `table` maps stored values to indices."""
    values = _values(_denoised(path, _stored(path), rounded), has_colours(table))
    known = np.array(sorted(table))
    indices = np.searchsorted(known, values).clip(max=len(known) - 1)
    if (known[indices] != values).any():
        raise InputError(f"{path} has changed since it was checked. Start the command again.")
    return np.array([table[value] for value in known.tolist()], dtype=np.uint8)[indices]
