"""The only passes that the user has not asked for: one batch, and the same batch doubled."""

import contextlib
import pickle
import warnings
from collections.abc import Callable, Iterator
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
from truestep.step.trial_guard import NotKept, TrialGuard, keeping_little

_FP32_TOLERANCE = 2e-5
"""The share by which the order of a sum in fp32 may change a loss."""


class _Tried(NamedTuple):
    """`result` is None if the pass raised `error`."""

    result: PassResult | None
    error: Exception | None = None
    drew: bool = False
    wrote: bool = False


_NOT_TRIED = _Tried(None)


class Trials:
    """Shows what a loss is the mean of, and whether a batch's samples are independent.

    Every rank runs a trial on the same batch, since a pass may hold collectives.

    Args:
        is_training: If so, what the first pass raises is the user's to hear of.
    """

    def __init__(self, engine: Engine, state: UserState, *, is_training: bool) -> None:
        self._engine, self._model, self._ranks = engine, engine.model, engine.ranks
        self._state, self._is_training = state, is_training

    @contextlib.contextmanager
    def without_trace(self, *, cast: bool = True) -> Iterator[None]:
        """Surrounds passes that all ranks run alike."""
        device, modes = self._ranks.device, {m: m.training for m in self._model.modules()}
        try:
            with (
                preserved(device),
                device.full_fp32(),
                uninterrupted_enter_exit(self._state.undone()),
                self._model.untuned(cast=cast),
                warnings.catch_warnings(action="ignore"),  # The real passes give those that matter.
            ):
                Seeds("trial").apply(0, device)
                yield
        finally:
            self._engine.abandon_pass()
            for module, training in modes.items():
                module.training = training

    @contextlib.contextmanager
    def uncast(self) -> Iterator[tuple[NetworkWithLoss, float]]:
        """Gives the model, and the relative size of a rounding in any half weights of it."""
        with self.without_trace(cast=False), torch.no_grad():
            yield self._model, self._rounding()

    def _rounding(self) -> float:
        dtypes = {parameter.dtype for parameter in self._model.parameters()}
        return max((torch.finfo(dtype).eps for dtype in dtypes if dtype in HALVES), default=0.0)

    def is_needed(self, objective: BaseObjective, counting: Counting, *, is_cut: bool) -> bool:
        """For a step whose batches are combined, or were cut from larger ones."""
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
    ) -> None:
        """Every rank must call this. `leader` is one that has a batch."""
        batches = self._from_leader(lambda: trial_batches(data, halved=is_cut), leader)
        # Independence shows only in close values, so that trial is not cast if it need not be.
        rounding, dtype = self._rounding(), self._model.precision.dtype
        cast = not is_cut or rounding > 0
        rounding = max(rounding, torch.finfo(dtype).eps if cast and dtype in HALVES else 0)
        single, doubled = self._try_both(objective, counting, batches, cast, is_cut)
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
    ) -> tuple[_Tried, _Tried]:
        """The doubled batch is left out where the single one has shown enough."""
        if batches is None:
            return _NOT_TRIED, _NOT_TRIED
        single = self._try(objective, batches.single, cast)
        if (error := single.error) is not None:
            is_our_doing = isinstance(error, NotKept) or (is_cut and _is_users_error(error))
            if self._is_training and not is_our_doing:
                raise error
            return single, _NOT_TRIED
        is_needed = is_cut or counting.needs_doubling(single.result, batches.samples)
        if not is_needed or batches.doubled is None:
            return single, _NOT_TRIED
        return single, self._try(objective, batches.doubled, cast)

    def _from_leader(self, make: Callable[[], TrialBatches], leader: int) -> TrialBatches | None:
        """None for batches that can't be sent."""
        if self._ranks.size == 1:
            return make()
        message = None
        with contextlib.suppress(pickle.PicklingError, TypeError, AttributeError):
            if self._ranks.rank == leader:
                message = pickle.dumps(to_device(make(), torch.device("cpu")))
        message = self._ranks.share(message, leader)
        return message and pickle.loads(message)

    def _try(self, objective: BaseObjective, batch: Any, cast: bool) -> _Tried:
        batch = map_tensors(Tensor.clone, to_device(batch, self._ranks.device.location))
        versions = private.versions(tensors_in(batch))
        with self.without_trace(cast=cast):
            before = GeneratorStates().on_host(torch_too=False)
            try:
                with keeping_little(), TrialGuard() as guard:
                    result = objective.training_pass(self._model, batch, False, True)
            except Exception as error:
                return _Tried(None, error)
            drew = guard.drew or GeneratorStates().on_host(torch_too=False) != before
        return _Tried(result, None, drew, private.versions(tensors_in(batch)) != versions)


def _is_users_error(error: Exception) -> bool:
    """Whether the pass failed for what it was given, and not for lack of room."""
    return not (is_out_of_memory(error) or isinstance(error, NotKept))
