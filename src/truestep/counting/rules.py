"""Rules that count the items in a batch's loss, such as its valid targets, before the pass.

A rule is declared by the user, or follows from what PyTorch documents about its losses.
"""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch.nn.functional as F
from torch import Tensor, nn

from truestep._support.tensors import HostCopy
from truestep._support.traces import is_readable
from truestep.counting.parts import Weight
from truestep.errors import InputError

CLASS_LOSSES = ("cross_entropy", "nll_loss")
_ELEMENTWISE_LOSSES = (
    *(nn.MSELoss, nn.L1Loss, nn.SmoothL1Loss, nn.HuberLoss),
    *(nn.BCELoss, nn.BCEWithLogitsLoss),
)
_MODULES_OF_FUNCTIONS: dict[Any, type[nn.Module]] = {
    F.cross_entropy: nn.CrossEntropyLoss,
    F.nll_loss: nn.NLLLoss,
    F.mse_loss: nn.MSELoss,
    F.l1_loss: nn.L1Loss,
    F.binary_cross_entropy_with_logits: nn.BCEWithLogitsLoss,
}


@dataclasses.dataclass(frozen=True, eq=False)
class Rule:
    """A way to count the items that a batch's loss is the mean of, without running the network.

    Attributes:
        option: The option that gave the rule, for error messages.
        function: Takes a batch and returns its count. With None, the count is the batch's samples.
        summed: Whether the loss is a sum and not a mean, so that the batches' losses are added.
        counts_elements: Whether the count is of tensor elements, as for MSE. An optimizer that
            asks for a step's items, such as THOR, is then told the samples instead.
        may_be_empty: Whether a batch without items is known to give zero gradients, and not NaN.
    """

    option: str
    function: Callable[[Any], Weight] | None = None
    summed: bool = False
    counts_elements: bool = False
    may_be_empty: bool = False

    def count(self, batch: Any, samples: int) -> Weight:
        if self.function is None:
            return float(samples)
        return checked_count(self.option, self.function(batch))


SAMPLES, SUM = Rule("count"), Rule("count", summed=True)


def checked_count(option: str, count: Any) -> Weight:
    """Return `count` as a float, or raise `InputError` unless it is a finite number of at least 0.

    A one-element tensor on a GPU is returned as an unchecked scalar, so that the host need not
    wait.
    """
    if type(count) is int and count >= 0:
        return float(count)
    if isinstance(count, Tensor) and count.numel() == 1:
        if not is_readable(count):
            return count.detach().reshape(())
        count = count.reshape(()).tolist()
    if isinstance(count, Tensor) or not hasattr(count, "__float__") or not 0 <= count < np.inf:
        raise InputError(f"{option} must give one count of at least 0, got {count!r}.")
    return float(count)


def declared_rule(option: str, count: Any) -> Rule:
    """Make the rule for a `count` that is "samples", "sum" or a function of the batch."""
    return Rule(option, count) if callable(count) else SUM if count == "sum" else SAMPLES


def known_rule(loss: Any, summed: bool, target_of: Callable[[Any], Any]) -> Rule | None:
    """Return the rule that counts the items which `loss` averages over, or None if it is unknown.

    It is known for PyTorch's common losses and for one with a `loss_weight` method. Any other loss
    that is `summed` needs no count, and gets the rule `SUM`.
    """
    if inspect.isfunction(loss) and loss in _MODULES_OF_FUNCTIONS:
        loss = _MODULES_OF_FUNCTIONS[loss]()
    forward = getattr(type(loss), "forward", None)
    of_target = getattr(loss, "loss_weight", None)
    may_be_empty = getattr(loss, "_may_be_empty", False)
    if callable(of_target):
        pass
    elif forward in (nn.CrossEntropyLoss.forward, nn.NLLLoss.forward):
        class_weights, may_be_empty = HostCopy(), loss.weight is None

        def of_target(target: Tensor) -> Any:
            weight = (
                None if loss.weight is None else class_weights.on_device_of(loss.weight, target)
            )
            return count_class_targets(target, weight, loss.ignore_index)
    elif any(forward is kind.forward for kind in _ELEMENTWISE_LOSSES):
        of_target = Tensor.numel
    else:
        return SUM if summed else None
    return Rule(
        "The loss's loss_weight",
        lambda batch: of_target(target_of(batch)),
        summed,
        counts_elements=of_target is Tensor.numel,
        may_be_empty=may_be_empty,
    )


def count_class_targets(target: Tensor, weight: Tensor | None, ignored: int) -> Tensor | int:
    """Return the number that a cross-entropy or an NLL loss over these targets divides by."""
    if target.is_floating_point():
        return target.numel() // max(target.shape[min(1, target.ndim - 1)], 1)
    is_on_host = type(target) is Tensor and is_readable(target)
    if weight is None and is_on_host:
        # Both take a fraction of PyTorch's time, which shows in a small network's step.
        # `target.numpy()` would forbid resizing the user's tensor for good.
        if target.ndim == 1 and len(target) <= 512:
            return len(target) - target.tolist().count(ignored)
        return int(np.count_nonzero(np.from_dlpack(target.long()) != ignored))
    counted = target.long() != ignored
    return counted.sum() if weight is None else (weight[target.long() * counted] * counted).sum()
