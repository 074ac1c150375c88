"""Converts the images that callbacks log to one format."""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from truestep.errors import InputError

_CHANNELS = (1, 3, 4)


def as_pixels(image: Any) -> np.ndarray:
    """Return an image as a uint8 array of shape (H, W, C). A batch of images becomes a grid."""
    if hasattr(image, "convert"):  # A Pillow image, in any mode.
        image = np.array(image.convert("RGB"))
    if not isinstance(image, Tensor | np.ndarray):
        raise InputError(f"log_image takes a tensor, an array or a Pillow image, got {image!r}.")
    is_array = isinstance(image, np.ndarray)
    pixels = (torch.from_numpy(image.copy()) if is_array else image).detach().cpu()  # type: ignore[union-attr]
    shape = tuple(pixels.shape)
    pixels = pixels[None] if pixels.ndim == 2 else pixels
    pixels = pixels[None] if pixels.ndim == 3 else pixels
    if pixels.ndim == 4 and pixels.shape[1] not in _CHANNELS:
        pixels = pixels.permute(0, 3, 1, 2)
    if pixels.ndim != 4 or pixels.shape[1] not in _CHANNELS or not pixels.numel():
        raise InputError(
            "log_image takes an image (H, W), (C, H, W) or (H, W, C) with 1, 3 or 4 channels, or "
            f"a batch of them, got shape {shape}."
        )
    if pixels.dtype != torch.uint8:
        pixels = _on_a_scale_of_255(pixels.double().nan_to_num(0, 1, 0))
    return _grid(pixels).permute(1, 2, 0).contiguous().numpy()


def _on_a_scale_of_255(values: Tensor) -> Tensor:
    """Map the range 0 to 1 onto uint8, first widening that range to include all the values."""
    least, most = min(float(values.min()), 0), max(float(values.max()), 1)
    return ((values - least) / (most - least) * 255).round().to(torch.uint8)


def _grid(images: Tensor) -> Tensor:
    if len(images) == 1:
        return images[0]
    columns = math.ceil(math.sqrt(len(images)))
    padded = F.pad(images, (1, 1, 1, 1, 0, 0, 0, -len(images) % columns))
    return torch.cat([torch.cat(list(row), 2) for row in padded.split(columns)], 1)
