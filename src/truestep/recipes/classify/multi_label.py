"""The loss and the metrics for multi-label classification."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from truestep.recipes.common.deployment import logits_of

SCORES = ("mean_average_precision", "f1", "exact_match")


class MultiLabelLoss(nn.Module):
    """Binary cross-entropy, averaged over images and classes.

    Label smoothing s moves the targets to s / 2 and 1 - s / 2. `weight` multiplies the loss of each
    class's positive examples.
    """

    weight: Tensor | None

    def __init__(self, smoothing: float, weight: Sequence[float] | None) -> None:
        super().__init__()
        self.smoothing = smoothing
        self.register_buffer("weight", None if weight is None else torch.tensor(weight))

    def forward(self, output: Tensor | Sequence[Tensor], target: Tensor) -> Tensor:
        logits = logits_of(output).float()
        soft = target.float() * (1 - self.smoothing) + self.smoothing / 2
        weight = None if self.weight is None else self.weight.to(logits)
        return F.binary_cross_entropy_with_logits(logits, soft, pos_weight=weight)

    def loss_weight(self, target: Tensor) -> int:
        return len(target)


def average_precision(logits: Tensor, truth: Tensor) -> Tensor:
    """Return each class's average precision, from (N, classes) `logits` and 0/1 `truth`.

    A class with no positive example gets NaN.
    """
    scores, order = logits.T.contiguous().sort(descending=True)
    hits = truth.T.gather(1, order).double()
    # Images with equal scores are all accepted together, so that their order can't matter.
    accepted = torch.searchsorted(-scores, -scores, right=True)
    precision = hits.cumsum(1).gather(1, accepted - 1) / accepted
    return (precision * hits).sum(1) / hits.sum(1)


class MultiLabelScores:
    """A metric of mean average precision, micro-averaged F1 and exact-match accuracy.

    For F1 and exact match, a class is predicted if its probability is above 0.5.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._batches: list[tuple[Tensor, Tensor]] = []

    def update(self, output: Tensor | Sequence[Tensor], target: Tensor) -> None:
        self._batches.append((logits_of(output).float().cpu(), target.cpu() > 0.5))

    def compute(self) -> dict[str, float]:
        logits, truth = (torch.cat(parts) for parts in zip(*self._batches, strict=True))
        predicted = logits > 0
        values = (
            average_precision(logits, truth).nanmean(),
            2 * (predicted & truth).sum() / (predicted.sum() + truth.sum()),
            (predicted == truth).all(1).double().mean(),
        )
        return {name: float(value) for name, value in zip(SCORES, values, strict=True)}
