"""Evaluation metrics whose results don't depend on how the data is split into batches or ranks."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from truestep._support.checks import check_choice
from truestep._support.floats import to_widest_float
from truestep._support.samples import count_samples
from truestep.errors import InputError

__all__ = ["MeanIoU"]

_TOP_K = {"acc": 1, "accuracy": 1, "top_1_accuracy": 1, "top_5_accuracy": 5}
_MAX_CLASSES_IN_MATRIX = 1024


class Counted:
    """The base of metrics whose whole state is a tensor `counts`, summed over batches and ranks.

    Unless a subclass overrides `compute`, `counts` is a numerator and a denominator.
    """

    counts: Tensor | None = None

    def reset(self) -> None:
        """Forget all batches counted so far."""
        self.counts = None

    def update(self, output: Any, target: Any) -> None:
        """Add one batch to the counts.

        Args:
            output: The network's output for the batch.
            target: The batch's targets.
        """
        counts = self._count(output, target)
        self.counts = counts if self.counts is None else self.counts + counts

    def compute(self) -> float | dict[str, float]:
        """Return the score over all batches since `reset`, or NaN if there were none."""
        return math.nan if self.counts is None else float(torch.div(*self.counts.cpu().double()))

    def _count(self, output: Any, target: Any) -> Tensor:
        """Return one batch's contribution to `counts`."""
        raise NotImplementedError


class TopK(Counted):
    """Top-k accuracy: the share of items whose target class is among the k highest scores."""

    def __init__(self, k: int, ignore_index: int, classes_last: bool) -> None:
        self._k, self._ignore_index, self._classes_last = k, ignore_index, classes_last

    def _count(self, output: Any, target: Any) -> Tensor:
        scores, target = _by_class(output, target, self._classes_last)
        best = scores.topk(min(self._k, scores.shape[1]), dim=1).indices
        counted = target != self._ignore_index
        hits = (best == target[:, None]).any(1) & counted & ~scores.isnan().any(1)
        return torch.stack([hits.sum(), counted.sum()])


class MeanIoU(Counted):
    """Mean intersection over union, over the classes that occur in the targets or predictions.

    It takes scores of shape (N, C, ...) and class indices (N, ...). A target outside the range of
    the classes is ignored.

    Args:
        ignore_index: The label of pixels that are left out of the score.
        class_names: A name for each class. If given, each class's IoU is reported too.

    Attributes:
        counts: The confusion matrix, with a row for each target class, or None before the first
            batch. With over 1,024 classes it has three rows instead: for each class, the number of
            targets, of predictions, and of correct predictions.
    """

    def __init__(self, ignore_index: int = 255, class_names: Sequence[str] | None = None) -> None:
        self.ignore_index, self.class_names = ignore_index, class_names

    def _count(self, output: Any, target: Any) -> Tensor:
        scores, target = _by_class(output, target, classes_last=False)
        classes = scores.shape[1]
        counted = (target != self.ignore_index) & (target >= 0) & (target < classes)
        predicted, target = scores.argmax(1), target * counted
        if classes <= _MAX_CLASSES_IN_MATRIX:
            cells = target * classes + predicted
            confusion = target.new_zeros(classes * classes).scatter_add_(0, cells, counted.long())
            return confusion.view(classes, classes)
        weights = torch.stack([counted, counted, counted & (predicted == target)]).long()
        columns = torch.stack([target, predicted, target])
        return weights.new_zeros(3, classes).scatter_add_(1, columns, weights)

    def compute(self) -> float | dict[str, float]:
        """Return the mean IoU over all batches since `reset`, or NaN if there were none.

        With `class_names`, the result is a dict with "miou", and "iou/NAME" for each class.
        """
        if self.counts is None:
            return math.nan
        counts = self.counts.cpu().double()
        is_matrix = counts.shape[1] <= _MAX_CLASSES_IN_MATRIX
        sums = (counts.sum(1), counts.sum(0), counts.diagonal()) if is_matrix else counts.unbind()
        targets, predictions, both = sums
        iou = both / (targets + predictions - both)
        if self.class_names is None:
            return float(iou.nanmean())
        each = zip(self.class_names, iou.tolist(), strict=True)
        return {"miou": float(iou.nanmean())} | {f"iou/{name}": value for name, value in each}


