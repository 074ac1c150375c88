"""Trial passes: extra forward passes, on one batch and on that batch doubled, to examine a loss."""

import contextlib
import pickle
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from truestep._support import private
from truestep._support.floats import HALVES
from truestep._support.interrupts import uninterrupted_enter_exit
from truestep._support.tensors import to_device
from truestep._support.tree import map_tensors, tensors_in
from truestep.counting.counting import Counting
from truestep.data.cutting import TrialBatches, trial_batches
from truestep.data.source import StepBatches
from truestep.devices.memory import is_out_of_memory
from truestep.devices.randomness import GeneratorStates, Seeds, preserved
from truestep.model.network import NetworkWithLoss
from truestep.model.objectives.base import BaseObjective, PassResult
from truestep.model.objectives.custom import WholeStep
from truestep.parallel.engine import Engine
from truestep.state.user_state import UserState
from truestep.step.trial_guard import NotSaved, TrialGuard, saving_little

_FP32_TOLERANCE = 2e-5
"""The share by which the order of a sum in fp32 may change a loss."""


class TrialPass(NamedTuple):
    """The outcome of one trial pass: an extra forward pass that only examines the loss.

    Attributes:
        result: None if the pass raised `error`.
        drew: Whether the pass drew random numbers, other than for dropout.
        wrote: Whether the pass wrote to its batch.
    """

    result: PassResult | None
    error: Exception | None = None
    drew: bool = False
    wrote: bool = False


_NOT_TRIED = TrialPass(None)


