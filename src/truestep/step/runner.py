"""The host's work around each step: counting batches, retrying after errors, tracking skips."""

import contextlib
import dataclasses
import functools
import itertools
import operator
import time
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from truestep._support import private
from truestep._support.attempts import Attempts, Remedy
from truestep._support.tree import tensors_in
from truestep.data.source import StepBatches
from truestep.devices.randomness import RunSeed
from truestep.model.freezing import Freezing, frozen
from truestep.model.modes import Modes
from truestep.optim.modes import OptimizerModes
from truestep.options import Options
from truestep.parallel.ranks import RankStatus
from truestep.step.counters import StepCounters
from truestep.step.failures import raise_if_stuck, warn_if_all_skipped
from truestep.step.fingerprints import Fingerprints
from truestep.step.half_check import HalfCheck
from truestep.step.kernel_search import KernelSearch
from truestep.step.plan import StepPlan, plan_step
from truestep.step.read_passes import ReadPasses
from truestep.step.result import PhaseFields, StepResult
from truestep.step.sink.choice import sink_for
from truestep.step.splitting import BatchSplit, require_independent_rows
from truestep.step.step import Step
from truestep.step.trials import Trials
from truestep.step.weighing import WeighedStep, weigh
from truestep.step.whole_step import WholeStepPasses

_samples = operator.attrgetter("samples")


@dataclasses.dataclass(frozen=True)
class RunnablePhase:
    """One phase of training: an objective's `Step`, which runs in every `every`-th step.

    A GAN has two, for example. A trainer with a single objective has one, named None.
    """

    name: str | None
    step: Step
    every: int


