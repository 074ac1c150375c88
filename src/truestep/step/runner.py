"""The host's work around each step: weighing batches, running the phases, following the skips."""

import contextlib
import dataclasses
import functools
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from truestep.data.source import StepBatches
from truestep.devices.randomness import Seeds
from truestep.model.freezing import Freezing, frozen
from truestep.model.modes import Modes
from truestep.model.objectives.base import PassResult
from truestep.optim.modes import OptimizerModes
from truestep.options import Options
from truestep.parallel.ranks import RankStatus
from truestep.step.counters import StepCounters
from truestep.step.failures import give_up_if_stuck, warn_if_all_skipped
from truestep.step.guard import StepOutput
from truestep.step.half_check import HalfCheck
from truestep.step.kernel_search import KernelSearch
from truestep.step.layout_check import LayoutCheck
from truestep.step.plan import plan_step
from truestep.step.result import PhaseLayout, StepResult
from truestep.step.sink import with_sink
from truestep.step.splitting import BatchSplit
from truestep.step.step import Step
from truestep.step.weighing import OwnCounts, WeighedBatches, Weigher

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class RunnablePhase:
    """A step and when it is due. A trainer without phases has one, whose `name` is None."""

    name: str | None
    step: Step
    every: int


class WeighedStep(NamedTuple):
    """A step that the ranks have agreed on: their statuses, and each phase's weighed batches.

    Attributes:
        confirm: Where the statuses are only forecasts, it raises if they turn out to be wrong.
    """

    batches: list[Any]
    statuses: list[RankStatus]
    by_phase: list[WeighedBatches]
    confirm: Callable[[], None] | None = None


