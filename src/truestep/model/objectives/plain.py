"""The objectives for a plain loss function, and for a network that returns its loss."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from truestep._support import private
from truestep._support.floats import to_fp32
from truestep.errors import InputError
from truestep.losses import CrossEntropy
from truestep.model.objectives.base import (
    UNNAMED,
    BaseObjective,
    NoLoss,
    PassResult,
    Runner,
    TrainingRunner,
    Watched,
    is_sequence,
    read_loss,
    target_of,
)


class _OneCall(BaseObjective):
    """The base class of objectives that call the network once, and get the loss from its output."""

    def _call_of(self, batch: Any) -> tuple[Sequence[Any], Mapping[str, Any], Any]:
        """Return the network's args and kwargs, and the target among them that must not be cast."""
        raise NotImplementedError

    def forward(self, runner: Runner, batch: Any) -> Any:
        return runner.call_network(*self._call_of(batch))

    def training_pass(
        self, runner: TrainingRunner, batch: Any, keep_outputs: bool, reads: bool = False
    ) -> PassResult:
        score = functools.partial(self._score_in_training, batch, keep_outputs)
        watched = Watched(network=reads and self.loss_is_in_network, loss=reads)
        return runner.call_and_score(self._call_of(batch), score, watched)

    def _score_in_training(self, batch: Any, keep_outputs: bool, output: Any) -> PassResult:
        result = self.score(None, output, batch)  # type: ignore[arg-type]
        return result if keep_outputs else PassResult(result.terms, None, result.late_count)


class LossFunction(_OneCall):
    """The objective that computes `loss(network(*inputs), target)`."""

    loss_is_in_network = False

    def __init__(self, loss: Callable[..., Any]) -> None:
        self.loss, self.functions = loss, (loss,)
        keywords = getattr(loss, "keywords", {})
        self.reduction = keywords.get("reduction", getattr(loss, "reduction", None))
        if self.reduction == "none":
            raise InputError("loss has reduction='none'. Use 'mean' or 'sum'.")
        self._wants_logits = isinstance(loss, private.LossModule | CrossEntropy)

    def target_of(self, batch: Any) -> Any:
        """Return the batch's target, or raise `InputError` if the batch has none."""
        if is_sequence(batch) and len(batch) > 1:
            return batch[-1]
        if isinstance(batch, Mapping):
            if "labels" in batch:
                return batch["labels"]
            got = f"a mapping of {list(batch)}"
        else:
            got = f"one {type(batch[0] if is_sequence(batch) and batch else batch).__name__}"
        raise InputError(
            f"With a loss, a batch must be (inputs..., target) or a mapping with 'labels', got "
            f"{got}. If the network computes its own loss, pass loss=None. For any other batch, "
            "pass a truestep.Objective."
        )

    def _call_of(self, batch: Any) -> tuple[Sequence[Any], Mapping[str, Any], Any]:
        self.target_of(batch)
        return *self.inputs_of(batch), None

    def score(self, runner: Runner, output: Any, batch: Any) -> PassResult:
        logits = getattr(output, "logits", None) if self._wants_logits else None
        scored = output if logits is None or isinstance(output, tuple) else logits
        return read_loss(self.loss(to_fp32(scored), target_of(batch)), "loss", output)

    def prediction(self, output: Any) -> Any:
        return logits_of(output)


class NetworkLoss(_OneCall):
    """The objective for `loss=None`: the network gets the whole batch, and returns the loss."""

    def inputs_of(self, batch: Any) -> tuple[Sequence[Any], Mapping[str, Any]]:
        if isinstance(batch, Mapping):
            return (), batch
        return (batch if is_sequence(batch) else (batch,)), {}

    def _call_of(self, batch: Any) -> tuple[Sequence[Any], Mapping[str, Any], Any]:
        return *self.inputs_of(batch), target_of(batch)

    def score(self, runner: Runner, output: Any, batch: Any) -> PassResult:
        loss, rest = output, None
        if hasattr(output, "loss"):
            loss, rest = output.loss, output
        elif isinstance(output, Mapping) and UNNAMED in output:
            rest = output
        elif isinstance(output, list | tuple) and output:
            loss, rest = output[0], tuple(output[1:])
            if isinstance(output, list) and isinstance(loss, Mapping):
                loss = output  # A detector's list, with a dict of detections for each image.
        return read_loss(to_fp32(loss), "With loss=None the network", rest)

    def prediction(self, output: Any) -> Any:
        try:
            rest = self.score(None, output, None).outputs  # type: ignore[arg-type]
        except NoLoss:
            rest = output
        else:
            if isinstance(rest, tuple) and len(rest) == 1:
                return to_fp32(rest[0])
        return logits_of(rest)


def logits_of(output: Any) -> Any:
    """Return `output.logits` if there is such an attribute, and otherwise `output`, in fp32."""
    logits = getattr(output, "logits", None)
    return to_fp32(output if logits is None else logits)
