"""Helpers with which the image recipes build the report's tables and pictures of mistakes."""

from collections.abc import Sequence

import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms.functional import to_pil_image

from truestep.recipes.common.findings import Confusion

MOST_CLASSES_SHOWN = 30


def confusion_matrix(pairs: Tensor, counts: Tensor, classes: Sequence[str], note: str) -> Confusion:
    """Build the report's confusion matrix from its nonzero cells.

    `counts[i]` items of the class `pairs[i, 0]` were predicted as `pairs[i, 1]`. With more than
    `MOST_CLASSES_SHOWN` classes, only the most often confused classes are shown.
    """
    shown = list(range(len(classes)))
    cells = [
        (truth, predicted, n)
        for (truth, predicted), n in zip(pairs.tolist(), counts.tolist(), strict=True)
    ]
    if len(shown) > MOST_CLASSES_SHOWN:
        worst = sorted(cells, key=lambda cell: (cell[0] == cell[1], -cell[2]))
        involved = dict.fromkeys(label for cell in worst for label in cell[:2])
        shown = sorted(list(involved)[:MOST_CLASSES_SHOWN])
        note += f", the {len(shown)} most confused of {len(classes):,} classes"
    found = {(truth, predicted): n for truth, predicted, n in cells}
    return Confusion(
        note=note,
        classes=[classes[label] for label in shown],
        counts=[[found.get((truth, predicted), 0) for predicted in shown] for truth in shown],
    )


def as_picture(normalised: Tensor, mean: Sequence[float], std: Sequence[float]) -> Image.Image:
    """Turn a normalised network input of shape (channels, H, W) back into a PIL image."""
    means, stds = (torch.tensor(values).view(-1, 1, 1) for values in (mean, std))
    return to_pil_image((255 * (normalised * stds + means)).round().clamp(0, 255).byte())


def spread_over(length: int, most: int) -> list[int]:
    """Return at most `most` evenly spaced indices into a sequence of `length` items."""
    count = min(length, most)
    return [index * length // count for index in range(count)]


def ratio(top: float, bottom: float) -> float | None:
    return top / bottom if bottom else None
