"""The loop of one call to `Trainer.train`: epochs, evaluations and callbacks around the steps."""

import contextlib
import dataclasses
import logging
import time
from typing import Any

from truestep._support.checks import check_count
from truestep._support.interrupts import DelayedInterrupt, uninterrupted_enter_exit
from truestep.data.delivery import deliver
from truestep.data.source import BatchSource, StepBatches
from truestep.errors import InputError
from truestep.optim.added import RestoredGroups
from truestep.parallel.agreement import require_same_data, require_same_first_step
from truestep.parallel.ranks import RankStatus
from truestep.step.runner import StepRunner
from truestep.training.evaluation.evaluator import Evaluator
from truestep.training.evaluation.scores import plain_score
from truestep.training.extent import Extent
from truestep.training.hooks import CallbackList
from truestep.training.progress import Progress
from truestep.training.signals import Interrupted, Signals, exit_exception
from truestep.training.sources import EvalSources

logger = logging.getLogger("truestep")


@dataclasses.dataclass(frozen=True)
class Limits:
    """The arguments of `train` that say when to stop and when to evaluate."""

    epochs: int | None
    max_steps: int | None
    eval_every_steps: int | None
    max_items: int | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None:
                check_count(name, value, least=1 if name == "eval_every_steps" else 0)
        if self.epochs is None and self.max_steps is None and self.max_items is None:
            raise InputError("epochs and max_steps are both None. Give one of them, or max_items.")


