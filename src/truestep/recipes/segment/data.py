"""The dataset of images and masks, and their joint augmentation."""

from collections.abc import Callable

import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset
from torchvision import tv_tensors
from torchvision.transforms import InterpolationMode, v2

from truestep.errors import InputError
from truestep.recipes.common.images import BadPicture
from truestep.recipes.common.reader import PictureReader
from truestep.recipes.segment.masks import IGNORED
from truestep.recipes.segment.settings import SegmentSettings
from truestep.recipes.segment.splits import Pair


class Augmentation:
    """A transform that rescales, crops and flips an image and its mask, then jitters colours."""

    def __init__(self, settings: SegmentSettings) -> None:
        self.shorter_side = settings.shorter_side
        self.scales = settings.scales
        fill = {tv_tensors.Mask: IGNORED, "others": 128}
        self.crop = v2.RandomCrop(settings.image_size, pad_if_needed=True, fill=fill)
        self.flip = v2.RandomHorizontalFlip(0.5 if settings.flip else 0)
        self.jitter = v2.ColorJitter(*[settings.color_jitter] * 3)

    def __call__(self, image: Image.Image, labels: Tensor) -> tuple[Image.Image, Tensor]:
        scale = self.scales[int(torch.randint(len(self.scales), ()))]
        if self.shorter_side is not None:
            scale *= self.shorter_side / min(image.size)
        size = [max(round(side * scale), 1) for side in labels.shape]
        image = v2.functional.resize(image, size)
        # Plain NEAREST would shift the mask against the image by up to half a pixel.
        labels = v2.functional.resize(labels[None], size, InterpolationMode.NEAREST_EXACT)[0]
        image, mask = self.flip(*self.crop(image, tv_tensors.Mask(labels)))
        return self.jitter(image), mask.as_subclass(Tensor)


class LabelledPictures(Dataset[tuple[Tensor, Tensor]]):
    """A dataset of normalised images (3, H, W) with their class indices (H, W).

    In training, an unreadable pair is replaced by the next readable pair. Otherwise it is replaced
    by a blank image in which every pixel is ignored.
    """

    def __init__(
        self,
        pairs: list[Pair],
        reader: PictureReader,
        normalise: Callable[[Image.Image], Tensor],
        augment: Augmentation | None = None,
    ) -> None:
        self.pairs = pairs
        self.reader = reader
        self.normalise = normalise
        self.augment = augment

    def sample_name(self, index: int) -> str:
        return self.reader.name_of(self.pairs[index].image)

    def __len__(self) -> int:
        return len(self.pairs)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        image, labels = self._read(index)
        if self.augment is not None:
            image, labels = self.augment(image, labels)
        return self.normalise(image), labels.long()

    def _read(self, index: int) -> tuple[Image.Image, Tensor]:
        for offset in range(len(self) if self.augment else 1):
            pair = self.pairs[(index + offset) % len(self)]
            try:
                return self.reader.open(pair.image), torch.from_numpy(pair.labels())
            except BadPicture as error:
                self.reader.note(BadPicture(str(error), pair.image))
        if self.augment:
            raise InputError("none of the training pictures can be read.")
        return Image.new("RGB", (64, 64)), torch.full((64, 64), IGNORED, dtype=torch.uint8)
