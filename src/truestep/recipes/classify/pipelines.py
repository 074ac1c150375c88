"""From stored pictures to batches: what is decoded, and where each step is done."""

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
    """The steps from a stored picture to the network's input.

    Attributes:
        on_host: Runs on each picture, in a loader's process.
        choose: Picks the part that is decoded. None is all of it, at full size.
        relabel: Runs on each label.
        collate: Makes a training batch, if not `default_collate`.
        on_device: Runs on each batch.
    """

    on_host: Transform
    choose: Choice | None = None
    relabel: Callable[[Label], Label] | None = None
    collate: Callable[[Any], Any] | None = None
    on_device: Finishing | None = None

    def finish(self, batch: Sequence[Tensor], device: torch.device) -> Sequence[Tensor]:
        """`on_device`, for a batch that no trainer delivers."""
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
        # The trainer counts a batch's items on the host, so labels are soft before they are mixed.
        relabel=mixing.soften if mixing else None,
        on_device=Finishing(*transforms.statistics(settings), erasing, mixing),
    )


def for_evaluation(settings: ClassifySettings) -> Pipeline:
    """Pillow resizes here, so that a program without PyTorch can make the very same pixels."""
    return Pipeline(
        Compose([*transforms.framing(settings), *transforms.to_rows(settings)]),
        crops.Whole(transforms.resized_side(settings)),
        on_device=Finishing(*transforms.statistics(settings)),
    )


class TransformedPictures(Dataset[Any]):
    """A data set of (tensor, label), for a loader: the host's share of a pipeline.

    In training, the next readable picture takes a bad one's turn. Otherwise its item is None.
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
                if pipeline.choose:  # It has drawn for a damaged file, but not for a removed one.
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
        """A batch of the readable pictures, which may be none."""
        if readable := [sample for sample in samples if sample is not None]:
            return (self.pipeline.collate or default_collate)(readable)
        blank = self.pipeline.on_host(Image.new("RGB", (8, 8))), self.pictures.label(0)
        return [part[:0] for part in default_collate([blank])]

    def for_trainer(self) -> Dataset[Any]:
        """With the device's share, which the trainer runs."""
        on_device = self.pipeline.on_device
        return ts.data.Transformed(self, on_device) if on_device else self


class DecodedPictures(TensorDataset):
    """Pixels and labels, each row with the name of the picture that it came from."""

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
    """The pictures decoded once, to be shifted and mirrored on the device."""
    shape = settings.channels, settings.image_size, settings.image_size
    if isinstance(pictures, PictureArray) and pictures.pixels.shape[1:] == shape:
        held = DecodedPictures(pictures.pixels, pictures.labels)
    else:
        decode = Compose([*transforms.framing(settings), *transforms.to_pixels(settings)])
        decoded = TransformedPictures(pictures, Pipeline(decode, choose), reader, training=training)
        held = _stacked(decoded)
    pad, flip = (settings.pad, bool(settings.hflip)) if training else (0, False)
    transform = ts.data.ImageTransform(*transforms.statistics(settings), pad, flip)
    return ts.data.Transformed(held, transform)


def _stacked(dataset: TransformedPictures) -> DecodedPictures:
    pixels, labels = (part.new_empty(len(dataset), *part.shape[1:]) for part in dataset.collate([]))
    names: list[str | None] = []
    for index in range(len(dataset)):
        if sample := dataset[index]:
            pixels[len(names)], labels[len(names)] = sample
            names.append(dataset.sample_name(index))
    return DecodedPictures(pixels[: len(names)], labels[: len(names)], names)
