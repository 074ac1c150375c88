"""Choosing the part of a picture before it is decoded, and resizing that part quickly."""

from dataclasses import dataclass

import torch
from PIL import Image
from timm.data.transforms import RandomResizedCropAndInterpolation
from torch import Tensor
from torch.nn import functional as F

from truestep.recipes.common.images import Part, Size


@dataclass(frozen=True)
class Whole:
    """All of a picture, which will be resized to no more than `side` along its shorter side."""

    side: int

    def __call__(self, size: Size) -> Part:
        return Part(0, 0, *size, self.side)


@dataclass(frozen=True)
class RandomPart:
    """The part that a random resized crop takes. timm draws it far faster than torchvision does."""

    side: int
    scale: tuple[float, float]
    ratio: tuple[float, float]

    def __call__(self, size: Size) -> Part:
        draw, shape_only = RandomResizedCropAndInterpolation.get_params, torch.empty(0, *size[::-1])
        top, left, height, width = draw(shape_only, self.scale, self.ratio)
        if not (height and width):  # A small share of a few pixels rounds to none.
            return Part(0, 0, *size, self.side)
        return Part(left, top, width, height, self.side)


@dataclass(frozen=True)
class ToSquare:
    """Resizes an RGB picture to int32 (side, side), with a pixel's four bytes in each number.

    PyTorch's kernel for uint8 has Pillow's filters and other rounding, and is three times as fast.
    Both keep a pixel as R, G, B and a spare byte, which costs less to carry along than to remove.
    """

    side: int
    interpolation: str

    def __call__(self, picture: Image.Image) -> Tensor:
        size, mode = (self.side, self.side), self.interpolation
        if mode not in ("bilinear", "bicubic"):
            return _words(picture.resize(size, Image.Resampling[mode.upper()]))
        planes = as_rows(_words(picture))[None].permute(0, 3, 1, 2)
        resized = F.interpolate(planes, size, mode=mode, antialias=True)
        return resized.permute(0, 2, 3, 1).contiguous().view(torch.int32).view(size)


def _words(picture: Image.Image) -> Tensor:
    data = bytearray(picture.tobytes("raw", "RGBX"))
    return torch.frombuffer(data, dtype=torch.int32).view(picture.height, picture.width)


def as_rows(words: Tensor) -> Tensor:
    """What `ToSquare` gives, as uint8 (H, W, 4)."""
    return words[..., None].view(torch.uint8)


def as_picture(words: Tensor) -> Image.Image:
    """What `ToSquare` gives, in RGB."""
    height, width = words.shape
    return Image.frombytes("RGB", (width, height), as_rows(words).numpy().data, "raw", "RGBX")
