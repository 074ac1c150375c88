"""How a batch becomes a loss, and how many items that loss covers."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from truestep._support import private
from truestep._support.tensors import HostCopy, count_other_than, count_samples
from truestep._support.tree import tensors_in
from truestep.errors import InputError
from truestep.losses import CrossEntropy

IGNORED_LABEL = -100

Weight = float | Tensor
"""A float, unless it was counted on a GPU, where reading it would make the host wait."""


class Objective:
    """Splits a batch into inputs and target, finds its loss, and counts what that covers."""

    def __init__(
        self,
        network: nn.Module,
        loss: Callable[..., Tensor] | None,
        loss_weight: Callable[[Any], Weight] | None = None,
    ) -> None:
        self.loss = loss
        self._loss_weight, self._class_weights = loss_weight, HostCopy()
        reduction = getattr(loss, "keywords", {}).get("reduction", getattr(loss, "reduction", None))
        if reduction == "none":
            raise InputError("loss has reduction='none'. Use 'mean' or 'sum'.")
        self._own_count = getattr(loss, "loss_weight", None)
        self.summed = reduction == "sum"

        classes = {base.__name__ for module in network.modules() for base in type(module).__mro__}
        self._shifts_labels = loss is None and any(
            name.endswith(("ForCausalLM", "LMHeadModel")) for name in classes
        )
        self._wants_logits = isinstance(loss, private.LossModule | CrossEntropy)
        self._guesses = not (
            self.summed
            or loss_weight is not None
            or self._own_count is not None
            or isinstance(loss, nn.CrossEntropyLoss | nn.NLLLoss)
            or (loss is None and "PreTrainedModel" in classes)
        )

    def split(self, batch: Any) -> tuple[Sequence[Any], Mapping[str, Any], Any]:
        """The network's positional and named inputs, and the target (None if there is none)."""
        if isinstance(batch, Mapping):
            if self.loss is None:
                return (), batch, batch.get("labels")
            if "labels" not in batch:
                raise InputError(
                    f"With a loss, a batch that is a mapping needs 'labels', got {list(batch)}. "
                    "If the network computes its own loss, pass loss=None."
                )
            return (), {k: v for k, v in batch.items() if k != "labels"}, batch["labels"]
        items = batch if isinstance(batch, list | tuple) else (batch,)
        if self.loss is None:
            return items, {}, items[-1] if len(items) > 1 else None
        if len(items) < 2:
            raise InputError(
                "With a loss, a batch must be (inputs..., target) or a mapping with 'labels', got "
                f"one {type(items[0]).__name__}. If the network computes its own loss, pass "
                "loss=None."
            )
        return items[:-1], {}, items[-1]

    def score(self, output: Any, target: Any) -> tuple[Tensor, Any]:
        """The loss, and what else the network returned."""
        loss: Any
        if self.loss is not None:
            scored = getattr(output, "logits", None) if self._wants_logits else None
            if scored is None or isinstance(output, tuple):
                scored = output
            loss, rest = self.loss(scored, target), output
        elif hasattr(output, "loss"):
            loss, rest = output.loss, output
        elif isinstance(output, Mapping):
            loss, rest = output.get("loss"), output
        elif isinstance(output, list | tuple):
            loss, rest = output[0], tuple(output[1:])
        else:
            loss, rest = output, None
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            source = "With loss=None the network" if self.loss is None else "loss"
            got = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else repr(loss)
            raise InputError(f"{source} must return the loss as a tensor of one value, got {got}.")
        return loss.reshape(()) if loss.ndim else loss, rest

    def for_metrics(self, outputs: Any, batch: Any) -> tuple[Any, Any]:
        """The output and the target that metrics compare."""
        target = self.split(batch)[2]
        if self.loss is None and isinstance(outputs, tuple) and len(outputs) == 1:
            outputs = outputs[0]
        elif getattr(outputs, "logits", None) is not None:
            outputs = outputs.logits
        if self._shifts_labels and isinstance(outputs, Tensor) and isinstance(target, Tensor):
            return outputs[:, :-1], target[:, 1:]
        return outputs, target

    def weigh(self, batch: Any) -> Weight:
        """How many items the batch's mean loss covers."""
        weight: Any = self._loss_weight(batch) if self._loss_weight else self._count_targets(batch)
        if isinstance(weight, Tensor):
            if not weight.is_cpu:
                return weight.detach().reshape(())
            weight = weight.reshape(()).tolist()
        if not 0 <= weight < float("inf"):
            raise InputError(f"loss_weight must return a count of at least 0, got {weight!r}.")
        return float(weight)

    def mention_guess(self, batches: Sequence[Any]) -> None:
        """Warn, once, if weights that were guessed decide how these batches are combined."""
        if not self._guesses:
            return
        targets = [self.split(batch)[2] for batch in batches]
        tokens = any(_is_integer(t) and t.numel() > count_samples(t) for t in targets)
        shapes = {tuple(tensor.shape[1:] for tensor in tensors_in(batch)) for batch in batches}
        if tokens or len(shapes) > 1:
            self._guesses = False
            guess = f"targets other than {IGNORED_LABEL}" if tokens else "samples"
            warnings.warn(
                f"The batches of a step are weighted by their number of {guess}, which is a "
                "guess at what the loss averages over. Pass loss_weight=f(batch) to say.",
                stacklevel=2,
            )

    def _count_targets(self, batch: Any) -> Weight:
        loss, target = self.loss, self.split(batch)[2]
        if self._own_count is not None:
            return self._own_count(target)
        if isinstance(loss, nn.CrossEntropyLoss | nn.NLLLoss):
            if not _is_integer(target):
                return target.numel() // target.shape[min(1, target.ndim - 1)]
            if loss.weight is None:
                return count_other_than(loss.ignore_index, target)
            counted = target.long() != loss.ignore_index
            return (
                self._class_weights.beside(loss.weight, target)[target.long() * counted] * counted
            ).sum()
        if not _is_integer(target):
            return count_samples(batch if target is None else target)
        if self._shifts_labels:
            shifted = batch.get("shift_labels") if isinstance(batch, Mapping) else None
            target = target[..., 1:] if shifted is None else shifted
        return count_other_than(IGNORED_LABEL, target)


def _is_integer(target: Any) -> bool:
    return isinstance(target, Tensor) and not (target.is_floating_point() or target.is_complex())