class SampleMean(Counted):
    """A metric that averages a user's function `(output, target)`, which scores each sample."""

    def __init__(self, name: str, function: Callable[[Any, Any], Any]) -> None:
        self._name, self._function = name, function

    def _count(self, output: Any, target: Any) -> Tensor:
        values = to_widest_float(torch.as_tensor(self._function(output, target)))
        if values.ndim == 0 and count_samples(target) != 1:
            raise InputError(
                f"The metric {self._name!r} must return one value for each sample, got a single "
                "number. Leave out its mean: the trainer takes that over the whole data."
            )
        return torch.stack([values.sum(), values.new_full((), values.numel())])


class Perplexity:
    """A marker for the metric "perplexity", which evaluation computes as exp(mean loss)."""


def resolve_metrics(metrics: Any, loss: Any) -> dict[str, Any]:
    """Turn the `metrics` option of `create_trainer` into a dict of name to metric object.

    Metrics that are given by name take their `ignore_index` from `loss`.
    """
    if metrics is None:
        return {}
    if isinstance(metrics, str):
        metrics = [metrics]
    if not isinstance(metrics, Mapping):
        if not isinstance(metrics, Iterable) or not all(isinstance(m, str) for m in metrics):
            raise TypeError(
                "metrics must be a set of names, or a dict of name to function or metric object, "
                f"got {metrics!r}."
            )
        # A set's order differs from one process to the next.
        metrics = {
            name: name
            for name in (sorted(metrics) if isinstance(metrics, set | frozenset) else metrics)
        }
    if "loss" in metrics:
        raise InputError("metrics can't have the name 'loss', which every evaluation reports.")
    return {name: _resolve(name, metric, loss) for name, metric in metrics.items()}


def _resolve(name: str, metric: Any, loss: Any) -> Any:
    """Return a metric object for `metric`, which is a built-in's name, a function or an object.

    A function is wrapped in `SampleMean`. An object with `update`, `compute` and `reset` is
    returned as it is.
    """
    if isinstance(metric, str):
        kind = check_choice("Each name in metrics", metric, [*_TOP_K, "miou", "perplexity"])
        ignore_index = getattr(loss, "ignore_index", -100)
        if kind in _TOP_K:
            return TopK(_TOP_K[kind], ignore_index, classes_last=not hasattr(loss, "ignore_index"))
        return MeanIoU(ignore_index) if kind == "miou" else Perplexity()
    if all(hasattr(metric, method) for method in ("update", "compute", "reset")):
        return metric
    if not callable(metric):
        raise TypeError(
            f"metrics[{name!r}] must be a function of (output, target), or an object with update, "
            f"compute and reset, got {metric!r}."
        )
    return SampleMean(name, metric)


def _by_class(output: Any, target: Any, classes_last: bool) -> tuple[Tensor, Tensor]:
    """Flatten a batch to scores of shape (items, classes) and target classes of shape (items,).

    Where the shapes fit either way, the class dimension is the last if `classes_last`, else 1.
    """
    scores = output[0] if isinstance(output, list | tuple) and output else output
    if not isinstance(scores, Tensor) or not isinstance(target, Tensor):
        raise InputError(
            "Accuracy and IoU need a tensor of scores and a tensor of targets, got "
            f"{type(scores).__name__} and {type(target).__name__}. Pass a metric of your own."
        )
    if scores.numel() == target.numel() and (scores.ndim == 1 or scores.shape[1] == 1):
        logit = scores.reshape(-1)  # One logit, for two classes.
        return torch.stack([torch.zeros_like(logit), logit], 1), (target.reshape(-1) > 0.5).long()
    if scores.shape == target.shape:
        target = _single_labels(target, -1 if classes_last else 1)
    fits = {
        1: scores.shape[:1] + scores.shape[2:] == target.shape,
        -1: scores.shape[:-1] == target.shape,
    }
    for dim in (-1, 1) if classes_last else (1, -1):
        if fits[dim]:
            return scores.movedim(dim, -1).flatten(0, -2), target.reshape(-1).long()
    raise InputError(
        f"Scores of shape {tuple(scores.shape)} don't fit targets of shape {tuple(target.shape)}."
    )


def _single_labels(target: Tensor, dim: int) -> Tensor:
    """Convert one-hot or soft labels along `dim` to class indices. Multi-label targets raise."""
    is_binary = ((target == 0) | (target == 1)).all(dim)
    if (is_binary & (target.sum(dim) != 1)).any():
        raise InputError(
            "Accuracy and IoU need one class for each item, and these targets have items with "
            "several labels or none. Pass a metric of your own, such as "
            "{'all right': lambda output, target: ((output > 0) == target).all(1)}."
        )
    return target.float().argmax(dim)
