"""A `Trainer.running` block, in which the user's loop takes the steps."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from truestep._support.call_sites import CallStack, call_stack, is_written_before
from truestep._support.interrupts import DelayedInterrupt, uninterrupted_enter_exit
from truestep._support.tensors import to_device
from truestep.data.source import StepBatches
from truestep.devices.randomness import GeneratorStates
from truestep.errors import InputError
from truestep.parallel.agreement import require_same_among_peers
from truestep.parallel.ranks import Ranks, RankStatus
from truestep.step.result import StepResult
from truestep.training.loop_state import LoopState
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


@dataclasses.dataclass(eq=False, kw_only=True)
class OwnLoop(Run):
    """Runs the hooks around each step and evaluation that the user's loop asks for.

    A resumed loop goes on with the next step, so a step's checkpoint must hold the evaluations that
    follow the step. Only the next call of `step`, or the end of the block, shows that no more will
    come. Until then, a callback that saves waits if `awaits_eval`. Otherwise it saves at once, and
    withdraws the checkpoint if an evaluation begins after all.

    Attributes:
        isolated: Returns a context for the trainer's work, which leaves the user's generators as
            they were, and yields their states.
        max_steps, max_items: The limits of the run, if it has any.
        is_in_users_loop: Whether the loop's code is running, as opposed to a step or a hook.
        is_interrupted: Whether a rank had caught a signal when the state was last settled. The next
            call of `step` then exits.
        needs_scores: Whether a callback has said that it follows a score.
    """

    progress: Progress
    state: LoopState
    isolated: Callable[[], contextlib.AbstractContextManager[GeneratorStates]]
    max_steps: int | None = None
    max_items: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.is_in_users_loop = self.is_interrupted = self.needs_scores = False
        self._deferred: list[Callable[[], None]] = []
        self._before_eval: list[Callable[[], None]] = []
        self._step_scored_earlier: int | None = None
        self._first_step = self._evals = 0
        self._step_call: CallStack | None = None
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
            exits.callback(self.state.drop_user_state)
            with self.isolated():
                self._set_up(exits)
                self.callbacks.fire("on_train_ready")
                self.runner.average.begin_run()
            self._first_step = self._counters.steps
            self.state.resume(self._first_step)
            self._note_state()
            if self.progress.step_scores:
                self._step_scored_earlier = self.progress.step_scores[0]
            try:
                self.is_in_users_loop = self.is_under_way = True
                with contextlib.suppress(_Stopped):
                    yield
                    # No step has been refused, so nothing was read for a step that is yet to come.
                    self.state.drop_user_state()
                with self._in_trainer(), self.state.as_after_step():
                    self.is_under_way = False
                    self._run_deferred()
                    self._end()
            except (Exception, SystemExit) as error:
                # An error may have come before an awaited evaluation, so it starts no write.
                # And a write needs every rank, while the others may not be leaving.
                if self._ranks.size == 1 and (self.is_interrupted or isinstance(error, SystemExit)):
                    self._run_deferred()
                raise
            finally:
                self.is_in_users_loop = self.is_under_way = False

    def _note_state(self) -> None:
        """Take the generators and the user's state, as they are now, for the coming checkpoints."""
        with self.isolated() as states:
            self.state.generators = self._counters.steps, states
            self.state.copy_user_state()

    @property
    def awaits_eval(self) -> bool:
        """Whether an evaluation of the current step may be expected before the next step.

        It may until the step has had as many as any earlier step, or one if anything acts on
        scores. It always may before the block's first step, whose checkpoint can't be withdrawn.
        """
        if self._counters.steps == self._first_step or self._evals < self.state.most_evals:
            return True
        return not self._evals and (
            self.progress.step_scores is not None
            or self.needs_scores
            or self.callbacks.may_add_scores()
            or any(rates.follows_scores for rates in self._rates)
        )

    def call_when_scored(self, function: Callable[[], None]) -> None:
        """Call `function` as the loop calls the next `step` or leaves the block."""
        self._deferred.append(function)

    def call_before_eval(self, function: Callable[[], None]) -> None:
        """Call `function` if the loop begins an evaluation before its next step."""
        self._before_eval.append(function)

    def _run_deferred(self) -> None:
        self._before_eval.clear()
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
                    with self.state.as_after_step():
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
            self._step_call = call_stack()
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
                self.clock, self._evals = statuses[0].clock, 0
                self.state.generators = result.step, states
                self.state.drop_user_state()
                runner.guard.begin_hooks()
                self._fire_with("on_step_end", result)
            self._settle(statuses if self._ranks.size > 1 else self._exchange_stops())
            self.state.copy_user_state()
        return result

    def begin_eval(self) -> None:
        """Tell the callbacks that have asked for it that an evaluation begins."""
        while self._before_eval:
            self._before_eval.pop(0)()

    def report(self, scores: dict[str, Any], followed: dict[str, Any]) -> None:
        """Give the callbacks the scores of an evaluation that the user's loop has run.

        `followed` has the scores of the first evaluation set, for a plateau schedule. If the step
        had scores when the block began, these are provisional, so that no evaluation counts twice.
        """
        # A resumed loop starts at its top, and so skips what led to an evaluation below `step`.
        if self._step_call is not None and not is_written_before(call_stack(), self._step_call):
            self._note_state()
        with self._in_trainer(), self.state.as_after_step():
            self._counters.settle()
            step = self._counters.steps
            with DelayedInterrupt(), contextlib.ExitStack() as exits:
                self.progress.step_scores, self._evals = (step, scores), self._evals + 1
                self.state.most_evals = max(self.state.most_evals, self._evals)
                if step == self._step_scored_earlier:
                    exits.enter_context(self._provisionally())
                self._end_evaluation(scores, followed)
            self._settle(self._exchange_stops())

    @contextlib.contextmanager
    def _provisionally(self) -> Iterator[None]:
        """Undo on exit what hooks do to callbacks, the user's state and the optimizers' options."""
        optimizers = (each for step in self.runner.steps for each in step.update.optimizers)
        groups = [(group, dict(group)) for each in optimizers for group in each.param_groups]
        self.callbacks.hold_states()
        try:
            self.scores_are_provisional = True
            with self.runner.state.evaluating():
                yield
        finally:
            self.scores_are_provisional = False
            self.callbacks.put_back_states()
            for group, options in groups:
                group.update(options)