class Trials:
    """Runs extra forward passes, to learn what a loss is the mean of and if batches may be split.

    A trial compares the loss of one batch with that of the same batch doubled, and leaves no trace
    on training. Every rank runs it on the same batch, since a pass may contain collectives.

    Args:
        is_training: Whether an error in a trial's first pass is raised. An evaluation drops it,
            since its real pass can recover from some errors.
    """

    def __init__(self, engine: Engine, state: UserState, *, is_training: bool) -> None:
        self._engine, self._model, self._ranks = engine, engine.model, engine.ranks
        self._state, self._is_training = state, is_training

    @contextlib.contextmanager
    def without_trace(self, *, cast: bool = True) -> Iterator[None]:
        """Return a context for passes that must not affect training, with AMP only if `cast`.

        Inside, all ranks have the same seed, and TF32, compilation and channels-last are off. On
        exit, the user's state, the modules' modes and the random generators are restored.
        """
        device, modes = self._ranks.device, {m: m.training for m in self._model.modules()}
        try:
            with (
                preserved(device),
                device.full_fp32(),
                uninterrupted_enter_exit(self._state.undone()),
                self._model.untuned(cast=cast),
                warnings.catch_warnings(action="ignore"),  # The real passes will warn again.
            ):
                Seeds("trial").apply(0, device)
                yield
        finally:
            self._engine.abandon_pass()
            for module, training in modes.items():
                module.training = training

    @contextlib.contextmanager
    def uncast(self) -> Iterator[tuple[NetworkWithLoss, float]]:
        """Enter a context for passes without AMP or gradients, whose side effects are undone.

        Yields the model, and the machine epsilon of its half-precision weights, or 0 if it has
        none.
        """
        with self.without_trace(cast=False), torch.no_grad():
            yield self._model, self._rounding()

    def _rounding(self) -> float:
        dtypes = {parameter.dtype for parameter in self._model.parameters()}
        return max((torch.finfo(dtype).eps for dtype in dtypes if dtype in HALVES), default=0.0)

    def is_needed(self, objective: BaseObjective, counting: Counting, *, is_cut: bool) -> bool:
        """Return whether extra passes must examine the loss before a step with several batches.

        They must if it is not yet known what the loss is the mean of, or if batches were split
        (`is_cut`) and it has not yet been tested whether the loss treats samples independently.
        """
        if isinstance(objective, WholeStep):
            return False
        is_unknown = counting.reads and counting.verdicts is None
        return is_unknown or (is_cut and not counting.has_tried_independence)

    def run(
        self,
        objective: BaseObjective,
        counting: Counting,
        data: StepBatches,
        *,
        is_cut: bool,
        single: TrialPass | None = None,
    ) -> None:
        """Compare the loss of a batch with that of the batch doubled. Every rank must call this.

        The findings go into `counting`: which summands of the loss are means and which are sums,
        and with `is_cut`, whether it treats samples independently so that batches may be split.

        Args:
            single: The pass on the batch itself, if the caller has run it already.
        """
        batches = self.batches(data, halved=is_cut)
        # Independence shows only in precise values, so a trial for it runs without AMP if it can.
        rounding, dtype = self._rounding(), self._model.precision.dtype
        cast = not is_cut or rounding > 0
        rounding = max(rounding, torch.finfo(dtype).eps if cast and dtype in HALVES else 0)
        single, doubled = self._try_both(objective, counting, batches, cast, is_cut, single)
        errors = [each.error for each in (single, doubled) if each.error is not None]
        if is_cut and self._ranks.size == 1 and max(data.sizes, default=0) > 1:
            for error in filter(is_out_of_memory, errors):
                raise error  # A piece would not fit either, so smaller ones are tried.

        samples, tolerance = batches.samples if batches else 1, _FP32_TOLERANCE + 4 * rounding
        are_independent = counting.judge(single.result, doubled.result, samples, tolerance)
        if single.drew or (batches is not None and batches.drew):
            are_independent = None
        counting.writes_to_batch = single.wrote
        if is_cut:
            has_failed = samples > 1 and any(map(_is_users_error, errors))
            counting.are_independent = False if has_failed else are_independent
            counting.has_tried_independence = True
        elif are_independent is False:
            counting.warn_of_coupling()
        counting.share_findings(lambda findings: self._ranks.share(findings, 0))
        if self._ranks.rank == 0:
            counting.announce()

    def _try_both(
        self,
        objective: BaseObjective,
        counting: Counting,
        batches: TrialBatches | None,
        cast: bool,
        is_cut: bool,
        single: TrialPass | None,
    ) -> tuple[TrialPass, TrialPass]:
        """Return the passes on one batch and on that batch doubled. A pass not run has no result.

        The second is left out if the first fails, if the batch can't be doubled, or if the first
        already shows what the loss is the mean of and batches were not split (`is_cut`).
        """
        if batches is None:
            return _NOT_TRIED, _NOT_TRIED
        single = single or self.run_pass(objective, batches.single, cast)
        if (error := single.error) is not None:
            is_our_doing = isinstance(error, NotSaved) or (is_cut and _is_users_error(error))
            if self._is_training and not is_our_doing:
                raise error
            return single, _NOT_TRIED
        is_needed = is_cut or counting.needs_doubling(single.result, batches.samples)
        if not is_needed or batches.doubled is None:
            return single, _NOT_TRIED
        return single, self.run_pass(objective, batches.doubled, cast)

    def batches(self, data: StepBatches, *, halved: bool) -> TrialBatches | None:
        """Return, on every rank, the largest batch of any rank and the same batch doubled.

        With `halved`, they are made from half a batch. Returns None if they can't be pickled to be
        sent.
        """
        if self._ranks.size == 1:
            return trial_batches(data, halved=halved)
        largest = self._ranks.gather(max(data.sizes, default=-1))
        leader, message = largest.index(max(largest)), None
        with contextlib.suppress(pickle.PicklingError, TypeError, AttributeError):
            if self._ranks.rank == leader:
                batches = trial_batches(data, halved=halved)
                message = pickle.dumps(to_device(batches, torch.device("cpu")))
        message = self._ranks.share(message, leader)
        return message and pickle.loads(message)

    def run_pass(
        self,
        objective: BaseObjective,
        batch: Any,
        cast: bool,
        context: contextlib.AbstractContextManager[Any] | None = None,
    ) -> TrialPass:
        """Run one forward pass on a copy of the batch, inside `context`, and with AMP if `cast`.

        Dropout is off, the pass's side effects are undone, and an exception is returned, not
        raised.
        """
        batch = map_tensors(Tensor.clone, to_device(batch, self._ranks.device.location))
        versions = private.versions(tensors_in(batch))
        with self.without_trace(cast=cast):
            before = GeneratorStates().on_host(torch_too=False)
            try:
                with context or contextlib.nullcontext(), saving_little(), TrialGuard() as guard:
                    result = objective.training_pass(self._model, batch, False, True)
            except Exception as error:
                return TrialPass(None, error)
            drew = guard.drew or GeneratorStates().on_host(torch_too=False) != before
        return TrialPass(result, None, drew, private.versions(tensors_in(batch)) != versions)


def _is_users_error(error: Exception) -> bool:
    """Return whether `error` is about the batch or the user's code, and not a limit on memory."""
    return not (is_out_of_memory(error) or isinstance(error, NotSaved))
