"""`CausalLM`, the objective of a causal language model that never holds all the logits."""

import contextlib
import dataclasses
import warnings
from collections.abc import Mapping
from typing import Any

from torch import nn

from truestep.devices.memory import is_out_of_memory
from truestep.model.objectives.base import PassResult, Runner, TrainingRunner, TrialPasses
from truestep.model.objectives.causal_head import CannotChunk, ChunkedHead
from truestep.model.objectives.plain import NetworkLoss


class CausalLM(NetworkLoss):
    """The loss of a Hugging Face causal language model, in far less memory. Pass it as `loss`.

    It gives the same loss and gradients as `loss=None`, but computes the logits for a few positions
    at a time, so `result.outputs` has no `logits`. An evaluation computes all the logits only if a
    metric other than `perplexity` needs them. The rest of the model's `forward` runs unchanged, so
    LoRA, tuned prompts, `shift_labels` and a router's added loss work.

    `create_trainer` runs three passes on six tokens, which hooks see, to measure any scale or cap
    on the logits and to compare the result with the model's built-in loss. It warns and uses the
    built-in loss if the output layer is not a plain `nn.Linear` or has hooks, if the model has
    another `loss_function`, or if the model uses the logits for anything else.
    """

    _head: ChunkedHead | None = None
    _scores_outputs = False

    def prepare(self, network: nn.Module, trial: TrialPasses, *, scores_outputs: bool) -> None:
        self._scores_outputs = scores_outputs
        try:
            self._head = ChunkedHead(network)
            with trial() as (runner, rounding):
                for module in network.modules():
                    module.training = True  # Some losses have a part that only training adds.
                self._head.measure(lambda **batch: runner.call_network((), batch), rounding)
        except CannotChunk as reason:
            self._fall_back(str(reason))
        except Exception as error:
            if is_out_of_memory(error):  # The built-in loss would need even more.
                raise
            self._fall_back(f"a trial on six tokens raised {error!r}")

    def _fall_back(self, reason: str) -> None:
        self._head = None
        warnings.warn(
            f"truestep.CausalLM uses the model's own loss, which holds all the logits, because "
            f"{reason}. loss=None does the same without this warning.",
            stacklevel=5,
        )

    def _head_for(self, batch: Any) -> ChunkedHead | None:
        """Return the `ChunkedHead` that computes the loss without all logits, if it can be used.

        Returns None, for the model's built-in loss, if the model is unsuitable, the batch has no
        "labels", or the output layer has gained a hook.
        """
        if self._head is None or not isinstance(batch, Mapping) or batch.get("labels") is None:
            return None
        try:
            self._head.require_no_hooks()
        except CannotChunk as reason:
            self._fall_back(str(reason))
        return self._head

    def training_pass(
        self, runner: TrainingRunner, batch: Any, keep_outputs: bool, reads: bool = False
    ) -> PassResult:
        if (head := self._head_for(batch)) is None:
            return super().training_pass(runner, batch, keep_outputs, reads)
        with head.applied():
            result = super().training_pass(runner, batch, keep_outputs, reads)
        return result._replace(outputs=_without_logits(result.outputs))

    def forward(self, runner: Runner, batch: Any) -> Any:
        head = None if self._scores_outputs else self._head_for(batch)
        with head.applied() if head else contextlib.nullcontext():
            return super().forward(runner, batch)


def _without_logits(outputs: Any) -> Any:
    if dataclasses.is_dataclass(outputs) and hasattr(outputs, "logits"):
        return dataclasses.replace(outputs, logits=None)  # type: ignore[type-var]
    return None
