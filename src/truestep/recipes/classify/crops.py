"""Choosing an image's crop before the image is decoded, and resizing that crop quickly."""

from dataclasses import dataclass

import torch
from PIL import Image
from timm.data.transforms import RandomResizedCropAndInterpolation
from torch import Tensor
from torch.nn import functional as F

from truestep.recipes.common.images import Part, Size


@dataclass(frozen=True)
class Whole:
    """A callable that, given an image's size, selects the whole image as the region to decode.

    The decoder may shrink the image, as long as its shorter side keeps at least `side` pixels.
    """

    side: int

    def __call__(self, size: Size) -> Part:
        return Part(0, 0, *size, self.side)


@dataclass(frozen=True)
class RandomPart:
    """A callable that, given an image's size, draws the box of a random resized crop to decode.

    It uses timm's sampling of the box, which is far faster than torchvision's.
    """

    side: int
    scale: tuple[float, float]
    ratio: tuple[float, float]

    def __call__(self, size: Size) -> Part:
        draw, shape_only = RandomResizedCropAndInterpolation.get_params, torch.empty(0, *size[::-1])
        top, left, height, width = draw(shape_only, self.scale, self.ratio)
        if not (height and width):  # In a tiny image, a side of the box can round to zero.
            return Part(0, 0, *size, self.side)
        return Part(left, top, width, height, self.side)


@dataclass(frozen=True)
class ToSquare:
    """A transform that resizes an RGB image to an int32 tensor (side, side) of packed pixels.

    Each int32 holds a pixel's R, G and B and a spare byte. Pillow and PyTorch's uint8 resize kernel
    both use that layout, and the spare byte costs less to keep than to remove. PyTorch's kernel has
    Pillow's filters with different rounding, and is three times as fast.
    """

    side: int
    interpolation: str

    def __call__(self, picture: Image.Image) -> Tensor:
        size, mode = (self.side, self.side), self.interpolation
        if mode not in ("bilinear", "bicubic"):
            return _pack_pixels(picture.resize(size, Image.Resampling[mode.upper()]))
        planes = as_rows(_pack_pixels(picture))[None].permute(0, 3, 1, 2)
        resized = F.interpolate(planes, size, mode=mode, antialias=True)
        return resized.permute(0, 2, 3, 1).contiguous().view(torch.int32).view(size)


def _pack_pixels(picture: Image.Image) -> Tensor:
    data = bytearray(picture.tobytes("raw", "RGBX"))
    return torch.frombuffer(data, dtype=torch.int32).view(picture.height, picture.width)


def as_rows(packed: Tensor) -> Tensor:
    """View the packed int32 (H, W) pixels from `ToSquare` as uint8 (H, W, 4)."""
    return packed[..., None].view(torch.uint8)


def as_picture(packed: Tensor) -> Image.Image:
    """Convert the packed int32 (H, W) pixels from `ToSquare` to an RGB image."""
    height, width = packed.shape
    return Image.frombytes("RGB", (width, height), as_rows(packed).numpy().data, "raw", "RGBX")
