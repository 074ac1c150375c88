"""MindCV's training transform, repeated augmentation and augmentation splits."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image
from timm.data import auto_augment
from timm.data.transforms import str_to_interp_mode
from torch import Tensor
from torch.utils.data import Sampler
from torchvision.transforms import ColorJitter, Compose, RandomErasing, TrivialAugmentWide

from truestep.errors import InputError
from truestep.recipes.classify import transforms
from truestep.recipes.mindcv.settings import MindCVSettings

_NUMBER = r"\d{1,3}(\.\d+)?"
_POLICIES = {
    "randaug": rf"(m|n|mmax|inc)\d\d?|mstd{_NUMBER}|w0",
    "autoaug": rf"mstd{_NUMBER}",
    "autoaugr": rf"mstd{_NUMBER}",
    "3a": rf"mstd{_NUMBER}",
    "augmix": rf"[mwd][1-9]\d?|a(?!0+(\.0+)?$){_NUMBER}",
    "trivialaugwide": r"m([2-9]|[1-9]\d)",
}


def colouring(settings: MindCVSettings) -> list[transforms.Step]:
    """Return the transforms that follow cropping and flipping: the policy, then colour jitter."""
    steps = [policy(settings)] if settings.auto_augment else []
    if settings.color_jitter:
        steps.append(ColorJitter(*settings.color_jitter))
    return steps


def erasing(settings: MindCVSettings) -> list[RandomErasing]:
    area, aspect = settings.erase_scale, settings.erase_ratio
    return (
        [RandomErasing(settings.erase, area, aspect, settings.erase_value)]
        if settings.erase
        else []
    )


def three_views(settings: MindCVSettings) -> Callable[[Image.Image], Tensor]:
    """Return the training transform for `aug_splits=3`, which makes three views of an image."""
    first = [*transforms.cropping(settings), *transforms.flipping(settings)]
    last = [
        *transforms.to_pixels(settings),
        *transforms.normalisation(settings),
        *erasing(settings),
    ]
    return _ThreeViews(Compose(first), Compose(colouring(settings)), Compose(last))


def policy(settings: MindCVSettings) -> transforms.Step:
    """Build the augmentation policy that `auto_augment` names in MindCV's syntax."""
    name, *parts = str(settings.auto_augment).split("-")
    if name not in _POLICIES or not all(re.fullmatch(_POLICIES[name], part) for part in parts):
        raise InputError(
            f"auto_augment={settings.auto_augment} is no policy of MindCV's. It has "
            f"{', '.join(_POLICIES)}, with options as in randaug-m9-mstd0.5-inc1."
        )
    if name == "trivialaugwide":
        bins = int(parts[-1][1:]) if parts else 31
        return TrivialAugmentWide(bins, str_to_interp_mode(settings.interpolation))
    options = transforms.policy_options(settings)
    if name == "augmix":
        return auto_augment.augment_and_mix_transform("-".join([name, *parts]), options)
    parts = ["tweights" if part == "w0" else part for part in parts]
    parts.append("mstd0.5")  # MindCV's default; timm keeps the first that it reads
    if name != "randaug":
        name = name.replace("autoaug", "original")
        return auto_augment.auto_augment_transform("-".join([name, *parts]), options)
    rand = auto_augment.rand_augment_transform("-".join(["rand", *parts]), options)
    if rand.choice_weights is None:  # MindCV uses timm's operations except SolarizeAdd
        rand.ops = [operation for operation in rand.ops if operation.name != "SolarizeAdd"]
    return rand


@dataclass
class _ThreeViews:
    """A transform to (3, channels, H, W): one clean crop, then two augmented copies of it."""

    crop: transforms.Step
    augment: transforms.Step
    finish: transforms.Step

    def __call__(self, picture: Image.Image) -> Tensor:
        clean = self.crop(picture)
        views = clean, self.augment(clean), self.augment(clean)
        return torch.stack([self.finish(view) for view in views])


@dataclass
class SplitCollate:
    """A collate function that turns B samples of three views into 3 B images, clean views first.

    With `one_label_per_image` the batch has B labels, as the JSD loss expects, instead of 3 B.
    """

    collate: Callable[[Any], Any]
    one_label_per_image: bool

    def __call__(self, samples: Sequence[tuple[Tensor, int]]) -> tuple[Tensor, Tensor]:
        flat = [(views[split], label) for split in range(3) for views, label in samples]
        images, labels = self.collate(flat)
        return images, labels[: len(samples)] if self.one_label_per_image else labels


class EpochSampler(Sampler[int]):
    """A sampler of `length` indices out of `size`, with repeated augmentation.

    Each index comes `repeats` times in a row, so an epoch sees that many times fewer distinct
    images (Hoffer et al., "Augment your batch").
    """

    def __init__(self, size: int, length: int, *, repeats: int, shuffle: bool) -> None:
        self.size, self.length, self.repeats, self.shuffle = size, length, repeats, shuffle

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[int]:
        order = torch.randperm(self.size) if self.shuffle else torch.arange(self.size)
        return iter(order[torch.arange(self.length) // self.repeats].tolist())
