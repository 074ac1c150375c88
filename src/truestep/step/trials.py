"""Trial passes, which the user has not asked for: one batch, and the same batch doubled."""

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
    """The outcome of one trial pass.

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
    """Runs trial passes, to learn what a loss is the mean of and whether batches may be cut.

    Every rank runs a trial on the same batch, since a pass may contain collectives.

    Args:
        is_training: Whether an error in a trial's first pass is raised. An evaluation drops it,
            since its real pass has remedies for some errors.
    """

    def __init__(self, engine: Engine, state: UserState, *, is_training: bool) -> None:
        self._engine, self._model, self._ranks = engine, engine.model, engine.ranks
        self._state, self._is_training = state, is_training

    @contextlib.contextmanager
    def without_trace(self, *, cast: bool = True) -> Iterator[None]:
        """Run passes in the same way on all ranks, and then restore state, modes and generators."""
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
        """Yield the model for passes without AMP, and the epsilon of its half weights, or 0."""
        with self.without_trace(cast=False), torch.no_grad():
            yield self._model, self._rounding()

    def _rounding(self) -> float:
        dtypes = {parameter.dtype for parameter in self._model.parameters()}
        return max((torch.finfo(dtype).eps for dtype in dtypes if dtype in HALVES), default=0.0)

    def is_needed(self, objective: BaseObjective, counting: Counting, *, is_cut: bool) -> bool:
        """Return whether a step whose batches are combined, or were cut, needs a trial first."""
        if isinstance(objective, WholeStep):
            return False
        is_unknown = counting.reads and counting.verdicts is None
        return is_unknown or (is_cut and not counting.has_tried_independence)

    def run(
        self,
        objective: BaseObjective,
        counting: Counting,
        data: StepBatches,
        leader: int,
        *,
        is_cut: bool,
        single: TrialPass | None = None,
    ) -> None:
        """Run the trial, and store its findings in `counting`. Every rank must call this.

        Args:
            leader: A rank that has a batch.
            single: The pass of the single batch, if the caller has run it already.
        """
        batches = self.batches(data, leader, halved=is_cut)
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
        counting.share_findings(lambda findings: self._ranks.share(findings, leader))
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
        """Run the single batch, and the doubled batch unless the single one has shown enough."""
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

    def batches(self, data: StepBatches, leader: int, *, halved: bool) -> TrialBatches | None:
        """Make the trial's batches on the leader, and send them. None if they can't be pickled."""
        if self._ranks.size == 1:
            return trial_batches(data, halved=halved)
        message = None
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
        """Run one forward pass on a copy of the batch, inside `context`, and with AMP if `cast`."""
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
    """Return whether a pass failed because of its batch, and not for lack of memory."""
    return not (is_out_of_memory(error) or isinstance(error, NotSaved))
