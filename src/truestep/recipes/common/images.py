"""Pictures and folders of pictures, as cameras, archivers and file managers leave them."""

import io
import os
import struct
import unicodedata
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from truestep.errors import InputError
from truestep.recipes.common.text import tidy

MAX_PIXELS = 80_000_000

# Pillow knows more, among them EPS, which it would hand to Ghostscript.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm"}
)
_UNREAD = frozenset({".heic", ".heif", ".avif", ".jxl"})
_SPLITS = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validation"),
    "test": ("test", "testing"),
}


@contextmanager
def _opened(source: Path | bytes, name: str | None) -> Iterator[Image.Image]:
    name = name or (str(source) if isinstance(source, Path) else "an image record")
    too_large = f"{name} has more than the limit of {MAX_PIXELS:,} pixels. Scale it down."
    try:
        file = io.BytesIO(source) if isinstance(source, bytes) else source
        with Image.open(file, formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise InputError(too_large)
            yield image
    except InputError:
        raise
    except Image.DecompressionBombError:
        raise InputError(too_large) from None
    except Image.UnidentifiedImageError:
        raise InputError(
            f"{name} is not a picture in a known format ({', '.join(_FORMATS)}). "
            "Convert or remove it."
        ) from None
    except FileNotFoundError:
        raise InputError(f"{name} does not exist.") from None
    except (OSError, ValueError, SyntaxError, EOFError, struct.error) as error:
        raise InputError(f"{name} can't be read ({error}). Replace or remove it.") from None


def image_size(source: Path | bytes, *, name: str | None = None) -> tuple[int, int]:
    """The upright (width, height), from the header alone: a quick check before training."""
    with _opened(source, name) as image:
        # The base method reads the header only. PNG's own method would decode the pixels.
        turned = Image.Image.getexif(image).get(0x0112) in (5, 6, 7, 8) and image.format != "TIFF"
        return (image.height, image.width) if turned else image.size


def open_image(
    source: Path | bytes, mode: str | None = "RGB", *, name: str | None = None
) -> Image.Image:
    """A picture as a viewer shows it: upright, in 8 bits, and white where it is transparent.

    `mode=None` keeps the stored values, as label masks need. Errors name the file, or `name`.
    """
    with _opened(source, name) as stored:
        image = ImageOps.exif_transpose(stored)
        if mode is None:
            return image
        if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white
            image = Image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        return image if image.mode == mode else image.convert(mode)


def visible_entries(folder: Path) -> list[os.DirEntry[str]]:
    """What a folder holds, in an order that is the same on every system, without hidden files."""
    if not folder.is_dir():
        fault = "is a file, not a folder" if folder.exists() else "does not exist"
        raise InputError(f"{folder} {fault}. Check the path, and unpack archives first.")
    with os.scandir(folder) as entries:
        shown = [e for e in entries if e.name[0] != "." and e.name not in ("__MACOSX", "@eaDir")]
    return sorted(shown, key=lambda entry: tidy(entry.name))


def list_images(folder: Path) -> list[Path]:
    """The pictures in a folder and in those below it, in a fixed order."""
    found = []
    for entry in visible_entries(folder):
        path = Path(entry)
        if not entry.is_dir():
            if path.suffix.lower() in SUFFIXES:
                found.append(path)
            elif path.suffix.lower() in _UNREAD:
                message = f"{path.suffix} pictures are left out. Convert them to JPEG or PNG."
                warnings.warn(message, stacklevel=1)
        elif not (entry.is_symlink() and folder.resolve().is_relative_to(path.resolve())):
            found += list_images(path)
    return found


def find_pictures(inputs: Sequence[str]) -> list[Path]:
    """The pictures that a command names, as files or as folders of them."""
    paths: list[Path] = []
    for path in map(Path, inputs):
        found = list_images(path) if path.is_dir() else [path]
        if not found:
            raise InputError(f"{path} holds no pictures.")
        paths += found
    return paths


def class_folders(root: Path) -> dict[str, list[Path]]:
    """The pictures of each class, for a folder with one subfolder a class. Sorted by name."""
    classes: dict[str, list[Path]] = {}
    for entry in visible_entries(root):
        if not entry.is_dir():
            continue
        name, images = tidy(entry.name), list_images(Path(entry))
        if not images:
            raise InputError(
                f"{entry.path} holds no pictures ({', '.join(sorted(SUFFIXES))}). "
                "Add some, or remove the folder."
            )
        if not name or any(unicodedata.category(char) in ("Cc", "Cs") for char in name):
            raise InputError(f"the name of {entry.path!r} is not printable UTF-8. Rename it.")
        if name in classes:
            raise InputError(f"{root} has two folders for the class {name!r}. Merge them.")
        classes[name] = images
    if not classes:
        raise InputError(
            f"{root} holds no class folders. Put each class's pictures in a folder of its name."
        )
    return classes


def find_split(root: Path, split: str) -> Path | None:
    """The folder of "train", "val" or "test", in any case and spelling (`Validation`)."""
    folders = {tidy(e.name).lower(): Path(e) for e in visible_entries(root) if e.is_dir()}
    return next((folders[name] for name in _SPLITS[split] if name in folders), None)
