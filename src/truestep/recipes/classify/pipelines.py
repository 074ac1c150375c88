"""The pipelines from stored images to batches, split between the host and the device."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset, TensorDataset, default_collate
from torchvision.transforms import Compose, RandomErasing

import truestep as ts
from truestep.errors import InputError
from truestep.recipes.classify import crops, transforms
from truestep.recipes.classify.on_device import Finishing
from truestep.recipes.classify.pictures import Label, PictureArray, Pictures
from truestep.recipes.classify.settings import ClassifySettings
from truestep.recipes.common.images import BadPicture, Choice
from truestep.recipes.common.reader import PictureReader

Transform = Callable[[Image.Image], Tensor]


@dataclass(frozen=True)
class Pipeline:
    """The transforms from a stored image to the network's input.

    Attributes:
        on_host: The transform of each image, which runs in a dataloader worker.
        choose: A function that picks the region to decode. None decodes the whole image at full
            size.
        relabel: The transform of each label.
        collate: The collate function for training batches. None means `default_collate`.
        on_device: The transform of each batch, once the batch is on the device.
    """

    on_host: Transform
    choose: Choice | None = None
    relabel: Callable[[Label], Label] | None = None
    collate: Callable[[Any], Any] | None = None
    on_device: Finishing | None = None

    def finish(self, batch: Sequence[Tensor], device: torch.device) -> Sequence[Tensor]:
        """Move a batch to `device` and apply `on_device`, if set, as the trainer would."""
        if self.on_device is None:
            return batch
        draws = ts.data.Draws(0, len(batch[0]), device)
        return self.on_device([part.to(device) for part in batch], draws)


def for_training(
    settings: ClassifySettings,
    colouring: Sequence[transforms.Step],
    erasing: Sequence[RandomErasing],
    mixing: transforms.Mixing | None,
) -> Pipeline:
    """Return the training pipeline, which is divided between the CPU and the device.

    Each image is cropped, flipped and colour-augmented on the CPU. Each batch is then normalised,
    randomly erased and mixed (mixup or cutmix) on the device.
    """
    assert settings.image_size is not None
    choose: Choice
    flipping, last = transforms.flipping(settings), [*colouring, *transforms.to_rows(settings)]
    if settings.crop == "resized":
        choose = crops.RandomPart(settings.image_size, settings.scale, settings.ratio)
        last = [crops.as_picture, *last] if colouring or settings.channels == 1 else [crops.as_rows]
        steps = [crops.ToSquare(settings.image_size, settings.interpolation), *flipping, *last]
    else:
        choose = crops.Whole(settings.crop_size or settings.image_size)
        steps = [*transforms.cropping(settings), *flipping, *last]
    return Pipeline(
        Compose(steps),
        choose,
        # The trainer counts a batch's items on the host, so the labels must already be soft there,
        # although they are mixed later on the device.
        relabel=mixing.soften if mixing else None,
        on_device=Finishing(*transforms.statistics(settings), erasing, mixing),
    )


def for_evaluation(settings: ClassifySettings) -> Pipeline:
    """Return the pipeline that resizes, centre-crops and normalises, without augmentation.

    Pillow does the resizing, so that a program without PyTorch can reproduce the exact pixels.
    """
    return Pipeline(
        Compose([*transforms.framing(settings), *transforms.to_rows(settings)]),
        crops.Whole(transforms.resized_side(settings)),
        on_device=Finishing(*transforms.statistics(settings)),
    )


class TransformedPictures(Dataset[Any]):
    """A dataset of (tensor, label) that applies the host's part of a pipeline to `pictures`.

    In training, an unreadable image is replaced by the next readable image. Otherwise its item is
    None, which `collate` drops.
    """

    def __init__(
        self, pictures: Pictures, pipeline: Pipeline, reader: PictureReader, *, training: bool
    ) -> None:
        self.pictures, self.pipeline, self.reader = pictures, pipeline, reader
        self.training = training

    def __len__(self) -> int:
        return len(self.pictures)

    def __getitem__(self, index: int) -> tuple[Tensor, Label] | None:
        pipeline, generator = self.pipeline, random.getstate()
        for offset in range(len(self) if self.training else 1):
            try:
                picture, label = self.pictures.item((index + offset) % len(self), pipeline.choose)
            except BadPicture as error:
                self.reader.note(error)
                # `choose` draws random numbers for a damaged file but not for a missing file.
                # Rewind, so that the replacement gets the same crop in both cases.
                if pipeline.choose:
                    random.setstate(generator)
            else:
                label = pipeline.relabel(label) if pipeline.relabel else label
                return pipeline.on_host(picture), label
        if self.training:
            raise InputError("none of the training pictures can be read.")
        return None

    def sample_name(self, index: int) -> str | None:
        return self.pictures.sample_name(index)

    def collate(self, samples: Sequence[tuple[Tensor, Label] | None]) -> list[Tensor]:
        """Collate the readable samples into a batch, which is empty if none is readable."""
        if readable := [sample for sample in samples if sample is not None]:
            return (self.pipeline.collate or default_collate)(readable)
        blank = self.pipeline.on_host(Image.new("RGB", (8, 8))), self.pictures.label(0)
        return [part[:0] for part in default_collate([blank])]

    def for_trainer(self) -> Dataset[Any]:
        """Return this dataset with the pipeline's `on_device` attached, for the trainer to run."""
        on_device = self.pipeline.on_device
        return ts.data.Transformed(self, on_device) if on_device else self


class DecodedPictures(TensorDataset):
    """A dataset of decoded pixels and labels that also knows each image's file name."""

    def __init__(self, pixels: Tensor, labels: Tensor, names: Sequence[str | None] = ()) -> None:
        super().__init__(pixels, labels)
        self._names = names

    def sample_name(self, index: int) -> str | None:
        return self._names[index] if self._names else None


def in_memory(
    pictures: Pictures,
    settings: ClassifySettings,
    choose: Choice | None,
    reader: PictureReader,
    *,
    training: bool,
) -> ts.data.Transformed:
    """Decode all `pictures` once, and return a dataset that is transformed on the device.

    The device normalises each batch and, in training, also shifts and flips its images at random.
    """
    shape = settings.channels, settings.image_size, settings.image_size
    if isinstance(pictures, PictureArray) and pictures.pixels.shape[1:] == shape:
        dataset = DecodedPictures(pictures.pixels, pictures.labels)
    else:
        decode = Compose([*transforms.framing(settings), *transforms.to_pixels(settings)])
        decoded = TransformedPictures(pictures, Pipeline(decode, choose), reader, training=training)
        dataset = _stacked(decoded)
    pad, flip = (settings.pad, bool(settings.hflip)) if training else (0, False)
    transform = ts.data.ImageTransform(*transforms.statistics(settings), pad, flip)
    return ts.data.Transformed(dataset, transform)


def _stacked(dataset: TransformedPictures) -> DecodedPictures:
    """Decode every readable image of `dataset` into one preallocated tensor."""
    pixels, labels = (part.new_empty(len(dataset), *part.shape[1:]) for part in dataset.collate([]))
    names: list[str | None] = []
    for index in range(len(dataset)):
        if sample := dataset[index]:
            pixels[len(names)], labels[len(names)] = sample
            names.append(dataset.sample_name(index))
    return DecodedPictures(pixels[: len(names)], labels[: len(names)], names)
