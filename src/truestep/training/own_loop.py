"""A `Trainer.running` block, in which the user's loop takes the steps."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from truestep._support.interrupts import DelayedInterrupt, uninterrupted_enter_exit
from truestep._support.stateful import SavedState, Stateful
from truestep._support.tensors import to_device
from truestep.data.source import StepBatches
from truestep.devices import Device
from truestep.devices.randomness import GeneratorStates, Seeds
from truestep.parallel.agreement import require_same_among_peers
from truestep.parallel.ranks import Ranks, RankStatus
from truestep.step.result import StepResult
from truestep.training.progress import Progress
from truestep.training.run import Run
from truestep.training.signals import Interrupted


class _Stopped(BaseException):
    """Raised by the step after `trainer.stop()`, to leave the user's loop and end the block."""


class GivenBatches:
    """Wraps the batches given to `Trainer.step` as a `StepBatches`, and moves them to the device.

    The first call checks that the ranks of a tensor-parallel group were given the same batches.
    """

    def __init__(self, ranks: Ranks) -> None:
        self._ranks, self._is_first = ranks, True

    def __call__(self, batches: Sequence[Any]) -> StepBatches:
        data, device = StepBatches(list(batches), {}, last=False), self._ranks.device
        if self._is_first:
            require_same_among_peers(self._ranks, data)
            self._is_first = False
        if not device.is_host:
            data.batches = to_device(data.batches, device.location)
        return data


class LoopGenerators(Stateful):
    """The global random generators, as the user's loop had them at its last step or evaluation.

    The loop may draw its batches from them, so a resumed loop must find them as they were.

    Attributes:
        latest: The number of the loop's last step, and the states at that step or at the
            evaluation that followed it.
    """

    def __init__(self, device: Device) -> None:
        self._device = device
        self.latest: tuple[int, GeneratorStates] | None = None
        self._restored_step: int | None = None

    def rank_state(self) -> dict[str, Any]:
        if self.latest is None:
            return {}
        return {"loop_generators": {"step": self.latest[0], **self.latest[1].as_values()}}

    def restore(self, saved: SavedState) -> None:
        values, self._restored_step = saved.entries.get("loop_generators"), saved.steps
        self.latest = None
        if values and values["step"] == saved.steps:
            self.latest = saved.steps, GeneratorStates.from_values(values, self._device)

    def resume(self, step: int) -> None:
        """Give the global generators their saved states, if the run has just resumed at `step`.

        If the checkpoint has none for this rank, they are reseeded, so as not to repeat the draws
        of the run's first steps.
        """
        is_restored, self._restored_step = self._restored_step == step, None
        if is_restored and self.latest:
            self.latest[1].restore()
        elif is_restored and step:
            # The ranks have changed, or `train` saved the state. Don't repeat the first draws.
            Seeds(int(torch.randint(2**62, ())), "loop", step).apply(0, self._device)


