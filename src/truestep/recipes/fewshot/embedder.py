"""The network that embeds images as vectors for LEO, and the task on which it is trained."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.transforms.v2 import Normalize

from truestep.recipes.classify.models import build_model, check_fits, model_input

CONV4, CONV4_WIDTH = "conv4", 64
COSINE_SCALE = 16.0


class Conv4(nn.Sequential):
    """Four convolution blocks of 64 channels, then a projection to 64 features."""

    def __init__(self, image_size: int, width: int = CONV4_WIDTH) -> None:
        layers: list[nn.Module] = []
        for inputs in (3, width, width, width):
            # Pooling comes first, so that the norm and the ReLU see a quarter of the values.
            layers += [
                nn.Conv2d(inputs, width, 3, padding=1, bias=False),
                nn.MaxPool2d(2, ceil_mode=True),
                nn.BatchNorm2d(width),
                nn.ReLU(inplace=True),
            ]
        cells = math.ceil(image_size / 16) ** 2
        super().__init__(*layers, nn.Flatten(), nn.Linear(cells * width, width, bias=False))
        self.append(nn.BatchNorm1d(width))


class Embedder(nn.Module):
    """Conv-4 or a timm model, which maps (B, 3, H, W) images in [0, 1] to (B, features) vectors.

    A timm model keeps its unused head, so that `network` can load the weights of any classifier.
    """

    def __init__(self, model: str, image_size: int, *, download: bool = False) -> None:
        super().__init__()
        self.network: Any
        if model == CONV4:
            self.network, self.features = Conv4(image_size), CONV4_WIDTH
            self.normalise = Normalize([0.5] * 3, [0.5] * 3)
        else:
            self.network = build_model(model, 1, image_size=image_size, pretrained=download)
            check_fits(self.network, model, (3, image_size, image_size), [1])
            self.network.get_classifier().requires_grad_(False)
            self.features = self.network.head_hidden_size
            self.normalise = Normalize(*model_input(model)[1:3])

    def forward(self, images: Tensor) -> Tensor:
        images = self.normalise(images)
        if isinstance(self.network, Conv4):
            return self.network(images)
        return self.network.forward_head(self.network.forward_features(images), pre_logits=True)


class CosineClassifier(nn.Module):
    """An embedder with a cosine-similarity head over all training classes, for training it."""

    def __init__(self, embedder: Embedder, classes: int) -> None:
        super().__init__()
        self.embedder = embedder
        self.directions = nn.Parameter(0.02 * torch.randn(classes, embedder.features))

    def forward(self, images: Tensor) -> Tensor:
        vectors = F.normalize(self.embedder(images), dim=-1)
        return COSINE_SCALE * F.linear(vectors, F.normalize(self.directions, dim=-1))


@dataclass(frozen=True)
class Distortion:
    """A transform for `ts.data.Transformed` that gives each uint8 image a random affine warp.

    With `turns=4`, an image is also rotated by a random multiple of 90 degrees, and each rotation
    gets a separate label. The output images are floats in [0, 1].
    """

    turns: int
    strength: float

    def __call__(self, batch: Sequence[Tensor], draws: Any) -> tuple[Tensor, Tensor]:
        pixels, labels = batch
        uniform = draws.uniform(7)
        turns = (uniform[:, 0] * self.turns).long()
        angles = turns * (math.pi / 2)
        cos, sin, zero = angles.cos(), angles.sin(), torch.zeros_like(angles)
        rotation = torch.stack([cos, -sin, zero, sin, cos, zero], dim=1)
        affine = rotation + self.strength * (2 * uniform[:, 1:] - 1)
        grid = F.affine_grid(affine.view(-1, 2, 3), list(pixels.shape), align_corners=False)
        images = F.grid_sample(pixels / 255, grid, padding_mode="border", align_corners=False)
        return images, labels * self.turns + turns
