"""Choosing the part of a picture before it is decoded, and resizing that part quickly."""

from dataclasses import dataclass

import torch
from PIL import Image
from torch.nn import functional as F
from torchvision.transforms import RandomResizedCrop

from truestep.recipes.common.images import Part, Size


@dataclass(frozen=True)
class Whole:
    """All of a picture, which will be resized to no more than `side` along its shorter side."""

    side: int

    def __call__(self, size: Size) -> Part:
        return Part(0, 0, *size, self.side)


@dataclass(frozen=True)
class RandomPart:
    """The part that `RandomResizedCrop` would take."""

    side: int
    scale: tuple[float, float]
    ratio: tuple[float, float]

    def __call__(self, size: Size) -> Part:
        shape_only = torch.empty(0, size[1], size[0])
        top, left, height, width = RandomResizedCrop.get_params(shape_only, self.scale, self.ratio)
        return Part(left, top, width, height, self.side)


@dataclass(frozen=True)
class ToSquare:
    """Resizes an RGB picture to `side` by `side`.

    PyTorch's kernel for uint8 has Pillow's filters and other rounding, and is several times faster.
    """

    side: int
    interpolation: str

    def __call__(self, picture: Image.Image) -> Image.Image:
        size, mode = (self.side, self.side), self.interpolation
        if mode not in ("bilinear", "bicubic"):
            return picture.resize(size, Image.Resampling[mode.upper()])
        # Pillow and the kernel both keep four bytes a pixel, so nothing is repacked.
        pixels = torch.frombuffer(bytearray(picture.tobytes("raw", "RGBX")), dtype=torch.uint8)
        pixels = pixels.view(1, picture.height, picture.width, 4).permute(0, 3, 1, 2)
        resized = F.interpolate(pixels, size, mode=mode, antialias=True)
        rows = resized[0].permute(1, 2, 0).contiguous().numpy()
        return Image.frombytes("RGB", size, rows.data, "raw", "RGBX")
