"""Labelled pictures, wherever they are stored."""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset

from truestep.errors import InputError
from truestep.recipes.common.images import open_image


class Pictures(Protocol):
    """Items are (picture, label). `take` gives the same kind, with only some of the items."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> tuple[Image.Image, int]: ...

    def take(self, indices: Sequence[int]) -> "Pictures": ...


@dataclass
class Splits:
    """The names of a data set's classes, and its training and validation pictures."""

    classes: list[str]
    train: Pictures
    val: Pictures


@dataclass
class PictureFiles:
    """Pictures that each have a file of their own."""

    paths: list[str]
    labels: list[int]

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[Image.Image, int]:
        return open_image(Path(self.paths[index])), self.labels[index]

    def take(self, indices: Sequence[int]) -> "PictureFiles":
        return PictureFiles([self.paths[i] for i in indices], [self.labels[i] for i in indices])


@dataclass
class PictureArray:
    """Decoded pictures of one size, held in memory."""

    pixels: Tensor
    """uint8, (N, 1 or 3, H, W)."""
    labels: Tensor

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Image.Image, int]:
        array = self.pixels[index].permute(1, 2, 0).squeeze(2).numpy()
        return Image.fromarray(array).convert("RGB"), int(self.labels[index])

    def take(self, indices: Sequence[int]) -> "PictureArray":
        rows = torch.tensor(indices, dtype=torch.int64)
        return PictureArray(self.pixels[rows], self.labels[rows])


@dataclass
class PictureRecords:
    """MindRecord rows with an encoded picture and a `label`."""

    path: Path
    records: Any
    rows: Sequence[int]
    num_classes: int | None

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[Image.Image, int]:
        data, label = self.read(index)
        return open_image(data, name=f"row {self.rows[index]} of {self.path}"), label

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


def hold_out(pictures: Pictures, fraction: float, where: Path) -> tuple[Pictures, Pictures]:
    """Split into training and validation pictures, the same way on every machine and seed.

    Files are split within each class, which keeps at least one to train on.
    """
    labels = pictures.labels if isinstance(pictures, PictureFiles) else [0] * len(pictures)
    groups: dict[int, list[int]] = {}
    for index, label in enumerate(labels):
        groups.setdefault(label, []).append(index)
    held: set[int] = set()
    for group in groups.values():
        count = min(max(round(fraction * len(group)), 1), len(group) - 1)
        held.update(sorted(group, key=lambda index: zlib.crc32(b"%d" % index))[:count])
    if not held:
        raise InputError(
            f"{where} has too few pictures to hold some out for validation. Add more of each class."
        )
    kept = [index for index in range(len(pictures)) if index not in held]
    return pictures.take(kept), pictures.take(sorted(held))


class TransformedPictures(Dataset[tuple[Tensor, int]]):
    """A data set of (tensor, label), for a loader."""

    def __init__(self, pictures: Pictures, transform: Callable[[Image.Image], Tensor]) -> None:
        self.pictures = pictures
        self.transform = transform

    def __len__(self) -> int:
        return len(self.pictures)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        picture, label = self.pictures[index]
        return self.transform(picture), label
