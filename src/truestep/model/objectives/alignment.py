"""Finds whether a sequence model's loss shifts its labels, so that metrics can do the same."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

IGNORED_LABEL = -100
_TOLERANCE = 1e-5
"""The relative difference that two fp32 computations of the same cross-entropy stay below."""


def are_sequences(scores: Any, labels: Any) -> bool:
    """Return whether `scores` is (batch, position, class) and `labels` is (batch, position).

    The labels must be integers. The scores may have more positions than the labels, but not fewer.
    """
    return (
        isinstance(scores, Tensor)
        and is_integer(labels)
        and (scores.ndim, labels.ndim) == (3, 2)
        and len(scores) == len(labels)
        and scores.shape[1] >= labels.shape[1]
    )


def aligned(scores: Tensor, labels: Tensor, shift: int) -> tuple[Tensor, Tensor]:
    """Slice scores and labels so that each label meets the scores from `shift` positions earlier.

    If the scores are longer than the labels, the extra positions are a prefix, such as a tuned
    prompt.
    """
    first = scores.shape[1] - labels.shape[1] - shift
    return scores[:, max(first, 0) : scores.shape[1] - shift], labels[:, max(-first, 0) :]


def shifts_that_give(loss: float, scores: Any, labels: Any, rounding: float = 0.0) -> list[int]:
    """Return which of the label shifts 0 and 1 give a mean cross-entropy equal to `loss`.

    If the loss was computed in half precision, `rounding` is that dtype's machine epsilon.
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
        F.cross_entropy(
            sample.reshape(-1, sample.shape[-1]).float(), wanted.reshape(-1), reduction="sum"
        )
        for sample, wanted in zip(scores, labels.long(), strict=True)
    ]
    return float(torch.stack(sums).sum() / (labels != IGNORED_LABEL).sum())


def is_named_as_causal(network: nn.Module) -> bool:
    """Return whether a class name in the network suggests a causal language model.

    This guess is used until a pass has shown whether the labels are shifted.
    """
    names = {kind.__name__ for module in network.modules() for kind in type(module).__mro__}
    return any(name.endswith(("ForCausalLM", "LMHeadModel")) for name in names)


def is_integer(value: Any) -> bool:
    return isinstance(value, Tensor) and not (value.is_floating_point() or value.is_complex())
