"""Counts the FLOPs of a run's real passes, and estimates from them those of its later steps."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from truestep._support import private
from truestep._support.flops import flops_of, formulas
from truestep._support.private_profiling import is_in_backward, is_tracing, observing
from truestep._support.tree import tensors_in
from truestep.model.objectives.base import BaseObjective
from truestep.step.runner import StepRunner
from truestep.training.profiling.methods import wrapped
from truestep.training.profiling.passes import PassWatcher


class FlopMeter(PassWatcher):
    """Gives each step's FLOPs: those of the forward and backward passes on all ranks.

    The first step, which compiles and retries, is not counted. After one counted step, the FLOPs
    are taken to be in proportion to the number of elements in a step's batches. Each other rank is
    taken to do as much for a sample as this rank. Recomputed blocks count once.

    Attributes:
        flops: The FLOPs of the latest step, or None if they are unknown.
    """

    def __init__(self, runner: StepRunner) -> None:
        super().__init__(runner)
        self.flops: float | None = None
        self._per_element: dict[int, float] = {}
        """The FLOPs for each element of the batches, by the objective's id."""
        self._has_stepped = self._counts_all = self._is_counting = self._is_in_backward = False
        self._count, self._thread = 0, threading.get_ident()
        self._version, self._trainable = -1, list[bool]()
        self._operators = formulas()  # Its import would otherwise slow down a step.

    def count_all(self) -> None:
        """Count the FLOPs of every step from here on, other than those that a graph replays."""
        self._counts_all = True
        self._exits.enter_context(self._observing())  # Once, since it takes milliseconds.

    @contextlib.contextmanager
    def _observing(self) -> Iterator[None]:
        precision = self._runner.steps[0].passes.precision
        with observing(self._operators, self._add), wrapped(precision, "backward", self._backward):
            yield

    @contextlib.contextmanager
    def _watching(self, objective: BaseObjective) -> Iterator[None]:
        self._follow_freezing()
        is_due = self._has_stepped and id(objective) not in self._per_element
        if not (self._counts_all or is_due) or not (elements := self._elements()):
            yield
            return
        self._count, self._is_counting = 0, True
        try:
            with contextlib.nullcontext() if self._counts_all else self._observing():
                yield
        finally:
            self._is_counting = False
        self._per_element[id(objective)] = self._count / elements

    def _follow_freezing(self) -> None:
        """Count again if other parameters train than before, as that changes the backward pass."""
        first = self._runner.steps[0]
        if self._version != first.version:
            trainable = [parameter.requires_grad for parameter in first.model.parameters()]
            if trainable != self._trainable:
                self._per_element.clear()
            self._version, self._trainable = first.version, trainable

    def _backward(self, backward: Any, /, *args: Any, **kwargs: Any) -> None:
        self._is_in_backward = True
        try:
            backward(*args, **kwargs)
        finally:
            self._is_in_backward = False

    def _add(self, operator: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        is_ours = self._is_counting and (threading.get_ident() == self._thread or is_in_backward())
        is_recomputed = self._is_in_backward and torch.is_grad_enabled()
        is_fake = isinstance(args[0], Tensor) and private.is_fake(args[0])
        if is_ours and not (is_recomputed or is_fake or is_tracing()):
            self._count += flops_of(operator, args, kwargs, result)

    def _elements(self) -> float:
        """Return the number of elements in this rank's batches, or else that of its samples."""
        assert self.weighed is not None
        elements = sum(map(Tensor.numel, tensors_in(self.weighed.data.batches)))
        return elements or self.weighed.statuses[self._ranks.rank].samples

    def _end_step(self) -> None:
        self._has_stepped, self.flops = True, None
        if self.weighed is None:
            return
        number, samples = self._runner.counters.steps, [s.samples for s in self.weighed.statuses]
        due = [p.step.passes.objective for p in self._runner.phases if number % p.every == 0]
        if samples[self._ranks.rank] and all(id(each) in self._per_element for each in due):
            local = sum(self._per_element[id(each)] for each in due) * self._elements()
            self.flops = local * sum(samples) / samples[self._ranks.rank]