class StepRunner:
    """Takes a step's batches through each phase's step, or through the sink that replays it.

    Attributes:
        engine, model, average, guard: Those that the phases share.
    """

    def __init__(
        self,
        phases: Sequence[RunnablePhase],
        weigher: Weigher,
        layout_check: LayoutCheck,
        half_check: HalfCheck,
        counters: StepCounters,
        modes: Modes,
        optimizer_modes: OptimizerModes,
        options: Options,
    ) -> None:
        self.phases, self.counters, self.modes = phases, counters, modes
        self.optimizer_modes, self._weigher, self._options = optimizer_modes, weigher, options
        self._layout_check, self._half_check = layout_check, half_check
        self.steps = [phase.step for phase in phases]
        first = self.steps[0]
        self.engine, self.model, self.average = first.engine, first.model, first.average
        self.guard, self.freezing = first.guard, Freezing(self.model, modes)
        self._ranks, self._precision = self.engine.ranks, first.passes.precision
        self._runs = with_sink(self.steps) if options.sink else self.steps
        self._seeds = [
            Seeds(options.seed, "step", self._ranks.data.rank, *([place] if place else []))
            for place in range(len(phases))
        ]
        self._kernel_search = KernelSearch(
            self.model, self._ranks.device, deterministic=options.deterministic
        )
        self.split = BatchSplit("training", self.model.network, self._ranks, options)
        self._first = True

    def within_memory(self, data: StepBatches, take: Callable[[StepBatches], T]) -> T:
        """`take(data)`, which weighs and runs a step, with batches that are small enough."""
        counters, steps = self.counters, self.counters.steps
        return self.split.retrying(
            lambda: take(self.split.cut(data, steps)),
            lambda: counters.steps == steps and not self.guard.is_partial,
        )

    def weigh(self, data: StepBatches, stop: bool = False, exit_code: int = 0) -> WeighedStep:
        """Count this rank's batches, and learn what every other rank has."""
        return WeighedStep(data.batches, *self._weigher(data, self._status(stop, exit_code)))

    def count(
        self, data: StepBatches, stop: bool = False, exit_code: int = 0, *, is_early: bool = False
    ) -> OwnCounts:
        """The first half of `weigh`, which needs no other rank."""
        return self._weigher.count(data, self._status(stop, exit_code), is_early=is_early)

    def _status(self, stop: bool, exit_code: int) -> RankStatus:
        self.modes.enter_training()
        return RankStatus(
            stop=stop,
            exit_code=exit_code,
            clock=time.monotonic(),
            tuned_format=self.model.memory_format.tuned,
            casts_natively=self._precision.is_native,
            has_names=any(step.passes.names.is_needed for step in self.steps),
        )

    def __call__(
        self,
        weighed: WeighedStep,
        epoch: int,
        data_seconds: float = 0.0,
        *,
        in_loop: bool = False,
        keeps_outputs: bool = True,
    ) -> StepResult:
        """One step. Call it inside `guard`, with all that must be done once the step is."""
        counters, number, guard = self.counters, self.counters.steps + 1, self.guard
        self._prepare(weighed, in_loop)
        layouts, outputs = [], []
        for place, phase in enumerate(self.phases):
            is_due = number % phase.every == 0
            if is_due:
                if place not in guard.finished:
                    with self._kernel_search.during(weighed.batches):
                        output = self._run_phase(place, weighed, epoch, keeps_outputs and not place)
                        guard.end_phase(place, output)
                outputs.append(guard.finished[place])
            elif place == 0:
                outputs.append(phase.step.idle_output(counters.of_phase[phase.name].updates, epoch))
            else:
                continue
            layouts.append(PhaseLayout(phase.name, is_due, outputs[-1].names))
        if weighed.confirm is not None:  # No phase may have been due.
            weighed.confirm()

        values = torch.cat([o.figures for o in outputs]) if outputs[1:] else outputs[0].figures
        result = StepResult(
            self._ranks.device.fetch(values),
            layouts,
            outputs[0].outputs,
            step=number,
            epoch=epoch + 1,
            samples=int(
                sum(status.samples for status in self._ranks.by_data_rank(weighed.statuses))
            ),
            data_seconds=data_seconds,
        )
        with guard.holding_errors():
            guard.finished = {}
            self._layout_check.after_step()
            counters.record(result, [layout.name for layout in layouts if layout.ran])
            if not self._options.drop_overflow_update:
                counters.settle()  # No later step may run after one that was not finite.
            if self._first and weighed.by_phase[0].own:
                self._first = False
                self._precision.report_unused()
        for phase, batches in zip(self.phases, weighed.by_phase, strict=True):
            if counters.of_phase[phase.name].stuck:
                own = [batch for batch, _, _ in batches.own]
                give_up_if_stuck(phase.name, phase.step, counters, own, self._options)
        return result

    def _prepare(self, weighed: WeighedStep, in_loop: bool) -> None:
        """What is done once for all phases."""
        statuses = weighed.statuses
        if any(step.needs_host for step in self.steps):
            self.counters.settle()
        if any(status.has_names for status in statuses):
            for step in self.steps:
                step.passes.names.turn_on()
        self.freezing.before_step()
        self.optimizer_modes.train()
        self._precision.is_native &= all(status.casts_natively for status in statuses)
        memory_format = self.model.memory_format
        memory_format.agree(status.tuned_format for status in statuses)
        if memory_format.needs_check:
            self._check_first_batch(self._layout_check, weighed)
        if self._half_check.needs_check:
            self._check_first_batch(self._half_check, weighed)
        # The first step shows whether the network works in the tuned memory format at all. An
        # optimizer without a fused kernel may call `.view` on the weights.
        in_loop = in_loop and memory_format.is_in_use and self.counters.steps > 0
        if in_loop and all(s.update.is_fusable() for s in self.steps):
            memory_format.convert_weights(self._tensors_beside)
        else:
            memory_format.restore_weights()

    def _check_first_batch(self, check: LayoutCheck | HalfCheck, weighed: WeighedStep) -> None:
        """A rank without a batch is sent another's."""
        counts = [int(status.batches) for status in self._ranks.by_data_rank(weighed.statuses)]
        objectives = [step.passes.objective for step in self.steps]

        def run(batch: Any) -> list[PassResult]:
            return [objective.training_pass(self.model, batch, True) for objective in objectives]

        with self.guard.interruptible():
            fillers = self._ranks.data.fillers(weighed.batches, counts, equal=False)
            for batch in weighed.batches[:1] + fillers:
                check.before_step(run, batch)

    def _tensors_beside(self, weight: Tensor) -> Iterator[Any]:
        """A weight's optimizer state, and its average."""
        for optimizer in itertools.chain(*(step.update.optimizers for step in self.steps)):
            yield from optimizer.state.get(weight, {}).values()
        average = self.average
        yield from (t for name, t in average.tensors.items() if average.live(name) is weight)

    def _run_phase(
        self, place: int, weighed: WeighedStep, epoch: int, keeps_outputs: bool
    ) -> StepOutput:
        phase, counters = self.phases[place], self.counters
        reseed = functools.partial(self._seeds[place].apply, counters.steps, self._ranks.device)
        counting, batches = phase.step.passes.counting, weighed.by_phase[place]
        plan = plan_step(phase.step.engine, counting, batches, keeps_outputs, weighed.confirm)
        with frozen(phase.step.others()) if phase.name else contextlib.nullcontext():
            phase.step.prepare(counters.of_phase[phase.name].updates, epoch)
            reseed()
            return self._runs[place](plan, reseed)

    def conclude(self) -> None:
        """As training ends, catch up with the last steps."""
        self.counters.settle()
        for phase in self.phases:
            give_up_if_stuck(phase.name, phase.step, self.counters, [], self._options)
            warn_if_all_skipped(phase.name, self.counters)
        self.optimizer_modes.eval()
