"""Augmentation of whole batches on the device, with random numbers that belong to each sample."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import Dataset, default_collate

from truestep._support.checks import check_count, check_flag
from truestep._support.tree import map_tensors
from truestep.errors import InputError


class Draws:
    """The source of random numbers that the transform of a `Transformed` dataset gets with a batch.

    A sample's numbers follow from the trainer's seed, the epoch and the sample's index in the
    epoch. So they are the same whichever batch or rank the sample falls in.

    Args:
        first_seed: The seed of the batch's first sample. Each further sample's is one higher.
        samples: The number of samples in the batch.
        device: The device on which `uniform` returns its numbers.

    Attributes:
        seed: The first sample's seed. Use it for what is drawn once for the whole batch, such as
            mixup's coefficient.
    """

    def __init__(self, first_seed: int, samples: int, device: torch.device) -> None:
        self.seed = first_seed
        seeds = (np.arange(samples, dtype=np.uint64) + np.uint64(first_seed)) << np.uint64(32)
        self._seeds, self._device, self._drawn = seeds[:, None], device, 0

    def uniform(self, count: int) -> Tensor:
        """Return the next `count` random numbers of each sample.

        Args:
            count: How many numbers to draw for each sample.

        Returns:
            A float32 tensor of shape (samples, count), uniform in [0, 1).
        """
        x = self._seeds + np.arange(self._drawn, self._drawn + count, dtype=np.uint64)
        self._drawn += count
        # SplitMix64 (Steele, Lea and Flood, 2014), which is made to be run on a counter.
        x = (x + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
        x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        top_bits = (x >> np.uint64(40)).astype(np.float32)
        return torch.from_numpy(top_bits * np.float32(2**-24)).to(self._device, non_blocking=True)


Transform = Callable[[Any, Draws], Any]


class Transformed(Dataset[Any]):
    """A dataset whose batches pass through `transform(batch, draws)` once they are on the device.

    Images can then be loaded and copied as uint8, and be augmented a batch at a time. Indexed
    outside a trainer, it applies the transform to a batch of one sample, on the CPU.

    Args:
        dataset: A map-style dataset.
        transform: A function that takes a collated batch and its `Draws`, and returns the new
            batch. It must not change how many items the loss covers. `ImageTransform` is an
            example.
    """

    def __init__(self, dataset: Dataset[Any], transform: Transform) -> None:
        self.dataset, self.transform = dataset, transform

    def __len__(self) -> int:
        return len(self.dataset)  # type: ignore[arg-type]

    def __getitem__(self, index: int) -> Any:
        draws = Draws(int(torch.randint(2**32, ())), 1, torch.device("cpu"))
        if (sample := self.dataset[index]) is None:  # for a collate function that leaves it out
            return None
        batch = self.transform(default_collate([sample]), draws)
        return map_tensors(lambda tensor: tensor[0], batch)


class ImageTransform:
    """A transform for `Transformed` that turns uint8 images into normalised float32 images.

    The images are the batch's first item, of shape (N, C, H, W). The other items pass unchanged.

    Args:
        mean: The mean to subtract, on a scale of 0 to 1: one number, or one for each channel.
        std: The standard deviation to divide by, in the same form.
        pad: Shift each image at random by up to this many pixels in each direction, filling with
            black.
        flip: Mirror each image horizontally, with a probability of 0.5.
    """

    def __init__(
        self,
        mean: float | Sequence[float],
        std: float | Sequence[float],
        pad: int = 0,
        flip: bool = False,
    ) -> None:
        self.pad, self.flip = check_count("pad", pad, least=0), check_flag("flip", flip)
        self._means, self._stds = (
            tuple(torch.tensor(v, dtype=torch.float32).view(-1).tolist()) for v in (mean, std)
        )
        if not all(each > 0 for each in self._stds):
            raise InputError(f"std must be above 0, got {std!r}.")

    def __call__(self, batch: Sequence[Any], draws: Draws) -> list[Any]:
        images, *rest = batch
        if images.dtype != torch.uint8 or images.ndim != 4:
            raise InputError(
                "ImageTransform needs uint8 images of shape (N, C, H, W), got "
                f"{images.dtype} of shape {tuple(images.shape)}."
            )
        if self.pad or self.flip:
            images = self._shift_and_mirror(images, draws.uniform(3))
        gain, offset = _gain_and_offset(self._means, self._stds, images.device)
        return [images.float().mul_(gain).add_(offset), *rest]

    def _shift_and_mirror(self, images: Tensor, draws: Tensor) -> Tensor:
        _, channels, height, width = images.shape
        top, left = (draws[:, :2, None] * (2 * self.pad + 1)).long().unbind(1)
        rows = top + torch.arange(height, device=images.device)
        columns = left + torch.arange(width, device=images.device)
        if self.flip:
            columns = torch.where(draws[:, 2:] < 0.5, columns.flip(1), columns)
        pixels = (rows[:, :, None] * (width + 2 * self.pad) + columns[:, None, :]).flatten(1)
        padded = F.pad(images, (self.pad,) * 4).flatten(2)
        return padded.gather(2, pixels[:, None].expand(-1, channels, -1)).view(images.shape)


@functools.lru_cache
def _gain_and_offset(
    mean: tuple[float, ...], std: tuple[float, ...], device: torch.device
) -> tuple[Tensor, Tensor]:
    """Return the (C, 1, 1) tensors that normalise uint8 images as `images * gain + offset`.

    They are cached outside the transform, which may be pickled for workers that have no device.
    """
    means, stds = (torch.tensor(v, dtype=torch.float32).view(-1, 1, 1) for v in (mean, std))
    return (1 / (255 * stds)).to(device), (-means / stds).to(device)