class StepRunner:
    """Runs a training step: the `Step` of each phase (an objective with its own optimizers).

    After an error that a change of settings may avoid, such as running out of memory, it makes that
    change and runs the step again.

    Attributes:
        engine, model, state, average, guard: The attributes of a `Step` that all phases share.
    """

    def __init__(
        self,
        phases: Sequence[RunnablePhase],
        trials: Trials,
        half_check: HalfCheck,
        counters: StepCounters,
        modes: Modes,
        optimizer_modes: OptimizerModes,
        seed: RunSeed,
        options: Options,
    ) -> None:
        self.phases, self.counters, self.modes = phases, counters, modes
        self.optimizer_modes, self.seed, self._options = optimizer_modes, seed, options
        self.trials, self._half_check = trials, half_check
        self.steps = [phase.step for phase in phases]
        first = self.steps[0]
        self.engine, self.model, self.average = first.engine, first.model, first.average
        self.guard, self.freezing = first.guard, Freezing(self.model, modes)
        self._ranks, self._precision = self.engine.ranks, first.passes.precision
        self.sinks = list(map(sink_for, self.steps)) if options.sink else []
        self._runs = self.sinks or self.steps
        self.state, self._countings = first.state, [step.passes.counting for step in self.steps]
        self._kernel_search = KernelSearch(
            self.model, self._ranks.device, deterministic=options.deterministic
        )
        self.split = BatchSplit("training", self.model.network, self._ranks, options)
        self._remedies: list[Remedy] = [sink.remedy for sink in self.sinks]
        self._remedies += [self.model.memory_format.remedy, self._precision.remedy]
        self._remedies += [self.engine.remedy, *(step.passes.remedy for step in self.steps)]
        self.fingerprints = Fingerprints(options.fingerprint_every, self.steps, counters)
        self._first = True
        self._known_items: float | None = None

    def weigh(self, data: StepBatches, stop: bool = False, exit_code: int = 0) -> WeighedStep:
        """Count the items of this rank's batches, and exchange the counts with the other ranks.

        `stop` and `exit_code` are sent along, so that all ranks learn of a request to stop.
        """
        self.modes.enter_training()
        status = RankStatus(stop=stop, exit_code=exit_code, clock=time.monotonic())
        if self._ranks.size > 1:
            status.tuned_format = self.model.memory_format.tuned
            status.casts_natively = self._precision.is_native
            status.has_names = any(step.passes.names.is_needed for step in self.steps)
        return weigh(self._countings, self._ranks, data, status)

    def __call__(
        self,
        weighed: WeighedStep,
        epoch: int,
        data_seconds: float = 0.0,
        *,
        in_loop: bool = False,
        keeps_outputs: bool = True,
    ) -> StepResult:
        """Run one step. Call it inside `guard`, together with the hooks that follow the step."""
        number, guard = self.counters.steps + 1, self.guard
        due = [index for index, phase in enumerate(self.phases) if number % phase.every == 0]
        self._prepared: set[int | None] = set()
        for attempt in self._attempts(weighed.data):
            with attempt:
                ready = self._ready(weighed, due, in_loop)
                for index in due:
                    if index not in guard.finished:
                        with self._in_phase(index, ready, epoch, keeps_outputs) as plan:
                            guard.end_phase(index, self._runs[index](plan))
                result = self._result(weighed, due, epoch, data_seconds)
        with guard.holding_errors():
            guard.finished = {}
            self._count(result, due, weighed)
        for phase, batches in zip(self.phases, ready.by_phase, strict=True):
            if self.counters.of_phase[phase.name].stuck:
                local = [batch for batch, _, _ in batches.local]
                raise_if_stuck(phase.name, phase.step, self.counters, local, self._options)
        result.fingerprint = self.fingerprints.of_step(number, weighed.data)
        return result

    def _attempts(self, data: StepBatches) -> Attempts:
        """Return the retry loop for a step on `data`.

        Depending on the error, a retry splits the batches, turns channels-last off, casts without
        autocast, or counts the loss's items in another way.
        """
        memory: Remedy = functools.partial(self.split.remedy, data, self._countings)
        given = [tensor for tensor in tensors_in(data.batches) if not tensor.is_inference()]
        versions = private.versions(given)

        def may_retry() -> bool:
            """Return whether the step has neither begun its update nor written to a batch."""
            return not self.guard.is_partial and private.versions(given) == versions

        def undo() -> None:
            for step in self.steps:
                if step.before is not None:
                    step.before.put_back()
                step.before = None

        for step in self.steps:
            step.before = None
        return Attempts([memory, *self._remedies], undo, may_retry)

    def _ready(self, weighed: WeighedStep, due: list[int], in_loop: bool) -> WeighedStep:
        """Return the batches to run: `weighed`, or smaller pieces if memory has run out before.

        It also runs `_prepare` once, and any extra passes that are needed to learn how the loss is
        averaged and whether its batches may be split.
        """
        if None not in self._prepared:
            self._prepare(weighed, in_loop)
            self._prepared.add(None)
        whole, steps = weighed.data, self.counters.steps
        pieces = self.split.cut(whole, self._countings, steps)
        ready = weighed if pieces is whole else self.weigh(pieces)
        self._run_trials(ready, due)
        if pieces is not whole and self.split.is_refused(whole, self._countings):
            ready = weighed
            self._run_trials(ready, due)
        if weighed.is_cut:
            require_independent_rows(self._countings, self._options.samples_per_step)
        return ready

    def _run_trials(self, weighed: WeighedStep, due: list[int]) -> None:
        data, is_cut = weighed.data, weighed.is_cut
        if not (data.batches or any(status.batches for status in weighed.statuses)):
            return
        is_combined = is_cut or not self._ranks.data.is_alone or len(data.batches) > 1
        singles = {}
        if self._half_check.needs_check:
            objectives = [step.passes.objective for step in self.steps]
            with self.guard.interruptible():
                singles = dict(enumerate(self._half_check.run(objectives, data)))
        for index in due if is_combined else ():
            objective, counting = self.steps[index].passes.objective, self._countings[index]
            if self.trials.is_needed(objective, counting, is_cut=is_cut):
                single = None if is_cut else singles.get(index)
                with self.guard.interruptible():
                    self.trials.run(objective, counting, data, is_cut=is_cut, single=single)

    def _result(
        self, weighed: WeighedStep, due: list[int], epoch: int, data_seconds: float
    ) -> StepResult:
        """Build the `StepResult` from the outputs of the phases (objectives) that were `due`.

        The loss, norm and rate are the first phase's. If that was not due, its loss and norm are
        NaN.
        """
        outputs, first = self.guard.finished, self.phases[0]
        if 0 not in due:
            updates = self.counters.of_phase[first.name].updates
            outputs = outputs | {0: first.step.idle_output(updates, epoch)}
        figures, fields = [], []
        for index in sorted(outputs):
            figures.append(outputs[index].figures)
            fields.append(PhaseFields(self.phases[index].name, index in due, outputs[index].names))
        statuses = self._ranks.by_data_rank(weighed.statuses)
        return StepResult(
            self._ranks.device.fetch(torch.cat(figures) if figures[1:] else figures[0]),
            fields,
            outputs[0].outputs,
            step=self.counters.steps + 1,
            epoch=epoch + 1,
            samples=int(sum(map(_samples, statuses))),
            data_seconds=data_seconds,
            known_items=self._known_items if 0 in due else 0,
        )

    def _count(self, result: StepResult, due: list[int], weighed: WeighedStep) -> None:
        counters, memory_format = self.counters, self.model.memory_format
        counters.record(result, [self.phases[index].name for index in due])
        if not self._options.drop_overflow_update:
            counters.settle()  # No later step may run after one that was not finite.
        self.state.end_step()
        if memory_format.needs_check:  # It lasts until an update, so a skip changes no later bit.
            counters.settle()
            memory_format.is_checked = all(counts.updates for counts in counters.of_phase.values())
        if self._first and weighed.by_phase[0].local:
            self._first = False
            self._precision.report_unused()

    def _prepare(self, weighed: WeighedStep, in_loop: bool) -> None:
        """Get in line with the other ranks, and with what has changed, once before each step.

        It adopts other ranks' fallbacks from autocast and channels-last, puts the optimizers in
        train mode, sets the weights' memory format, and records what hooks have changed.
        """
        memory_format = self.model.memory_format
        for step in self.steps:
            if step.needs_host:
                self.counters.settle()
            step.passes.objective.before_step()
            step.passes.names.begin_step()
        self.freezing.before_step()
        self.optimizer_modes.train()
        if self._ranks.size > 1:
            self._follow_other_ranks(weighed.statuses)
        # The first step shows whether the network works in the tuned memory format at all. An
        # optimizer without a fused kernel may call `.view` on the weights.
        in_loop = in_loop and memory_format.is_in_use and self.counters.steps > 0
        if in_loop and all(s.update.is_fusable() for s in self.steps):
            memory_format.convert_weights(self._tensors_beside)
        else:
            memory_format.restore_weights()
        self.state.begin_step()

    def _follow_other_ranks(self, statuses: list[RankStatus]) -> None:
        """Adopt any rank's fallback from autocast or channels-last, and its exchange of names."""
        self._precision.is_native &= all(status.casts_natively for status in statuses)
        self.model.memory_format.agree(status.tuned_format for status in statuses)
        for step in self.steps if any(status.has_names for status in statuses) else ():
            step.passes.names.turn_on()

    def _tensors_beside(self, weight: Tensor) -> Iterator[Any]:
        """Yield a weight's optimizer state and its EMA, which must share its memory format."""
        for optimizer in itertools.chain(*(step.update.optimizers for step in self.steps)):
            yield from optimizer.state.get(weight, {}).values()
        average = self.average
        yield from (t for name, t in average.tensors.items() if average.live(name) is weight)

    @contextlib.contextmanager
    def _in_phase(
        self, index: int, weighed: WeighedStep, epoch: int, keeps_outputs: bool
    ) -> Iterator[StepPlan]:
        """Prepare a phase's `Step` and seed the generators, and yield the plan to run it on."""
        phase, ranks = self.phases[index], self._ranks
        step, batches = phase.step, weighed.by_phase[index]
        is_whole = isinstance(step.passes, WholeStepPasses)
        keeps_outputs = keeps_outputs and not index
        plan = plan_step(
            step.engine, step.passes.counting, batches, keeps_outputs, needs_a_pass=is_whole
        )
        if index == 0:
            total = plan.items[0].total
            is_known = not (isinstance(total, Tensor) or isinstance(step.passes, ReadPasses))
            self._known_items = float(total) if is_known else None
        with (
            frozen(step.other_parameters()) if phase.name else contextlib.nullcontext(),
            self._kernel_search.during(weighed.data.batches),
        ):
            if index not in self._prepared:  # A retry must not repeat any collective in here.
                step.prepare(self.counters.of_phase[phase.name].updates, epoch)
                self._prepared.add(index)
            seeds = self.seed.seeds("step", ranks.data.rank_in_seeds, *([index] if index else []))
            seeds.apply(self.counters.steps, ranks.device)
            yield plan

    def conclude(self) -> None:
        """End training: wait for the last steps, and raise or warn if too many were skipped.

        Schedule-free optimizers are then switched to their evaluation weights.
        """
        self.counters.settle()
        for phase in self.phases:
            raise_if_stuck(phase.name, phase.step, self.counters, [], self._options)
            warn_if_all_skipped(phase.name, self.counters)
        self.optimizer_modes.eval()
