"""What surrounds the steps of `Trainer.train` and `Trainer.running`: hooks, signals and stops."""

import contextlib
import dataclasses
import time
from collections.abc import Callable
from typing import Any

from truestep.data.source import BatchSource
from truestep.devices.allocator import freed_memory_kept
from truestep.optim.added import RestoredGroups
from truestep.parallel.ranks import RankStatus
from truestep.step.runner import StepRunner
from truestep.training.evaluation.evaluator import Evaluator
from truestep.training.evaluation.scores import plain_score
from truestep.training.hooks import CallbackList
from truestep.training.signals import Interrupted, Signals, exit_exception
from truestep.training.sources import EvalSources


@dataclasses.dataclass(eq=False, kw_only=True)
class Run:
    """The base class of the two training loops, which fires hooks and acts on stops and signals.

    One subclass serves a call of `train`, and the other a `running` block around a user's loop.

    Attributes:
        stop: Setting this on any rank ends training before the next step.
        signals: The signal handlers. Once they are installed, a signal on any rank ends all ranks.
        clock: Rank 0's `time.monotonic()` at the start of the last step, the same on every rank.
        scores_are_provisional: True from the start of an extra evaluation, which runs only because
            a limit has ended training between two regular ones, or repeats a saved evaluation.
        is_under_way: Whether steps are being taken. It is False in the hooks that begin and end
            training.
        keeps_freed_memory: The option `keep_freed_memory`.
        source, eval_sources: The training and evaluation data, if the trainer reads it.
    """

    runner: StepRunner
    evaluator: Evaluator
    callbacks: CallbackList[Any]
    restored_groups: RestoredGroups
    keeps_freed_memory: bool
    source: BatchSource | None = None
    eval_sources: EvalSources | None = None

    def __post_init__(self) -> None:
        self._counters, self._ranks = self.runner.counters, self.runner.engine.ranks
        self._in_hook: tuple[str, Any] = ("", None)
        self.stop, self.signals, self.clock = False, Signals(), 0.0
        self.scores_are_provisional = self.is_under_way = self._has_step_begin = False

    def _set_up(
        self, exits: contextlib.ExitStack, is_past_limits: Callable[[], bool] = bool
    ) -> None:
        """Fire `on_train_setup`, in which a `Checkpoint` resumes, and then `on_train_begin`.

        The cleanup, which includes `on_train_exit`, is added to `exits`. If `is_past_limits()`, the
        checkpoint is from a later call of `train`, so the parameter groups that it added are taken
        out of the optimizers on exit, for the script to add again.
        """
        if self.keeps_freed_memory and self._ranks.device.is_host:
            exits.enter_context(freed_memory_kept(self.runner.model.network))
        exits.callback(self.signals.uninstall)
        if self.source is not None:
            exits.callback(self.source.close)
        exits.callback(self._counters.stop_clock)
        for callback in reversed(self.callbacks.callbacks):
            exits.callback(callback.on_train_exit, self.callbacks.trainer)
        starts = self._ranks.gather((time.monotonic(), self.callbacks.has("on_step_begin")))
        self.clock, self._has_step_begin = starts[0][0], any(has for _, has in starts)
        self.callbacks.fire("on_train_setup")
        with self.runner.freezing.kept_as_restored(), self.restored_groups.withheld():
            self.callbacks.fire("on_train_begin")
        if is_past_limits():  # The script has yet to add the groups of its later calls.
            exits.callback(self.restored_groups.withhold)
        else:
            self.restored_groups.keep()

    def _end(self) -> None:
        """Fire `on_train_end`. Raises `Interrupted` if any rank has got a signal meanwhile."""
        self._counters.stop_clock()
        self.runner.conclude()
        self.callbacks.fire("on_train_end")
        self.evaluator.weights.average_over_ranks()
        self.runner.average.end_run()
        self._goes_on(self._ranks.exchange_status(RankStatus(exit_code=self.signals.exit_code)))

    def _interrupt(self) -> BaseException:
        """Fire `on_interrupt`, and return the exception with which every rank then leaves."""
        codes = self._ranks.gather(self.signals.exit_code)
        self.callbacks.fire("on_interrupt")
        return exit_exception(max(codes))

    def _goes_on(self, statuses: list[RankStatus]) -> bool:
        """Return False if any rank asks to stop, and raise `Interrupted` if any got a signal."""
        goes_on = True
        for status in statuses:
            if status.exit_code:
                raise Interrupted
            goes_on = goes_on and not status.stop
        return goes_on

    def _exchange_stops(self) -> list[RankStatus]:
        """Gather from every rank whether it asks to stop, and whether it has caught a signal.

        A step gathers the same with its sample counts. This is for checks between steps.
        """
        status = RankStatus(stop=self.stop, exit_code=self.signals.exit_code)
        return self._ranks.exchange_status(status)

    def _fire_seeded(self, hook: str) -> None:
        self._seed_hooks(hook)
        self.callbacks.fire(hook)

    def _end_evaluation(self, scores: dict[str, Any], followed: dict[str, Any]) -> None:
        """Step any plateau schedule on `followed`, and then fire `on_eval_end` with `scores`.

        `followed` has the first evaluation set's scores. Provisional scores step no schedule.
        """
        for step in () if self.scores_are_provisional else self.runner.steps:
            step.rates.end_evaluation(followed)
        self._seed_hooks("eval")
        self._fire_with("on_eval_end", scores)

    def _fire_with(self, hook: str, subject: Any) -> None:
        """Call `hook` on each callback with `subject`: a step's result, scores or a summary.

        During the calls, `trainer.log` adds its numbers to `subject`.
        """
        self._in_hook = hook, subject
        try:
            for callback in self.callbacks.callbacks:
                getattr(callback, hook)(self.callbacks.trainer, subject)
                if hook == "on_eval_end":  # The callback may have added a score that is a tensor.
                    subject.update(plain_score(subject))
        finally:
            self._in_hook = "", None

    def log(self, name: str, value: float) -> None:
        """Record a number that a callback has logged, in a place that depends on the running hook.

        In `on_eval_end` it joins the scores, in `on_epoch_end` the summary, and otherwise the
        epoch's means. In `on_step_end` it also joins the step's result, and elsewhere `on_log` is
        fired.
        """
        hook, subject = self._in_hook
        if hook == "on_eval_end":
            subject[name] = value
        elif hook == "on_epoch_end":
            subject.setdefault("terms", {})[name] = value
        else:
            self._counters.epoch.add_terms({name: value}, 1)
        if hook == "on_step_end":
            subject._from_callbacks[name] = value
        else:
            self.callbacks.fire("on_log", name, value)

    def _seed_hooks(self, use: str) -> None:
        """Seed the generators for a hook between steps, from the run's seed and step.

        After a resume these hooks may run before any step has seeded the generators.
        """
        seeds = self.runner.seed.seeds(use, self._ranks.data.rank_in_seeds)
        seeds.apply(self._counters.steps, self._ranks.device)
