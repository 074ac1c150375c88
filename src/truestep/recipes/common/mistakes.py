"""Findings that the recipes of pictures share."""

from collections.abc import Sequence

import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms.functional import to_pil_image

from truestep.recipes.common.findings import Confusion

MOST_CLASSES_SHOWN = 30


def confusion_matrix(pairs: Tensor, counts: Tensor, classes: Sequence[str], note: str) -> Confusion:
    """`counts[i]` items of the class `pairs[i, 0]` were taken for `pairs[i, 1]`.

    Of many classes, those that are confused most often are shown.
    """
    shown = list(range(len(classes)))
    cells = [
        (truth, named, n) for (truth, named), n in zip(pairs.tolist(), counts.tolist(), strict=True)
    ]
    if len(shown) > MOST_CLASSES_SHOWN:
        worst = sorted(cells, key=lambda cell: (cell[0] == cell[1], -cell[2]))
        involved = dict.fromkeys(label for cell in worst for label in cell[:2])
        shown = sorted(list(involved)[:MOST_CLASSES_SHOWN])
        note += f", the {len(shown)} most confused of {len(classes):,} classes"
    found = {(truth, named): n for truth, named, n in cells}
    return Confusion(
        note=note,
        classes=[classes[label] for label in shown],
        counts=[[found.get((truth, named), 0) for named in shown] for truth in shown],
    )


def as_picture(normalised: Tensor, mean: Sequence[float], std: Sequence[float]) -> Image.Image:
    """A network's input (channels, H, W) as it looks."""
    means, stds = (torch.tensor(values).view(-1, 1, 1) for values in (mean, std))
    return to_pil_image((255 * (normalised * stds + means)).round().clamp(0, 255).byte())


def spread_over(length: int, most: int) -> list[int]:
    """At most `most` indices, evenly spaced."""
    count = min(length, most)
    return [place * length // count for place in range(count)]


def ratio(top: float, bottom: float) -> float | None:
    return top / bottom if bottom else None
