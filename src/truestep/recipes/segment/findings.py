"""The report's tables and galleries about a segmentation network's mistakes."""

from collections.abc import Callable, Iterator, Sequence

import torch
from PIL import Image
from torch import Tensor

import truestep as ts
from truestep.recipes.common.deployment import logits_of
from truestep.recipes.common.findings import Finding, Gallery, Table, Thumbnail
from truestep.recipes.common.mistakes import confusion_matrix, ratio, spread_over
from truestep.recipes.segment.data import LabelledPictures
from truestep.recipes.segment.masks import IGNORED
from truestep.recipes.segment.overlay import class_colours, overlay, palette_mask

MOST_PICTURES = 6

AsPicture = Callable[[Tensor], Image.Image]


def label_pixels(trainer: ts.Trainer, image: Tensor) -> Tensor:
    """Return the predicted (H, W) class indices for one normalised (3, H, W) image."""
    return logits_of(trainer.predict(image[None]))[0].argmax(dim=0).cpu()


def describe(
    trainer: ts.Trainer,
    pictures: LabelledPictures,
    classes: Sequence[str],
    split: str,
    as_picture: AsPicture,
) -> Iterator[Finding]:
    """Yield the confusion matrix, the scores by class, sample overlays and a colour key."""
    confusion, accuracy = _count(trainer, pictures, len(classes))
    note = f"pixels of {len(accuracy):,} {split} pictures"
    yield confusion_matrix(confusion.nonzero(), confusion[confusion > 0], classes, note)

    totals = confusion.sum(1).tolist(), confusion.sum(0).tolist(), confusion.diagonal().tolist()
    rows = [
        [
            name,
            actual,
            ratio(hits, actual + predicted - hits),
            ratio(hits, predicted),
            ratio(hits, actual),
        ]
        for name, actual, predicted, hits in zip(classes, *totals, strict=True)
    ]
    rows.sort(key=lambda row: (row[2] is None, row[2]))
    headings = ["class", "pixels", "IoU", "precision", "recall"]
    yield Table(title="Scores by class", note=f"{note}, worst first", headings=headings, rows=rows)

    ranked = sorted(accuracy, key=accuracy.__getitem__)
    worst, others = ranked[: MOST_PICTURES // 2], ranked[MOST_PICTURES // 2 :][::-1]
    shown = []
    for index in [*worst, *(others[i] for i in spread_over(len(others), MOST_PICTURES // 2)[::-1])]:
        image, truth = pictures[index]
        both = [
            painted(as_picture(image), labels, classes)
            for labels in (truth, label_pixels(trainer, image))
        ]
        caption = (
            f"{pictures.pairs[index].image.name}: {accuracy[index]:.0%} of the pixels are right"
        )
        shown.append(Thumbnail.of(_side_by_side([as_picture(image), *both]), caption, 720))
    note = "picture, truth and prediction, from the worst to the best"
    yield Gallery(title="Overlays", note=note, height=120, pictures=shown)
    colours = class_colours(classes).tolist()
    swatches = [Image.new("RGB", (4, 1), tuple(colour)) for colour in colours]
    key = [Thumbnail.of(swatch, name) for swatch, name in zip(swatches, classes, strict=True)]
    yield Gallery(title="Colours of the classes", height=18, pictures=key)


def _count(
    trainer: ts.Trainer, pictures: LabelledPictures, classes: int
) -> tuple[Tensor, dict[int, float]]:
    """Return the pixel confusion matrix (truth x prediction), and each image's pixel accuracy.

    The images are split over the ranks. Every rank runs the same number of forward passes, as a
    sharded network requires.
    """
    confusion, accuracy = torch.zeros(classes * classes, dtype=torch.int64), {}
    for first in range(0, len(pictures), trainer.world_size):
        index = first + trainer.rank
        image, truth = pictures[index % len(pictures)]
        counted = truth != IGNORED
        truth, predicted = truth[counted], label_pixels(trainer, image)[counted]
        if index < len(pictures) and len(truth):
            confusion += (truth * classes + predicted).bincount(minlength=len(confusion))
            accuracy[index] = float((truth == predicted).float().mean())
    confusions, accuracies = zip(*trainer.gather((confusion, accuracy)), strict=True)
    gathered = {
        index: value for rank_accuracy in accuracies for index, value in rank_accuracy.items()
    }
    return torch.stack(confusions).sum(0).view(classes, classes), gathered


def painted(picture: Image.Image, labels: Tensor, classes: Sequence[str]) -> Image.Image:
    """Return `picture` blended with the class colours of its (H, W) `labels`."""
    return overlay(picture, palette_mask(labels.numpy(), class_colours(classes)))


def _side_by_side(pictures: Sequence[Image.Image]) -> Image.Image:
    width, height = pictures[0].size
    strip = Image.new("RGB", (width * len(pictures), height))
    for index, picture in enumerate(pictures):
        strip.paste(picture, (index * width, 0))
    return strip
