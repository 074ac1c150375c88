"""Collections of labelled images, stored as files, as an array in memory, or as records."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from truestep.errors import InputError
from truestep.recipes.common.images import Choice, open_image, part_of
from truestep.recipes.common.reader import PictureReader

Label = int | Tensor
"""A class index or, in multi-label data, a float tensor with a 0 or 1 for each class."""


class Pictures(Protocol):
    """The protocol for a sequence of (PIL image, label), however the images are stored."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> tuple[Image.Image, Label]:
        return self.item(index, None)

    def item(self, index: int, choose: Choice | None) -> tuple[Image.Image, Label]:
        """Return (image, label), cropped to the region that `choose` picks, if it is given."""

    def label(self, index: int) -> Label: ...

    def sample_name(self, index: int) -> str | None:
        """Return the image's file name within the data, or None if it is not a separate file."""
        return None

    def take(self, indices: Sequence[int]) -> "Pictures":
        """Return a collection of the same kind with only the items at `indices`."""


@dataclass
class Splits:
    """A data set's class names and splits. `test` is loaded only if it will be scored."""

    classes: list[str]
    train: Pictures
    val: Pictures
    test: Pictures | None = None
    multi_label: bool = False


@dataclass
class PictureFiles(Pictures):
    """Labelled images that are stored one per file and decoded on access."""

    paths: list[str]
    labels: list[Label]
    reader: PictureReader

    def __len__(self) -> int:
        return len(self.paths)

    def item(self, index: int, choose: Choice | None) -> tuple[Image.Image, Label]:
        return self.reader.open(Path(self.paths[index]), choose=choose), self.labels[index]

    def label(self, index: int) -> Label:
        return self.labels[index]

    def sample_name(self, index: int) -> str:
        return self.reader.name_of(Path(self.paths[index]))

    def take(self, indices: Sequence[int]) -> "PictureFiles":
        paths, labels = [self.paths[i] for i in indices], [self.labels[i] for i in indices]
        return PictureFiles(paths, labels, self.reader)

    def without(self, is_unwanted: Callable[[Path], bool]) -> "PictureFiles":
        return self.take([i for i, path in enumerate(self.paths) if not is_unwanted(Path(path))])


@dataclass
class PictureArray(Pictures):
    """Labelled images of one size, decoded and held in memory."""

    pixels: Tensor
    """The images as uint8, with shape (N, 1 or 3, H, W)."""
    labels: Tensor

    def __len__(self) -> int:
        return len(self.labels)

    def item(self, index: int, choose: Choice | None) -> tuple[Image.Image, int]:
        array = self.pixels[index].permute(1, 2, 0).squeeze(2).numpy()
        return part_of(Image.fromarray(array), choose).convert("RGB"), int(self.labels[index])

    def label(self, index: int) -> int:
        return int(self.labels[index])

    def take(self, indices: Sequence[int]) -> "PictureArray":
        rows = torch.tensor(indices, dtype=torch.int64)
        return PictureArray(self.pixels[rows], self.labels[rows])


@dataclass
class PictureRecords(Pictures):
    """Labelled images in MindRecord rows, each with an encoded image and an integer `label`."""

    path: Path
    records: Any
    rows: Sequence[int]
    num_classes: int | None

    def __len__(self) -> int:
        return len(self.rows)

    def item(self, index: int, choose: Choice | None) -> tuple[Image.Image, int]:
        data, label = self.read(index)
        name = f"row {self.rows[index]} of {self.path}"
        return open_image(data, name=name, choose=choose), label

    def label(self, index: int) -> int:
        return self.read(index)[1]

    def read(self, index: int) -> tuple[bytes, int]:
        row = self.records[self.rows[index]]
        pictures = [value for value in row.values() if isinstance(value, bytes)]
        label = np.asarray(row.get("label"))
        if len(pictures) != 1 or label.size != 1 or label.dtype.kind not in "iu":
            raise InputError(
                f"{self.path} has the fields {', '.join(row)}. Classification needs one field of "
                "bytes, with the picture, and an integer 'label'."
            )
        if label.item() < 0 or (self.num_classes and label.item() >= self.num_classes):
            raise InputError(
                f"row {self.rows[index]} of {self.path} has the label {label.item()}. Labels run "
                "from 0 to num_classes - 1."
            )
        return pictures[0], label.item()

    def take(self, indices: Sequence[int]) -> "PictureRecords":
        rows = [self.rows[i] for i in indices]
        return PictureRecords(self.path, self.records, rows, self.num_classes)


def count_classes(pictures: Pictures, classes: int) -> list[int]:
    """Return the number of images in each class."""
    if isinstance(pictures, PictureArray):
        return pictures.labels.bincount(minlength=classes).tolist()
    counts = np.zeros(classes, dtype=np.int64)
    for index in range(len(pictures)):
        label = pictures.label(index)
        counts[label if isinstance(label, int) else label.numpy() > 0] += 1
    return counts.tolist()
