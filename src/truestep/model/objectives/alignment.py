"""Which position's scores a sequence model's loss compares with which label."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

IGNORED_LABEL = -100
_TOLERANCE = 1e-5
"""Two fp32 computations of one cross-entropy differ by less than this share of it."""


def are_sequences(scores: Any, labels: Any) -> bool:
    """Whether these are scores (batch, position, class), for at least the labels' positions."""
    return (
        isinstance(scores, Tensor)
        and is_integer(labels)
        and (scores.ndim, labels.ndim) == (3, 2)
        and len(scores) == len(labels)
        and scores.shape[1] >= labels.shape[1]
    )


def aligned(scores: Tensor, labels: Tensor, shift: int) -> tuple[Tensor, Tensor]:
    """Each label with the scores from `shift` positions before it.

    Scores beyond the labels' length belong to a prefix, such as a tuned prompt.
    """
    first = scores.shape[1] - labels.shape[1] - shift
    return scores[:, max(first, 0) : scores.shape[1] - shift], labels[:, max(-first, 0) :]


def shifts_that_give(loss: float, scores: Any, labels: Any, rounding: float = 0.0) -> list[int]:
    """Of the shifts 0 and 1, those at which the mean cross-entropy equals `loss`.

    `rounding` is the relative size of one, for a loss that was computed in half precision.
    """
    if are_sequences(scores, labels):
        pairs = [aligned(scores, labels, shift) for shift in (0, 1)]
    elif isinstance(scores, Tensor) and is_integer(labels) and scores.shape[:-1] == labels.shape:
        pairs = [(scores, labels)]
    else:
        return []
    if not (((labels >= 0) & (labels < scores.shape[-1])) | (labels == IGNORED_LABEL)).all():
        return []
    errors = [abs(_cross_entropy(*pair) - loss) for pair in pairs]
    return [
        shift
        for shift, error in enumerate(errors)
        if error <= (_TOLERANCE + 2 * rounding) * abs(loss) + 1e-7
    ]


def _cross_entropy(scores: Tensor, labels: Tensor) -> float:
    # A sample at a time, since a language model's scores are too large to copy whole.
    sums = [
        F.cross_entropy(own.reshape(-1, own.shape[-1]).float(), wanted.reshape(-1), reduction="sum")
        for own, wanted in zip(scores, labels.long(), strict=True)
    ]
    return float(torch.stack(sums).sum() / (labels != IGNORED_LABEL).sum())


def is_named_as_causal(network: nn.Module) -> bool:
    """The guess that stands in until a pass has shown whether the labels are shifted."""
    names = {kind.__name__ for module in network.modules() for kind in type(module).__mro__}
    return any(name.endswith(("ForCausalLM", "LMHeadModel")) for name in names)


def is_integer(value: Any) -> bool:
    return isinstance(value, Tensor) and not (value.is_floating_point() or value.is_complex())