@dataclasses.dataclass(eq=False, kw_only=True)
class OwnLoop(Run):
    """Runs the hooks around each step and evaluation that the user's loop asks for.

    The state is copied for a checkpoint as a step ends, before the loop reads its next batches. But
    an evaluation may yet follow the step, and a resumed loop would skip it. So in a run that
    evaluates, the copy is written only once the loop has evaluated (it is then made again), calls
    the next step or leaves. For the same reason, a signal ends the run only as the loop calls the
    next step or leaves.

    Attributes:
        isolated: Returns a context for the trainer's work, which leaves the user's generators as
            they were, and yields their states.
        is_in_users_loop: Whether the loop's code is running, as opposed to a step or a hook.
        is_evaluating: Whether an evaluation that the loop asked for has begun and not ended.
        is_interrupted: Whether a rank had caught a signal when the last step or evaluation ended.
        deferred: The functions that write the copies of the last step's state.
    """

    progress: Progress
    generators: LoopGenerators
    isolated: Callable[[], contextlib.AbstractContextManager[GeneratorStates]]
    is_in_users_loop: bool = False
    is_evaluating: bool = False
    is_interrupted: bool = False
    deferred: list[Callable[[], None]] = dataclasses.field(default_factory=list)
    _step_scored_earlier: int | None = None

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Fire the hooks that begin training on entry, and those that end it on exit.

        A `Checkpoint` callback resumes on entry. After `trainer.stop()`, the next step exits the
        block.
        """
        with contextlib.ExitStack() as exits, uninterrupted_enter_exit(exits):
            with self.isolated():
                self._set_up(exits)
                self.callbacks.fire("on_train_ready")
                self.runner.average.begin_run()
            self.generators.resume(self._counters.steps)
            if self.progress.step_scores:
                self._step_scored_earlier = self.progress.step_scores[0]
            try:
                self.is_in_users_loop = self.is_under_way = True
                with contextlib.suppress(_Stopped):
                    yield
                with self._in_trainer():
                    self.is_under_way = False
                    self._end()
            except (Exception, SystemExit):
                # A write needs every rank, and the others may not have failed.
                if self._ranks.size == 1 and not self.is_evaluating:
                    self._run_deferred()
                raise
            finally:
                self.is_in_users_loop = self.is_under_way = False

    @property
    def expects_evaluations(self) -> bool:
        """Whether the run has evaluated before, or has a plateau schedule that needs it to."""
        follows_scores = any(step.rates.follows_scores for step in self.runner.steps)
        return follows_scores or self.progress.step_scores is not None

    def _run_deferred(self) -> None:
        while self.deferred:
            self.deferred.pop(0)()

    def _settle(self, statuses: list[RankStatus]) -> None:
        self.is_interrupted = any(status.exit_code for status in statuses)
        self.callbacks.fire("on_step_settled")

    @contextlib.contextmanager
    def _in_trainer(self) -> Iterator[GeneratorStates]:
        """Surround the trainer's work in a call from the user's loop, and yield the RNG states.

        The user's random generators are restored afterwards. If a signal has stopped the run,
        `on_interrupt` is fired and the process exits.
        """
        try:
            self.is_in_users_loop = False
            with self.isolated() as states:
                try:
                    yield states
                except Interrupted:
                    raise self._interrupt() from None
        finally:
            self.is_in_users_loop = True

    def step(self, prepare: Callable[[], StepBatches], epoch: int) -> StepResult:
        """Take a step on the batches that `prepare` returns, with the hooks around it.

        The user's loop has already read these batches. So the step is taken in spite of a signal,
        unless the state was copied for that signal before they were read.
        """
        runner = self.runner
        with self._in_trainer() as states, runner.average.loads.paused():
            self.is_evaluating = False
            self._run_deferred()
            if self.is_interrupted:
                raise Interrupted
            if self._has_step_begin:
                if any(status.stop for status in self._exchange_stops()):
                    raise _Stopped
                self._fire_seeded("on_step_begin")
            stop = self.stop and not self._has_step_begin
            weighed = runner.weigh(prepare(), stop, self.signals.exit_code)
            statuses = weighed.statuses
            if any(status.stop for status in statuses):
                raise _Stopped
            with runner.guard:
                result = runner(weighed, epoch)
                self.clock, self.generators.latest = statuses[0].clock, (result.step, states)
                runner.guard.begin_hooks()
                self._fire_with("on_step_end", result)
            self._settle(statuses if self._ranks.size > 1 else self._exchange_stops())
        return result

    def report(self, scores: dict[str, Any], followed: dict[str, Any]) -> None:
        """Give the callbacks the scores of an evaluation that the user's loop has run.

        `followed` has the scores of the first evaluation set, for a plateau schedule. If the step
        had scores when the block began, these are provisional, so that no evaluation counts twice.
        """
        with self._in_trainer() as states:
            self._counters.settle()
            step = self._counters.steps
            with DelayedInterrupt(), contextlib.ExitStack() as exits:
                self.progress.step_scores = step, scores
                if step == self._step_scored_earlier:
                    self.scores_are_provisional = True
                    exits.callback(setattr, self, "scores_are_provisional", False)
                    self.callbacks.hold_states()
                    exits.callback(self.callbacks.put_back_states)
                else:
                    self.generators.latest = step, states
                self._end_evaluation(scores, followed)
            self.is_evaluating = False
            self._settle(self._exchange_stops())
            self._run_deferred()
