"""The pyramid scene parsing network (Zhao et al., CVPR 2017), on a timm feature extractor."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

BINS = (1, 2, 3, 6)


def _resize(maps: Tensor, size: Sequence[int]) -> Tensor:
    return F.interpolate(maps, size=tuple(size), mode="bilinear", align_corners=False)


def _conv_block(inputs: int, outputs: int, kernel: int) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


def _head(inputs: int, width: int, classes: int, dropout: float) -> nn.Sequential:
    return nn.Sequential(
        _conv_block(inputs, width, 3), nn.Dropout(dropout), nn.Conv2d(width, classes, 1)
    )


class GridPooling(nn.AdaptiveAvgPool2d):
    """Adaptive average pooling to a square grid, which also works in deterministic mode.

    CUDA's backward kernel is not deterministic, since neighbouring bins can share pixels. In
    deterministic mode the bins are therefore averaged slice by slice.
    """

    output_size: int

    def forward(self, input: Tensor) -> Tensor:
        if not torch.are_deterministic_algorithms_enabled():
            return super().forward(input)
        return self._pool_along(self._pool_along(input, -2), -1)

    def _pool_along(self, maps: Tensor, dim: int) -> Tensor:
        side, bins = maps.shape[dim], self.output_size
        spans = [(n * side // bins, math.ceil((n + 1) * side / bins)) for n in range(bins)]
        means = [maps.narrow(dim, start, end - start).mean(dim) for start, end in spans]
        return torch.stack(means, dim)


class PyramidPooling(nn.Module):
    """A module that concatenates a feature map with its averages over 1, 2, 3 and 6 bins a side."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.levels = nn.ModuleList(
            nn.Sequential(GridPooling(bins), _conv_block(inputs, width, 1)) for bins in BINS
        )

    def forward(self, maps: Tensor) -> Tensor:
        context = [_resize(level(maps), maps.shape[-2:]) for level in self.levels]
        return torch.cat([maps, *context], dim=1)


class PSPNet(nn.Module):
    """PSPNet, on a `backbone` that returns feature maps for the auxiliary and the main head.

    Training crops come from images that are already scaled to `shorter_side`. In eval mode the
    network does that scaling itself, so it takes an image of any size and labels every pixel.
    """

    def __init__(
        self,
        backbone: Any,
        classes: int,
        *,
        width: int = 512,
        dropout: float = 0.1,
        auxiliary: bool = True,
        shorter_side: int | None = None,
    ) -> None:
        super().__init__()
        earlier, last = backbone.feature_info.channels()
        self.shorter_side = shorter_side
        self.backbone = backbone
        self.pyramid = PyramidPooling(last, width)
        self.head = _head(last + len(BINS) * width, width, classes, dropout)
        self.auxiliary_head = _head(earlier, width // 2, classes, dropout) if auxiliary else None

    def forward(self, images: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        """Return (B, classes, H, W) logits, paired in training with any auxiliary head's logits."""
        size = images.shape[-2:]
        if self.shorter_side is not None and not self.training:
            scaled = [round(side * self.shorter_side / min(size)) for side in size]
            images = F.interpolate(images, scaled, mode="bilinear", antialias=True)
        earlier, last = self.backbone(images)
        logits = _resize(self.head(self.pyramid(last)), size)
        if self.training and self.auxiliary_head is not None:
            return logits, _resize(self.auxiliary_head(earlier), size)
        return logits
