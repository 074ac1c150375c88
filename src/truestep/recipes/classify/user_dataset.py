"""The setting `dataset=file.py:Name`: images from a data set that the user's code builds."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms.functional import to_pil_image

from truestep.errors import InputError
from truestep.recipes.classify.pictures import Pictures
from truestep.recipes.common.folders import is_printable
from truestep.recipes.common.images import BadPicture, Choice, part_of
from truestep.recipes.common.reader import PictureReader
from truestep.recipes.common.text import MAX_NAMES, tidy
from truestep.recipes.config.code import describe_failure, load_code


@dataclass
class UserPictures(Pictures):
    """The items at the indices `rows` of a user's data set of (image, class index)."""

    name: str
    dataset: Any
    rows: Sequence[int]
    labels: Sequence[int]
    reader: PictureReader

    def __len__(self) -> int:
        return len(self.rows)

    def item(self, index: int, choose: Choice | None) -> tuple[Image.Image, int]:
        name = f"item {self.rows[index]} of {self.name}"
        try:
            picture = self.dataset[self.rows[index]][0]
        except OSError as error:
            raise BadPicture(f"{name} can't be read ({error}).", name) from None
        if isinstance(picture, str | Path):
            return self.reader.open(Path(picture), choose=choose), self.labels[index]
        return self.reader.as_rgb(part_of(_as_picture(picture, name), choose)), self.labels[index]

    def label(self, index: int) -> int:
        return self.labels[index]

    def take(self, indices: Sequence[int]) -> "UserPictures":
        rows, labels = [self.rows[i] for i in indices], [self.labels[i] for i in indices]
        return UserPictures(self.name, self.dataset, rows, labels, self.reader)


def _as_picture(value: Any, name: str) -> Image.Image:
    if isinstance(value, Image.Image):
        return value
    if isinstance(value, np.ndarray | Tensor) and value.ndim in (2, 3):
        is_bytes = value.dtype in (np.uint8, torch.uint8)
        if is_bytes or 0 <= value.min() <= value.max() <= 1:
            return to_pil_image(value)
    raise InputError(
        f"{name} must start with a PIL picture, a path, or pixels in uint8 or from 0 to 1. Leave "
        "normalisation and augmentation to the recipe, which also applies them in predict."
    )


def read_user_dataset(
    reference: str, root: Path | None, split: str, reader: PictureReader
) -> tuple[UserPictures | None, list[str] | None]:
    """Call the user's `reference(root, split)`, and return its images and its class names.

    The names are None if the data set has no `classes`. Both are None if the call returns None.
    """
    build, name = load_code(reference), f"{reference.rpartition(':')[2]}({split!r})"
    try:
        dataset = build(root, split)
        if dataset is None:
            return None, None
        rows = range(len(dataset))
        targets = getattr(dataset, "targets", None)
        labels = [operator.index(dataset[i][1] if targets is None else targets[i]) for i in rows]
    except Exception as error:
        raise InputError(
            f"{reference} is called with (--data, {split!r}), and must give a data set of "
            f"(picture, class number), or None. It raised {describe_failure(error)}"
        ) from error
    classes = [tidy(str(name)) for name in getattr(dataset, "classes", ())]
    if not labels or not 0 <= min(labels) <= max(labels) < (len(classes) or MAX_NAMES):
        raise InputError(f"{name} must have items, with labels from 0 to its last class.")
    if len(set(classes)) < len(classes) or not all(map(is_printable, classes)):
        raise InputError(f"the classes of {name} must be different, printable names.")
    return UserPictures(name, dataset, rows, labels, reader), classes or None
