"""Cross-entropy with the options that classification and segmentation recipes need."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from truestep._support.checks import check_choice, check_number
from truestep._support.tensors import HostCopy
from truestep.errors import InputError

__all__ = ["CrossEntropy"]


class CrossEntropy(nn.Module):
    """The mean cross-entropy loss, with label smoothing, class weights and auxiliary heads.

    It takes logits of shape (N, C, ...), and class indices (N, ...) or soft labels (N, C, ...). It
    equals `nn.CrossEntropyLoss` where that applies, but gives 0 instead of NaN when every target is
    ignored. It tells the trainer how many items its mean covers, so gradient accumulation stays
    exact with class weights and ignored labels.

    Args:
        label_smoothing: The share s of each target's probability that is spread over the classes.
        smooth_over: `"all"` gives each class s / C, as PyTorch, MindCV and Paddle do. `"others"`
            leaves 1 - s on the label and s / (C - 1) elsewhere, as MindSpore's model zoo does.
        weight: A weight for each class, or None to weigh all classes equally.
        ignore_index: The label of targets that add nothing to the loss or to its divisor.
        aux_factor: The weight of each auxiliary head's loss, for a network that returns `(logits,
            *auxiliary_logits)`.
    """

    weight: Tensor | None
    _may_be_empty = True  # A batch without targets has a gradient of zero, and not of NaN.

    def __init__(
        self,
        label_smoothing: float = 0.0,
        *,
        smooth_over: Literal["all", "others"] = "all",
        weight: Tensor | Sequence[float] | None = None,
        ignore_index: int = -100,
        aux_factor: float = 0.0,
    ) -> None:
        super().__init__()
        check_number("label_smoothing", label_smoothing, least=0, below=1)
        check_number("aux_factor", aux_factor, least=0)
        if weight is not None:
            weight = torch.as_tensor(weight, dtype=torch.float32)
            if weight.ndim != 1 or not (weight.isfinite() & (weight >= 0)).all():
                raise InputError(
                    f"weight must hold one finite number, 0 or more, a class, got {weight}."
                )
        self.label_smoothing = label_smoothing
        self.smooth_over = check_choice("smooth_over", smooth_over, ("all", "others"))
        self.ignore_index = ignore_index
        self.aux_factor = aux_factor
        self.register_buffer("weight", weight)
        self._host_weight = HostCopy()

    def forward(self, output: Tensor | Sequence[Tensor | None], target: Tensor) -> Tensor:
        """Return the mean loss of a batch, as a scalar in at least fp32.

        Args:
            output: Logits (N, C, ...), or a tuple `(logits, *auxiliary_logits)`.
            target: Integer class indices (N, ...), or floating-point soft labels (N, C, ...).
        """
        logits, *auxiliary = [output] if isinstance(output, Tensor) else output
        if not isinstance(logits, Tensor):
            raise InputError(
                "CrossEntropy takes logits, or a tuple that starts with them, but the network "
                f"returned {type(output).__name__}."
            )
        total = self._sum(logits, target)
        for head in auxiliary if self.aux_factor else ():
            if head is not None:
                total = total + self.aux_factor * self._sum(head, target)
        items = self.loss_weight(target)
        return total / torch.where(items > 0, items, 1)

    def loss_weight(self, target: Tensor) -> Tensor:
        """Return the divisor of the batch's mean loss, by which the trainer weighs the batch.

        The divisor is the number of targets that are not ignored. With class indices and `weight`,
        it is the sum of those targets' class weights.

        Args:
            target: The batch's class indices or soft labels, as in `forward`.
        """
        if target.is_floating_point():
            return torch.full((), target[:, 0].numel(), device=target.device)
        counted = target != self.ignore_index
        if self.weight is None:
            return counted.sum()
        weight = self._host_weight.on_device_of(self.weight, target)
        return (weight[(target * counted).long()] * counted).sum()

    def extra_repr(self) -> str:
        names = ("label_smoothing", "smooth_over", "ignore_index", "aux_factor")
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)

    def _sum(self, logits: Tensor, target: Tensor) -> Tensor:
        """Return one head's loss, summed over all targets."""
        classes = logits.shape[1]
        if self.weight is not None and len(self.weight) != classes:
            raise InputError(
                f"weight has {len(self.weight)} entries, but the logits have {classes} classes. "
                "Give one weight a class."
            )
        smoothing = self.label_smoothing
        if smoothing and self.smooth_over == "others":
            if smoothing > (classes - 1) / classes:
                raise InputError(
                    f"label_smoothing={smoothing} over the other classes makes the label the least "
                    f"likely of {classes}. Use at most {(classes - 1) / classes:.3g}."
                )
            smoothing = min(smoothing * classes / (classes - 1), 1.0)
        # A sum over a batch of pixels overflows fp16.
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        soft = target.is_floating_point()
        # CUDA's kernel for per-pixel losses sums in any order, so deterministic mode refuses it.
        sums_separately = logits.ndim > 2 and torch.are_deterministic_algorithms_enabled()
        losses = F.cross_entropy(
            logits,
            target.to(logits.dtype) if soft else target.long(),
            weight=None if self.weight is None else self.weight.to(logits),
            ignore_index=-100 if soft else self.ignore_index,
            reduction="none" if sums_separately else "sum",
            label_smoothing=smoothing,
        )
        return losses.sum() if sums_separately else losses
