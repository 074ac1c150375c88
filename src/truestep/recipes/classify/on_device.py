"""The transforms that run on a batch of uint8 images once it is on the device."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torchvision.transforms import RandomErasing

import truestep as ts
from truestep.recipes.classify.transforms import Mixing

_ATTEMPTS = 10
_NOISE_STARTS = 1 << 20


class Erasing:
    """`RandomErasing` for a whole batch at once, with a separate box and noise for each image."""

    def __init__(self, rule: RandomErasing) -> None:
        self._rule = rule
        self._values: Tensor | None = None

    def __call__(self, images: Tensor, draws: ts.data.Draws) -> Tensor:
        height, width = images.shape[2:]
        chance, down, across, start = draws.uniform(4).split(1, dim=1)
        box_height, box_width = self._draw_sides(height, width, draws)
        is_erased = (chance < self._rule.p) & (box_height < height) & (box_width < width)
        rows = _span(box_height, height, down) & is_erased
        inside = rows[:, None, :, None] & _span(box_width, width, across)[:, None, None, :]
        return torch.where(inside, self._filling(images, start[:, 0]), images)

    def _draw_sides(self, height: int, width: int, draws: ts.data.Draws) -> tuple[Tensor, Tensor]:
        """Draw each image's box height and width, both (N, 1), from the first attempt that fits.

        If no attempt fits, the box is too large, and the caller leaves that image unerased.
        """
        area = height * width * _between(self._rule.scale, draws.uniform(_ATTEMPTS))
        aspect = _between(
            [math.log(end) for end in self._rule.ratio], draws.uniform(_ATTEMPTS)
        ).exp()
        heights, widths = (area * aspect).sqrt().round(), (area / aspect).sqrt().round()
        first = ((heights < height) & (widths < width)).int().argmax(1, keepdim=True)
        return heights.gather(1, first), widths.gather(1, first)

    def _filling(self, images: Tensor, start: Tensor) -> Tensor:
        """Return the values that fill the boxes: a constant colour, or Gaussian noise.

        Each image's noise is a slice of one fixed sequence, at the offset `start` from 0 to 1.
        """
        size, is_noise = images[0].numel(), self._rule.value == "random"
        if self._values is None and is_noise:
            seeded = torch.Generator().manual_seed(0)
            self._values = torch.randn(size + _NOISE_STARTS, generator=seeded)
        elif self._values is None:
            self._values = torch.tensor(self._rule.value, dtype=torch.float32).view(-1, 1, 1)
        self._values = self._values.to(images.device)
        if not is_noise:
            return self._values
        return self._values.unfold(0, size, 1)[(start * _NOISE_STARTS).long()].view(images.shape)


def _between(ends: Sequence[float], share: Tensor) -> Tensor:
    low, high = ends
    return low + (high - low) * share


def _span(length: Tensor, side: int, offset: Tensor) -> Tensor:
    """Return an (N, side) mask with `length` consecutive trues, placed by `offset` in [0, 1)."""
    first = (offset * (side - length + 1)).floor()
    positions = torch.arange(side, device=length.device)
    return (positions >= first) & (positions < first + length)


class Finishing:
    """The last transform of a batch, on the device: normalise, erase, then mixup or cutmix.

    The batch's first element is uint8 images (N, H, W, channels), and any fourth channel is
    dropped. The result's first element is float images (N, channels, H, W).
    """

    def __init__(
        self,
        mean: Sequence[float],
        std: Sequence[float],
        erasing: Sequence[RandomErasing] = (),
        mixing: Mixing | None = None,
    ) -> None:
        self._normalise = ts.data.ImageTransform(mean, std)
        self._erasing, self._mixing = list(map(Erasing, erasing)), mixing

    def __call__(self, batch: Sequence[Tensor], draws: ts.data.Draws) -> list[Tensor]:
        pixels, *labels = batch
        (images,) = self._normalise([pixels[..., :3].permute(0, 3, 1, 2).contiguous()], draws)
        for erase in self._erasing:
            images = erase(images, draws)
        if self._mixing is None:
            return [images, *labels]
        with torch.random.fork_rng(devices=[]):  # torchvision draws from the CPU generator
            torch.default_generator.manual_seed(draws.seed)
            return list(self._mixing.apply(images, *labels))
