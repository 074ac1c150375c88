"""The report's tables and galleries about a classifier's mistakes."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms import Compose

import truestep as ts
from truestep.recipes.classify import transforms
from truestep.recipes.classify.multi_label import average_precision
from truestep.recipes.classify.pictures import PictureArray, Pictures
from truestep.recipes.classify.pipelines import TransformedPictures
from truestep.recipes.classify.settings import ClassifySettings
from truestep.recipes.common.deployment import logits_of
from truestep.recipes.common.findings import Finding, Gallery, Table, Thumbnail
from truestep.recipes.common.mistakes import as_picture, confusion_matrix, ratio

MOST_PICTURES = 24
MOST_ROWS = 1000


class Outcomes(NamedTuple):
    """A classifier's results, as tensors with one row per readable image.

    For single-label data, `truth` and `answer` are class indices. For multi-label data, `truth` has
    a 0 or 1 for each class, and `answer` has each class's logit.
    """

    sample_index: Tensor
    truth: Tensor
    answer: Tensor
    loss: Tensor
    confidence: Tensor


def classify_all(
    trainer: ts.Trainer, dataset: TransformedPictures, classes: int, settings: ClassifySettings
) -> Outcomes:
    """Classify every image in `dataset`, split over the ranks, and gather all the results.

    Every rank runs the same number of forward passes, as a sharded network requires.
    """
    per_rank = -(-len(dataset) // trainer.world_size)
    positions = torch.arange(trainer.rank * per_rank, (trainer.rank + 1) * per_rank)
    rows = []
    for index, images, truth in _batches(dataset, positions, settings, trainer.device):
        logits = logits_of(trainer.predict(images))[:, :classes].float().cpu()
        if truth.ndim == 1:
            confidence, answer = logits.softmax(1).max(1)
            loss = F.cross_entropy(logits, truth, reduction="none")
        else:
            confidence, answer = logits.sigmoid().amax(1), logits
            loss = F.binary_cross_entropy_with_logits(logits, truth, reduction="none").sum(1)
        rows.append(
            [part[index < len(dataset)] for part in (index, truth, answer, loss, confidence)]
        )
    gathered = [row for rank_rows in trainer.gather(rows) for row in rank_rows]
    return Outcomes(*(torch.cat(parts) for parts in zip(*gathered, strict=True)))


def _batches(
    dataset: TransformedPictures,
    positions: Tensor,
    settings: ClassifySettings,
    device: torch.device,
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Yield (positions, images, labels) in batches, for the readable images at `positions`.

    Positions past the end of the dataset wrap around to its start.
    """
    pictures, chunks = dataset.pictures, positions.split(settings.batch_size)
    if isinstance(pictures, PictureArray) and transforms.need_no_framing(settings, pictures.pixels):
        normalise = Compose(transforms.normalisation(settings))
        for chunk in chunks:
            rows = chunk % len(pictures)
            yield chunk, normalise(pictures.pixels[rows]), pictures.labels[rows]
        return
    indices = [(chunk % len(pictures)).tolist() for chunk in chunks]
    loader = DataLoader(
        dataset, batch_sampler=indices, num_workers=settings.workers, collate_fn=list
    )
    for chunk, samples in zip(chunks, loader, strict=True):
        pixels, labels = dataset.collate(samples)
        (images,) = dataset.pipeline.finish([pixels], device)
        yield chunk[[sample is not None for sample in samples]], images, labels


def augmented_batch(
    dataset: Dataset[Any],
    collate: Callable[[Any], Any] | None,
    classes: Sequence[str],
    settings: ClassifySettings,
) -> Gallery:
    """Return a gallery of the first batch of `dataset`, augmented as it is in training."""
    on_host = dataset.dataset if isinstance(dataset, ts.data.Transformed) else dataset
    batch = next(iter(DataLoader(on_host, MOST_PICTURES, collate_fn=collate)))
    if isinstance(dataset, ts.data.Transformed):
        batch = dataset.transform(batch, ts.data.Draws(0, len(batch[0]), batch[0].device))
    mean, std = transforms.statistics(settings)
    shown = [
        Thumbnail.of(as_picture(image, mean, std), label_text(label, classes))
        for image, label in zip(*batch, strict=False)  # AugMix has several views for each label
    ]
    return Gallery(title="An augmented batch", note="as the network sees it", pictures=shown)


def describe(
    found: Outcomes, pictures: Pictures, classes: Sequence[str], split: str
) -> Iterator[Finding]:
    """Yield the confusion matrix (if single-label), the scores by class and the worst mistakes."""
    note = f"{len(found.sample_index):,} {split} pictures"
    if found.truth.ndim == 1:
        pairs, counts = torch.stack([found.truth, found.answer], 1).unique(
            dim=0, return_counts=True
        )
        yield confusion_matrix(pairs, counts, classes, note)
        is_right = found.truth == found.answer
        labels = found.truth, found.answer, found.truth[is_right]
        totals = [part.bincount(minlength=len(classes)) for part in labels]
        more = {}
    else:
        truth, predicted = found.truth > 0.5, found.answer > 0
        is_right = (truth == predicted).all(1)
        totals = [part.sum(0) for part in (truth, predicted, truth & predicted)]
        precisions = average_precision(found.answer, truth).tolist()
        more = {
            "average precision": [
                p if n else None for p, n in zip(precisions, totals[0], strict=True)
            ]
        }
    yield _by_class(classes, [total.tolist() for total in totals], more, note)

    wrong = [row for row in found.loss.argsort(descending=True).tolist() if not is_right[row]]
    if wrong:
        worst = [_mistake(found, row, pictures, classes) for row in wrong[:MOST_PICTURES]]
        note = f"the {len(worst)} highest losses among {len(wrong):,} wrong answers"
        yield Gallery(title="Worst mistakes", note=note, pictures=worst)


def _by_class(
    classes: Sequence[str], totals: list[list[int]], more: dict[str, list[Any]], note: str
) -> Table:
    """Return the table of scores by class, with the extra columns `more`.

    `totals` holds three lists with a count for each class: actual, predicted and correct images.
    """
    rows = [
        [
            name,
            actual,
            ratio(hits, predicted),
            ratio(hits, actual),
            ratio(2 * hits, actual + predicted),
            *rest,
        ]
        for name, actual, predicted, hits, *rest in zip(
            classes, *totals, *more.values(), strict=True
        )
    ]
    rows.sort(key=lambda row: (row[4] is None, row[4]))
    headings = ["class", "pictures", "precision", "recall", "F1", *more]
    note += ", worst first"
    return Table(title="Scores by class", note=note, headings=headings, rows=rows[:MOST_ROWS])


def _mistake(found: Outcomes, row: int, pictures: Pictures, classes: Sequence[str]) -> Thumbnail:
    index, truth, answer = int(found.sample_index[row]), found.truth[row], found.answer[row]
    if truth.ndim == 0:
        taken = f"{classes[int(answer)]} ({found.confidence[row]:.0%})"
    else:
        taken = label_text((answer > 0).float(), classes)
    caption = f"{label_text(truth, classes)}\n→ {taken}"
    if name := pictures.sample_name(index):
        caption += f"\n{name}"
    return Thumbnail.of(pictures[index][0], caption)


def label_text(label: Tensor, classes: Sequence[str]) -> str:
    """Return a label's class names as text, with their percentages if the label was mixed."""
    if label.ndim == 0:
        return classes[int(label)]
    shares = [(name, share) for name, share in zip(classes, label.tolist(), strict=False) if share]
    return (
        ", ".join(name if share == 1 else f"{name} {share:.0%}" for name, share in shares) or "none"
    )
