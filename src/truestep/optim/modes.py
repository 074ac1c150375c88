"""Support for optimizers with `train()` and `eval()` methods, such as the schedule-free ones."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from truestep._support.private import local
from truestep._support.stateful import SavedState, Stateful
from truestep.optim.masters import Masters


class OptimizerModes(Stateful):
    """The switch between the training and evaluation weights of schedule-free optimizers.

    Such an optimizer's `eval()` rewrites the parameters, and its `train()` computes the training
    weights back, with rounding errors. So the training weights are copied and restored exactly.
    Otherwise a run's result would depend on how often it was evaluated.
    """

    def __init__(
        self, optimizers: Sequence[Optimizer], masters: Masters, network: nn.Module
    ) -> None:
        self._optimizers: list[Any] = [
            optimizer
            for optimizer in optimizers
            if all(callable(getattr(optimizer, name, None)) for name in ("train", "eval"))
        ]
        self._masters, self._network = masters, network
        self._training_weights: list[Tensor] | None = None
        self._has_trained = False

    def _parameters(self) -> list[Tensor]:
        return [p for o in self._optimizers for group in o.param_groups for p in group["params"]]

    def _is_training(self) -> bool:
        """Return whether the parameters hold the training weights.

        An optimizer's `train_mode` flag wins over our record, since the user may have switched.
        """
        recorded = self._has_trained and self._training_weights is None
        return any(g.get("train_mode", recorded) for o in self._optimizers for g in o.param_groups)

    def train(self) -> None:
        """Switch the parameters to the training weights, exactly as they were before `eval`."""
        if not self._optimizers:
            return
        self._masters.follow_network()
        for optimizer in self._optimizers:
            optimizer.train()
        copies, self._training_weights, self._has_trained = self._training_weights, None, True
        for parameter, copy in zip(self._parameters(), copies, strict=True) if copies else ():
            values, before = local(parameter).data, local(copy)
            # A difference beyond rounding means that the user has loaded other weights.
            is_rounding = (values - before).norm() <= 1e-5 * before.norm()
            torch.where(is_rounding, before, values, out=values)
        self._masters.write_network()

    def eval(self) -> None:
        """Copy the training weights, and switch the parameters to the evaluation weights."""
        if self._is_training():
            self._masters.follow_network()
            self._training_weights = [p.detach().clone() for p in self._parameters()]
            for optimizer in self._optimizers:
                optimizer.eval()
            self._masters.write_network()

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Switch schedule-free optimizers to their evaluation weights inside the block."""
        was_training = self._is_training()
        self.eval()
        try:
            yield
        finally:
            if was_training:
                self.train()

    def replica_state(self) -> dict[str, Any]:
        """Return, for a checkpoint, the schedule-free weights that the network doesn't hold now.

        Those are the evaluation weights in train mode, and the training weights in eval mode.
        """
        if not self._is_training():
            copies = _by_index(self._training_weights or ())
            return {"training_weights": copies} if copies else {}
        with self.evaluating():
            weights = self._network.state_dict(keep_vars=True).items()
            trained = {k: v for k, v in weights if isinstance(v, nn.Parameter) and v.requires_grad}
            return {"evaluation_weights": {k: v.detach().clone() for k, v in trained.items()}}

    def restore(self, saved: SavedState) -> None:
        self._training_weights, self._has_trained = None, True
        if self._optimizers and "training_weights" in saved.entries:
            parameters = _by_index(self._parameters())
            copies = saved.placed("training_weights", like=parameters)
            self._training_weights = [
                copies[index].to(p.device, copy=True) for index, p in parameters.items()
            ]


def _by_index(tensors: Sequence[Tensor]) -> dict[str, Tensor]:
    return {str(index): tensor for index, tensor in enumerate(tensors)}