@dataclasses.dataclass(eq=False, kw_only=True)
class Loop:
    """The training loop of one call to `train`.

    It starts wherever `progress` stands, which after a resume may be between any two hooks.

    Attributes:
        stop: Setting this on any rank ends training before the next step.
        signals: The signal handlers. Once they are installed, a signal on any rank ends all ranks.
        clock: Rank 0's `time.monotonic()` at the start of the last step, the same on every rank.
    """

    runner: StepRunner
    evaluator: Evaluator
    progress: Progress
    callbacks: CallbackList[Any]
    source: BatchSource
    eval_sources: EvalSources | None
    limits: Limits
    restored_groups: RestoredGroups

    def __post_init__(self) -> None:
        self._counters, self._ranks = self.runner.counters, self.runner.engine.ranks
        self._memory_format = self.runner.model.memory_format
        self.extent = Extent(self.source, self.progress, self._counters, self._ranks)
        self._in_hook: tuple[str, Any] = ("", None)
        self.stop, self.signals, self.clock = False, Signals(), 0.0

    def run(self) -> None:
        ranks, fire = self._ranks, self.callbacks.fire
        # The outer block closes whatever a Ctrl-C at the very end of the inner one has left open.
        with contextlib.ExitStack() as exits, uninterrupted_enter_exit(exits):
            exits.callback(self.signals.uninstall)
            exits.callback(self.source.close)
            exits.callback(self._counters.stop_clock)
            exits.callback(self._set_share, None)
            for callback in reversed(self.callbacks.callbacks):
                exits.callback(callback.on_train_exit, self.callbacks.trainer)
            self.clock = ranks.gather(time.monotonic())[0]
            fire("on_train_setup")
            with self.runner.freezing.kept_as_restored(), self.restored_groups.withheld():
                fire("on_train_begin")
            if self._is_past_limits():  # The script has yet to add the groups of its later calls.
                exits.callback(self.restored_groups.withhold)
            else:
                self.restored_groups.keep()
            self._require_plateau_score()
            fire("on_train_ready")
            try:
                self._begin()
                while not self._finished() and self._run_epoch():
                    pass
                self._counters.stop_clock()
                self.runner.conclude()
                fire("on_train_end")
                self.evaluator.weights.average_over_ranks()
                self._goes_on(ranks.exchange_status(RankStatus(exit_code=self.signals.exit_code)))
            except Interrupted:
                codes = ranks.gather(self.signals.exit_code)
                fire("on_interrupt")
                raise exit_exception(max(codes)) from None

    def _require_plateau_score(self) -> None:
        """Check before training that the score which a plateau schedule follows will exist.

        Otherwise the error would come only after the first epoch.
        """
        for rates in (step.rates for step in self.runner.steps if step.rates.follows_metric):
            if self.eval_sources is not None and not self.evaluator.has_metrics:
                scores = self.evaluator.score_all(self.eval_sources, None, first_step_only=True)
                rates.require_score(self._first_set(scores))

    def _first_set(self, scores: dict[str, Any]) -> dict[str, Any]:
        """Return the scores of the first evaluation set, which a plateau schedule follows."""
        return next(iter(scores.values())) if isinstance(self.eval_sources, dict) else scores

    def _finished(self) -> bool:
        epochs, max_steps = self.limits.epochs, self.limits.max_steps
        return (
            (epochs is not None and self.progress.epoch >= epochs)
            or (max_steps is not None and self._counters.steps >= max_steps)
            or self._has_all_items()
        )

    def _has_all_items(self) -> bool:
        return self.limits.max_items is not None and self._counters.items >= self.limits.max_items

    def _is_past_limits(self) -> bool:
        """Return whether more steps are done already than this call of `train` asks for."""
        epochs, max_steps, steps = self.limits.epochs, self.limits.max_steps, self._counters.steps
        epoch_ends = [0, *(summary["step"] for summary in self.progress.history)]
        return (
            (max_steps is not None and steps > max_steps)
            or (epochs is not None and epochs < len(epoch_ends) and steps > epoch_ends[epochs])
            or self._has_all_items()
        )

    def _begin(self) -> None:
        """Finish any evaluation or epoch end that a resumed run still owes, and check the data."""
        progress = self.progress
        self._counters.start_clock()
        if progress.eval_due or progress.exhausted:
            self._after_step()
        elif self._finished() and self._ranks.rank == 0:
            logger.warning(
                "Training is already finished, at step %d after %d epochs. Ask for more to go on.",
                self._counters.steps,
                progress.epoch,
            )
        if not self._finished():
            require_same_data(self._ranks, self.source, progress.epoch, progress.cursor)

    def _run_epoch(self) -> bool:
        """Take steps until the epoch ends or a limit is reached. Return False after `stop`."""
        progress, runner, signals = self.progress, self.runner, self.signals
        epoch, alone = progress.epoch, self._ranks.size == 1
        keeps_outputs = self.callbacks.may_read_outputs()
        runner.modes.enter_training(again=True)
        steps, is_first = deliver(self.source, epoch, progress.cursor), True
        with contextlib.closing(steps), contextlib.ExitStack() as exits:
            exits.callback(self._memory_format.restore_weights)
            while progress.epoch == epoch and not self._finished():
                # One process can stop without loading the next batches first.
                status = RankStatus(stop=self.stop, exit_code=signals.exit_code)
                if alone and not self._goes_on([status]):
                    return False
                asked = time.perf_counter()
                data = signals.wait_for(steps, StepBatches([], progress.cursor, True))
                waited = time.perf_counter() - asked
                weighed = runner.weigh(data, self.stop, signals.exit_code)
                if not self._goes_on(statuses := weighed.statuses):
                    return False
                if is_first:
                    require_same_first_step(self._ranks, self.source, data)
                    is_first = False
                if any(each.samples for each in statuses):
                    self._set_share(statuses)
                    with runner.guard:
                        result = runner(
                            weighed, epoch, waited, in_loop=True, keeps_outputs=keeps_outputs
                        )
                        self._note_step(data, statuses)
                        runner.guard.begin_hooks()
                        self._fire_with("on_step_end", result)
                    del result  # Its outputs would otherwise live through the next step.
                else:
                    self._note_no_step()
                self._after_step()
        return True

    def _set_share(self, statuses: list[RankStatus] | None) -> None:
        """Tell the schedules that follow the run's progress where the coming step begins."""
        if not (rates := [s.rates for s in self.runner.steps if s.rates.follows_progress]):
            return
        share, limits = None, self.limits
        if statuses is not None:
            samples = int(sum(each.samples for each in self._ranks.by_data_rank(statuses)))
            share = self.extent.share_before_step(
                limits.epochs, limits.max_steps, limits.max_items, samples
            )
        for each in rates:
            each.share = share

    def _goes_on(self, statuses: list[RankStatus]) -> bool:
        """Return False if any rank asks to stop, and raise `Interrupted` if any got a signal."""
        if any(status.exit_code for status in statuses):
            raise Interrupted
        return not any(status.stop for status in statuses)

    def _note_step(self, data: StepBatches, statuses: list[RankStatus]) -> None:
        """Record in `progress` the position after a step, and whether an evaluation is due."""
        progress, every = self.progress, self.limits.eval_every_steps
        self.clock, exhausted = statuses[0].clock, all(status.last for status in statuses)
        progress.cursor, progress.exhausted = data.cursor, exhausted
        progress.complete_cursor, progress.evaluates_epochs = data.complete_cursor, not every
        progress.cursor_is_own = self.source.spec.presharded_rank is not None
        progress.eval_due = self._counters.steps % every == 0 if every else exhausted

    def _note_no_step(self) -> None:
        """End the epoch because no rank has a batch left, or raise if the epoch had no step."""
        progress = self.progress
        if not any(self._ranks.gather(bool(progress.cursor))):
            raise InputError(
                f"data gives no step in epoch {progress.epoch + 1}: it is empty, can be read only "
                "once, or has drop_last=True and fewer samples than one step takes (batch size x "
                "gradient_accumulation_steps x ranks, or samples_per_step)."
            )
        # A stream without a length has ended, or a larger step has left nothing of this epoch.
        progress.exhausted, progress.eval_due = True, not self.limits.eval_every_steps

    def _after_step(self) -> None:
        """Run the evaluation and the end of the epoch if they are due, then `on_step_settled`."""
        progress, sources = self.progress, self.eval_sources
        self._counters.stop_clock()
        if progress.eval_due or progress.exhausted:
            self._counters.settle()
            self._memory_format.restore_weights()
        if progress.eval_due and sources is not None:
            scores = self.evaluator.score_all(sources, None, self.signals)
            with DelayedInterrupt():
                self._end_evaluation(scores)
        progress.eval_due = False
        if progress.exhausted:
            with DelayedInterrupt():
                self._end_epoch()
        self.callbacks.fire("on_step_settled")
        self._counters.start_clock()

    def _end_evaluation(self, scores: dict[str, Any]) -> None:
        self.progress.scores, self.progress.eval_due = scores, False
        for step in self.runner.steps:
            step.rates.end_evaluation(self._first_set(scores))
        self._seed_hooks("eval")
        self._fire_with("on_eval_end", scores)

    def _end_epoch(self) -> None:
        progress = self.progress
        summary = {"epoch": progress.epoch + 1} | self._counters.end_epoch()
        if progress.scores is not None:
            summary["eval"] = progress.scores
        progress.end_epoch(summary)
        for step in self.runner.steps:
            step.rates.end_epoch()
        self._seed_hooks("epoch")
        self._fire_with("on_epoch_end", summary)

    def _fire_with(self, hook: str, subject: Any) -> None:
        """Call a hook with a result, scores or summary, which `log` may add to meanwhile."""
        self._in_hook = hook, subject
        try:
            for callback in self.callbacks.callbacks:
                getattr(callback, hook)(self.callbacks.trainer, subject)
                if hook == "on_eval_end":  # The callback may have added a score that is a tensor.
                    subject.update(plain_score(subject))
        finally:
            self._in_hook = "", None

    def log(self, name: str, value: float) -> None:
        """Add a callback's figure to the result, scores or summary that the hooks are given."""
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
        """Seed the generators for `on_eval_end` or `on_epoch_end`, from the run's seed and step.

        After a resume these hooks may run before any step has seeded the generators.
        """
        seeds = self.runner.seed.seeds(use, self._ranks.data.rank)
        seeds.apply(self._counters.steps, self._ranks.device)
