"""Image transforms and augmentation, built from torchvision's and timm's parts."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from timm.data import auto_augment_transform, rand_augment_transform
from timm.data.transforms import str_to_interp_mode, str_to_pil_interp
from torch import Tensor
from torch.nn import functional as F
from torch.utils.data import default_collate
from torchvision import transforms
from torchvision.transforms import v2

from truestep.errors import InputError
from truestep.recipes.classify.settings import ClassifySettings

Step = Callable[[Any], Any]

MAX_BYTES_IN_MEMORY = 1 << 30


def work_on_whole_batches(s: ClassifySettings, pictures: int) -> bool:
    """Return whether a data set of `pictures` images can be kept decoded and augmented in batches.

    It must fit in `MAX_BYTES_IN_MEMORY`, and use no augmentation other than random shifts and
    horizontal flips, which run on the device.
    """
    assert s.image_size is not None
    return (
        pictures * s.channels * s.image_size**2 <= MAX_BYTES_IN_MEMORY
        and s.crop == "pad"
        and s.crop_size in (None, s.image_size)
        and s.crop_pct in (None, 1)
        and s.hflip in (0, 0.5)
        and not (s.vflip or s.color_jitter or s.auto_augment or s.erase or s.mixup or s.cutmix)
    )


def need_no_framing(settings: ClassifySettings, pixels: Tensor) -> bool:
    """Return whether evaluation can use `pixels` (N, C, H, W) without a resize or a crop.

    They must already have the configured size and channels, and `crop_pct` must be 1.
    """
    side = settings.image_size
    return pixels.shape[1:] == (settings.channels, side, side) and _crop_pct(settings) == 1


def _crop_pct(settings: ClassifySettings) -> float:
    return settings.crop_pct or (0.875 if settings.crop == "resized" else 1)


def resized_side(settings: ClassifySettings) -> int:
    """Return the size in pixels to which evaluation resizes an image before the centre crop."""
    assert settings.image_size is not None
    return int(settings.image_size / _crop_pct(settings))


def statistics(settings: ClassifySettings) -> tuple[list[float], list[float]]:
    assert settings.mean is not None and settings.std is not None
    return settings.mean, settings.std


def describe(
    settings: ClassifySettings, pixel_range: Sequence[float] | None, *, drafts: bool
) -> dict[str, Any]:
    """Describe the evaluation preprocessing as plain values, for a program without truestep.

    `drafts` says whether JPEGs are decoded at reduced size, with Pillow's `draft`.
    """
    return {
        "colour": "RGB" if settings.channels == 3 else "L",
        **({"draft": resized_side(settings)} if drafts else {}),
        "resize": resized_side(settings),
        "resize_sides": "both" if settings.squash else "shorter",
        "center_crop": settings.image_size,
        "crop_pct": _crop_pct(settings),
        **settings.model_dump(include={"image_size", "interpolation", "mean", "std"}),
        "pixel_range": pixel_range,
    }


def framing(settings: ClassifySettings) -> list[Step]:
    """Return the evaluation transforms: a resize, then a centre crop to `image_size`."""
    side = resized_side(settings)
    return [
        transforms.Resize(
            (side, side) if settings.squash else side, str_to_interp_mode(settings.interpolation)
        ),
        transforms.CenterCrop(settings.image_size),
    ]


def cropping(settings: ClassifySettings) -> list[Step]:
    """Return the training transforms that take a random crop of `image_size` from an image."""
    size, mode = settings.image_size, str_to_interp_mode(settings.interpolation)
    if settings.crop == "resized":
        return [transforms.RandomResizedCrop(size, settings.scale, settings.ratio, mode)]
    side = settings.crop_size or size
    return [
        transforms.Resize((side, side) if settings.squash else side, mode),
        transforms.CenterCrop(side),
        transforms.RandomCrop(side, settings.pad),
        transforms.Resize(size, mode),
    ]


def flipping(settings: ClassifySettings) -> list[Step]:
    chances = {
        transforms.RandomHorizontalFlip: settings.hflip,
        transforms.RandomVerticalFlip: settings.vflip,
    }
    return [flip(chance) for flip, chance in chances.items() if chance]


def colouring(settings: ClassifySettings) -> list[Step]:
    """Return the transforms for the `auto_augment` policy and colour jitter, where set."""
    steps = [_policy(settings.auto_augment, settings)] if settings.auto_augment else []
    if settings.color_jitter:
        steps.append(transforms.ColorJitter(*[settings.color_jitter] * 3))
    return steps


def to_pixels(settings: ClassifySettings) -> list[Step]:
    """Return the transforms from an RGB image to a uint8 tensor (channels, H, W)."""
    return [*_greying(settings), transforms.PILToTensor()]


def to_rows(settings: ClassifySettings) -> list[Step]:
    """Return the transforms from an RGB image to a uint8 tensor (H, W, channels).

    This is Pillow's layout, so the host need not transpose the pixels.
    """
    return [*_greying(settings), _as_rows]


def _greying(settings: ClassifySettings) -> list[Step]:
    return [transforms.Grayscale()] if settings.channels == 1 else []


def _as_rows(picture: Image.Image) -> Tensor:
    return torch.from_numpy(np.array(picture)).view(picture.height, picture.width, -1)


def normalisation(settings: ClassifySettings) -> list[Step]:
    return [
        transforms.ConvertImageDtype(torch.float32),
        transforms.Normalize(settings.mean, settings.std, inplace=True),
    ]


def erasing(settings: ClassifySettings) -> list[transforms.RandomErasing]:
    return [transforms.RandomErasing(settings.erase, value="random")] if settings.erase else []


def policy_options(settings: ClassifySettings) -> dict[str, Any]:
    """Return the `hparams` argument for timm's augmentation policies."""
    assert settings.image_size is not None and settings.mean is not None
    fill = [min(max(round(255 * value), 0), 255) for value in settings.mean]
    return {
        "translate_const": int(settings.image_size * 0.45),
        "img_mean": tuple(fill * (3 // len(fill))),
        "interpolation": str_to_pil_interp(settings.interpolation),
    }


def _policy(text: str, settings: ClassifySettings) -> Step:
    build = rand_augment_transform if text.startswith("rand") else auto_augment_transform
    try:
        return build(text, hparams=policy_options(settings))
    except (AssertionError, ValueError):
        raise InputError(
            f"auto_augment={text} is no policy of timm's. Examples: rand-m9-mstd0.5 (RandAugment), "
            "original or v0 (AutoAugment)."
        ) from None


class Mixing:
    """A collate function that applies mixup or cutmix to a batch, and gives soft labels."""

    def __init__(self, settings: ClassifySettings, num_classes: int) -> None:
        alphas = {v2.MixUp: settings.mixup, v2.CutMix: settings.cutmix}
        self.mix = v2.RandomChoice(
            [kind(alpha=alpha, num_classes=num_classes) for kind, alpha in alphas.items() if alpha]
        )
        self.probability = settings.mix_prob
        self.num_classes = num_classes

    def __call__(self, samples: Sequence[tuple[Tensor, int]]) -> tuple[Tensor, Tensor]:
        return self.apply(
            *default_collate([(image, self.soften(label)) for image, label in samples])
        )

    def soften(self, label: int | Tensor) -> Tensor:
        """Return `label` as a one-hot float vector. A multi-label vector is returned unchanged."""
        label = torch.as_tensor(label)
        return label if label.ndim else F.one_hot(label, self.num_classes).float()

    def apply(self, images: Tensor, soft_labels: Tensor) -> tuple[Tensor, Tensor]:
        if torch.rand(()) < self.probability:
            return self.mix(images, soft_labels)
        return images, soft_labels
