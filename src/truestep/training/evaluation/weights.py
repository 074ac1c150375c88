"""The weights that are evaluated, which may not be those that the network trains with."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from truestep._support import shards
from truestep._support.interrupts import restore_uninterrupted, uninterrupted_enter_exit
from truestep._support.private import local
from truestep.errors import InputError
from truestep.state.buffers import buffers_at
from truestep.step.runner import StepRunner


class EvaluationWeights:
    """Gives the network, for a time, the weights that are to be evaluated.

    These may be the EMA, the mean over `LocalSGD`'s ranks, or a schedule-free optimizer's weights.
    """

    def __init__(self, runner: StepRunner) -> None:
        self.engine, self.model, self._average = runner.engine, runner.model, runner.average
        self._modes, self._optimizer_modes = runner.modes, runner.optimizer_modes
        self._state, self._local_buffers = runner.state, runner.steps[0].buffers.local
        self._training_weights: dict[Tensor, Tensor] | None = None

    @property
    def are_swapped_in(self) -> bool:
        """Whether the network now has evaluation weights, such as the EMA, and must not train."""
        return self._training_weights is not None

    @contextlib.contextmanager
    def swapped_in(self, ema: bool | None) -> Iterator[None]:
        """Give the network its evaluation weights inside the block, in eval mode without gradients.

        Those are the EMA's if there is one, unless `ema` is False. True requires that there is one.
        """
        self.model.memory_format.restore_weights()
        with (
            torch.no_grad(),
            uninterrupted_enter_exit(self._state.evaluating()),
            self.model.with_evaluation_format(),
            uninterrupted_enter_exit(self._holding(ema)),
            uninterrupted_enter_exit(self._modes.evaluating()),
        ):
            yield

    @contextlib.contextmanager
    def _holding(self, ema: bool | None) -> Iterator[None]:
        if ema and not self._average.is_on:
            raise InputError("ema=True asks for the average, but the trainer was made without one.")
        if self.engine.has_copies:
            raise InputError(
                "Under Sharded and TensorParallel the weights can't change inside "
                "trainer.evaluating(). Call the network itself there, or call this outside the "
                "block."
            )
        outer = self._training_weights
        with self._optimizer_modes.evaluating():
            # Inside another such block, the training weights are those that it put aside.
            weights = outer if outer and ema is False else self._to_evaluate(ema)
            originals = {tensor: local(tensor).clone() for tensor in weights}
            loads = dict(self._average.loads.before)

            def put_back() -> None:
                _write(originals)
                self._average.loads.before = loads
                self._training_weights = outer

            self._training_weights = outer or originals
            try:
                _write(weights)
                yield
            finally:
                restore_uninterrupted(put_back)

    def _to_evaluate(self, ema: bool | None) -> dict[Tensor, Tensor]:
        """Map each tensor of the network that evaluation replaces to the value that it gets."""
        engine, average, network = self.engine, self._average, self.model.network
        live: dict[str, Tensor] = {}
        if engine.ranks_differ:
            live |= {name: p for name, p in network.named_parameters() if p.requires_grad}
            per_rank = set(buffers_at(self._local_buffers))
            live |= {name: b for name, b in network.named_buffers() if b not in per_rank}
        values = dict(live)
        if ema is not False:
            live |= {name: average.live(name) for name in average.tensors}
            values |= average.values()
        return {live[name]: value for name, value in engine.agreed(values).items()}

    @torch.no_grad()
    def average_over_ranks(self) -> None:
        """If the ranks' weights differ, as under `LocalSGD`, replace them by their mean."""
        if self.engine.ranks_differ:
            _write(self._to_evaluate(ema=False))
            for name, value in self.engine.agreed(self._average.tensors).items():
                self._average.tensors[name].copy_(value)

    def average_state_dict(self) -> dict[str, Tensor]:
        """Return a copy of the network's `state_dict`, with the moving average as its values."""
        if not self._average.is_on:
            raise InputError("There is no average: the trainer was made with ema=False.")
        weights = self.engine.agreed(self.model.network.state_dict() | self._average.state_dict())
        return {
            k: v.clone(memory_format=torch.contiguous_format) if isinstance(v, Tensor) else v
            for k, v in weights.items()
        }

    @torch.no_grad()
    def whole_on_rank_0(self, *, ema: bool) -> dict[str, Any]:
        """Return the unsharded `state_dict` on rank 0's CPU, and {} on the other ranks.

        Every rank must call this. With `ema`, it has the moving average. Tied weights stay tied.
        """
        weights: dict[str, Any] = {}
        copies: dict[int, Tensor] = {}
        with self._holding(ema):
            for key, value in self.model.network.state_dict(keep_vars=True).items():
                whole = shards.whole(value)
                if self.engine.ranks.rank != 0:
                    continue
                if isinstance(whole, Tensor) and id(value) not in copies:
                    dense = (
                        {"memory_format": torch.contiguous_format} if not whole.is_sparse else {}
                    )
                    copies[id(value)] = whole.detach().to("cpu", copy=True, **dense)  # type: ignore[call-overload]
                weights[key] = copies.get(id(value), value)
        return weights


def _write(values: dict[Tensor, Tensor]) -> None:
    for tensor, value in values.items():
        local(tensor).copy_(local(value))
