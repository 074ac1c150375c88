"""A `Trainer.running` block, in which the user's loop takes the steps."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from truestep._support.call_sites import CallStack, call_stack, is_written_before
from truestep._support.interrupts import DelayedInterrupt, uninterrupted_enter_exit
from truestep._support.stateful import SavedState, Stateful
from truestep._support.tensors import to_device
from truestep.data.source import StepBatches
from truestep.devices import Device
from truestep.devices.randomness import GeneratorStates, Seeds
from truestep.errors import InputError
from truestep.parallel.agreement import require_same_among_peers
from truestep.parallel.ranks import Ranks, RankStatus
from truestep.step.result import StepResult
from truestep.training.progress import Progress
from truestep.training.run import Run
from truestep.training.signals import Interrupted


class _Stopped(BaseException):
    """Raised by the step after a limit or `trainer.stop()`, to leave the user's loop and block."""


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
    """The global random generators, as the user's loop had them at the end of an iteration.

    The loop may draw its batches from them, so a resumed loop must find them as they were.

    Attributes:
        latest: The number of the loop's last step, and the states at that step or at the last
            evaluation that followed it in the same iteration.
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

    A resumed loop starts at the top of an iteration, so a checkpoint must hold the state from
    there. The state is copied as a step ends, before the loop reads its next batches, and again
    after each evaluation that follows in the same iteration. Only the next call of `step`, or the
    end of the block, shows that no more will follow. So a run that evaluates writes its copy then,
    and a signal ends the run then.

    Attributes:
        isolated: Returns a context for the trainer's work, which leaves the user's generators as
            they were, and yields their states.
        max_steps, max_items: The limits of the run, if it has any.
        is_in_users_loop: Whether the loop's code is running, as opposed to a step or a hook.
        is_interrupted: Whether a rank had caught a signal when the state was last settled. The next
            call of `step` then exits.
        will_repeat_eval: Whether the latest evaluation came before its iteration's step, so that a
            loop which resumes from the present step runs that evaluation again.
        needs_scores: Whether a callback has said that it follows a score.
    """

    progress: Progress
    generators: LoopGenerators
    isolated: Callable[[], contextlib.AbstractContextManager[GeneratorStates]]
    max_steps: int | None = None
    max_items: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.is_in_users_loop = self.is_interrupted = False
        self.will_repeat_eval = self.needs_scores = False
        self._deferred: list[Callable[[], None]] = []
        self._step_scored_earlier: int | None = None
        self._last_step_call: CallStack | None = None
        self._rates = [step.rates for step in self.runner.steps]
        follows_progress = any(rates.follows_progress for rates in self._rates)
        if follows_progress and self.max_steps is None and self.max_items is None:
            raise InputError(
                "lr_schedule_interval='progress' needs the length of the run. Give running "
                "max_steps or max_items."
            )

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Fire the hooks that begin training on entry, and those that end it on exit.

        A `Checkpoint` callback resumes on entry. After a limit or `trainer.stop()`, the next step
        exits the block.
        """
        with contextlib.ExitStack() as exits, uninterrupted_enter_exit(exits):
            exits.callback(self._set_share, None)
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
            except (Exception, SystemExit) as error:
                # An error may have cut the iteration short of an evaluation, so it saves nothing.
                # And a write needs every rank, while the others may not be leaving.
                if self._ranks.size == 1 and (self.is_interrupted or isinstance(error, SystemExit)):
                    self._run_deferred()
                raise
            finally:
                self.is_in_users_loop = self.is_under_way = False

    def call_when_scored(self, function: Callable[[], None]) -> None:
        """Call `function` once no evaluation can follow the current step.

        That is as the loop calls the next `step` or leaves. It is now if the run has not evaluated
        so far, and nothing in it acts on scores.
        """
        if (
            self.progress.step_scores is not None
            or self.needs_scores
            or self.callbacks.may_add_scores()
            or any(rates.follows_scores for rates in self._rates)
        ):
            self._deferred.append(function)
        else:
            function()

    def _run_deferred(self) -> None:
        while self._deferred:
            self._deferred.pop(0)()

    def _is_finished(self) -> bool:
        return (self.max_steps is not None and self._counters.steps >= self.max_steps) or (
            self.max_items is not None and self._counters.items >= self.max_items
        )

    def _set_share(self, share: float | None) -> None:
        for rates in self._rates:
            rates.share = share

    def _settle(self, statuses: list[RankStatus]) -> None:
        self.is_interrupted |= any(status.exit_code for status in statuses)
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
            self._last_step_call = call_stack()
            self._run_deferred()
            if self.is_interrupted:
                raise Interrupted
            if self._is_finished():
                raise _Stopped
            if self.max_items:
                self._set_share(self._counters.items / self.max_items)
            elif self.max_steps:
                self._set_share(self._counters.steps / self.max_steps)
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
        # To get from its step to a call that is written above it, the loop has gone round.
        step_call = self._last_step_call
        self.will_repeat_eval = step_call is None or is_written_before(call_stack(), step_call)
        with self._in_trainer() as states:
            self._counters.settle()
            step = self._counters.steps
            with DelayedInterrupt(), contextlib.ExitStack() as exits:
                self.progress.step_scores = step, scores
                if not self.will_repeat_eval:
                    self.generators.latest = step, states
                if step == self._step_scored_earlier:
                    self.scores_are_provisional = True
                    exits.callback(setattr, self, "scores_are_provisional", False)
                    self.callbacks.hold_states()
                    exits.callback(self.callbacks.put_back_states)
                self._end_evaluation(scores, followed)
            # The loop may have read its next batches, so a signal has to wait for their step.
            self._settle([] if self.will_repeat_eval else self._exchange_stops())
