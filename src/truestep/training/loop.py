"""The loop of one call to `Trainer.train`: epochs, evaluations and callbacks around the steps."""

import contextlib
import dataclasses
import logging
import time
from collections.abc import Iterator
from typing import Any

from truestep._support.checks import check_count
from truestep._support.interrupts import DelayedInterrupt, uninterrupted_enter_exit
from truestep.data.delivery import deliver
from truestep.data.source import BatchSource, StepBatches
from truestep.errors import InputError
from truestep.parallel.agreement import require_same_data, require_same_first_step
from truestep.parallel.ranks import RankStatus
from truestep.training.extent import Extent
from truestep.training.progress import Progress
from truestep.training.run import Run
from truestep.training.signals import Interrupted
from truestep.training.sources import first_set

logger = logging.getLogger("truestep")


@dataclasses.dataclass(frozen=True)
class Limits:
    """The arguments of `train` that say when to stop and when to evaluate."""

    epochs: int | None
    max_steps: int | None
    eval_every_steps: int | None
    max_items: float | None = None
    eval_every_epochs: int = 1

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name == "max_items" and isinstance(value, float) and value.is_integer():
                object.__setattr__(self, name, value := int(value))
            if value is not None or name == "eval_every_epochs":
                check_count(name, value, least=1 if name.startswith("eval") else 0)
        if self.eval_every_steps and self.eval_every_epochs != 1:
            raise InputError("Give only one of eval_every_steps and eval_every_epochs.")
        if self.epochs is None and self.max_steps is None and self.max_items is None:
            raise InputError("epochs and max_steps are both None. Give one of them, or max_items.")

    def evaluates_after(self, epochs: int) -> bool:
        """Return whether an evaluation follows the end of that many epochs."""
        return not self.eval_every_steps and epochs % self.eval_every_epochs == 0

    def check_data(self, data: Any, eval_data: Any, epoch: int, *, follows_scores: bool) -> None:
        """Raise `InputError` if `train` lacks the data that it needs, from `epoch` on.

        `eval_every_steps`, `eval_every_epochs` and a plateau schedule (`follows_scores`) need
        `eval_data`, and an iterator can't serve for more than one epoch.
        """
        if eval_data is None and (self.eval_every_steps or follows_scores):
            needs = "eval_every_steps" if self.eval_every_steps else "A ReduceLROnPlateau schedule"
            raise InputError(f"{needs} needs eval_data.")
        if eval_data is None and self.eval_every_epochs != 1:
            raise InputError("eval_every_epochs needs eval_data.")
        if isinstance(data, Iterator) and (self.epochs or 1) > epoch + 1:
            raise InputError(
                f"data is an iterator, which can be read only once, but epochs={self.epochs}. Pass "
                "a DataLoader, a list, or an object whose __iter__ starts afresh."
            )


@dataclasses.dataclass(eq=False, kw_only=True)
class Loop(Run):
    """The training loop of one call to `train`.

    It starts from the position in `progress`. After a resume that may be inside an epoch, or
    between a step and the evaluation that follows it.
    """

    source: BatchSource
    progress: Progress
    limits: Limits

    def __post_init__(self) -> None:
        super().__post_init__()
        self._memory_format = self.runner.model.memory_format
        self.extent = Extent(self.source, self.progress, self._counters, self._ranks)
        self._has_checked_data = False

    def run(self) -> None:
        # The outer block closes whatever a Ctrl-C at the very end of the inner one has left open.
        with contextlib.ExitStack() as exits, uninterrupted_enter_exit(exits):
            exits.callback(self._set_share, None)
            self._set_up(exits, lambda: self._is_past_limits() or self._has_all_items())
            self._require_plateau_score()
            self._align_schedules(exits)
            self.callbacks.fire("on_train_ready")
            try:
                self.runner.average.begin_run()
                with self.runner.average.loads.paused(), self._under_way():
                    self._begin()
                    while not self._finished() and self._run_epoch():
                        pass
                    self._score_provisionally()
                self._end()
            except Interrupted:
                raise self._interrupt() from None

    def _align_schedules(self, exits: contextlib.ExitStack) -> None:
        """Tell each schedule where the run ends, and correct one that was built before a resume."""
        if self._finished():
            return
        epochs, max_steps, counters = self.limits.epochs, self.limits.max_steps, self._counters
        counters.settle()
        end = self.callbacks.trainer.total_steps if self.limits.max_items is None else None
        for phase, counts in zip(self.runner.phases, counters.of_phase.values(), strict=True):
            rates = phase.step.rates
            if not rates.keeps_offset:
                offset = self.extent.offset_of(rates.count, epochs, max_steps)
                rates.set_offset(round(offset / phase.every), counts.updates)
            exits.callback(setattr, rates, "last_update", None)
            rates.last_update = end and counts.updates + (end - counters.steps) // phase.every

    @contextlib.contextmanager
    def _under_way(self) -> Iterator[None]:
        try:
            self.is_under_way = True
            yield
        finally:
            self.is_under_way = False

    def _require_plateau_score(self) -> None:
        """Evaluate one step's data up front, to check that a plateau schedule's score exists.

        This is needed only if the schedule follows a metric and the trainer was given none. The
        error would otherwise come after the first epoch.
        """
        for rates in (step.rates for step in self.runner.steps if step.rates.follows_metric):
            if self.eval_sources is not None and not self.evaluator.has_metrics:
                scores = self.evaluator.score_all(self.eval_sources, None, first_step_only=True)
                rates.require_score(first_set(self.eval_sources, scores))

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
        """Return whether the run is already beyond `epochs` or `max_steps`.

        That happens when a script with several calls of `train` resumes from a later call's state.
        """
        epochs, max_steps, steps = self.limits.epochs, self.limits.max_steps, self._counters.steps
        epoch_ends = [0, *(summary["step"] for summary in self.progress.history)]
        return (max_steps is not None and steps > max_steps) or (
            epochs is not None and epochs < len(epoch_ends) and steps > epoch_ends[epochs]
        )

    def _begin(self) -> None:
        """Run any evaluation or end of epoch that was still due when the checkpoint was saved.

        If none was, and the limits are reached already, warn that there is nothing to train.
        """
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
        is_limited = (self.limits.max_steps, self.limits.max_items) != (None, None)
        if self.source.is_endless and not is_limited and self._ranks.rank == 0:
            logger.warning(
                "A Mixture is endless, so its first epoch never ends. Training goes on until it is "
                "stopped, unless you pass max_steps or max_items."
            )

    def _begin_epoch(self) -> bool:
        """Fire `on_epoch_begin` and return True, or return False if any rank has called `stop`.

        No data has been read yet. The first call also checks that the ranks have the same data.
        """
        progress = self.progress
        if not self._goes_on(self._exchange_stops()):
            return False
        self.runner.modes.enter_training(again=True)
        self._fire_seeded("on_epoch_begin")
        if not self._has_checked_data:
            self._has_checked_data = True
            require_same_data(self._ranks, self.source, progress.epoch, progress.cursor)
        return True

    def _run_epoch(self) -> bool:
        """Take steps until the epoch ends or a limit is reached.

        Returns False if `trainer.stop()` was called on any rank, and otherwise True.
        """
        progress, runner, signals = self.progress, self.runner, self.signals
        epoch, alone = progress.epoch, self._ranks.size == 1
        keeps_outputs = self.callbacks.may_read_outputs()
        has_step_begin = self._has_step_begin
        if not self._begin_epoch():
            return False
        steps, is_first = deliver(self.source, epoch, progress.cursor), True
        with contextlib.closing(steps), contextlib.ExitStack() as exits:
            exits.callback(self._memory_format.restore_weights)
            while progress.epoch == epoch and not self._finished():
                # One process can stop without loading the next batches first.
                may_stop = has_step_begin or (alone and (self.stop or signals.exit_code))
                if may_stop and not self._goes_on(self._exchange_stops()):
                    return False
                if has_step_begin:
                    self._fire_seeded("on_step_begin")
                asked = time.perf_counter()
                data = signals.wait_for(steps) or StepBatches([], progress.cursor, True)
                waited = time.perf_counter() - asked
                if has_step_begin and data.batches:  # A resume would repeat the hook's work.
                    weighed = runner.weigh(data)
                else:
                    weighed = runner.weigh(data, self.stop, signals.exit_code)
                if not self._goes_on(statuses := weighed.statuses):
                    return False
                if is_first:
                    require_same_first_step(self._ranks, self.source, data)
                    is_first = False
                if data.batches or any(each.samples for each in statuses):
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
        """Give the fraction of the run that is done to schedules with the interval "progress".

        `statuses` has each rank's number of samples in the coming step. None clears the fraction.
        """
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

    def _note_step(self, data: StepBatches, statuses: list[RankStatus]) -> None:
        """Record in `progress` the position after a step, and whether an evaluation is due."""
        progress, every = self.progress, self.limits.eval_every_steps
        self.clock, exhausted = statuses[0].clock, all(status.last for status in statuses)
        progress.cursor, progress.exhausted = data.cursor, exhausted
        progress.complete_cursor = data.complete_cursor
        progress.evaluates_epochs = self.limits.evaluates_after(progress.epoch + 1)
        progress.may_read_ahead = not self._has_step_begin
        progress.cursor_is_own = self.source.spec.presharded_rank is not None
        at_epoch_end = exhausted and progress.evaluates_epochs
        progress.eval_due = self._counters.steps % every == 0 if every else at_epoch_end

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
        progress.exhausted, progress.eval_due = (
            True,
            self.limits.evaluates_after(progress.epoch + 1),
        )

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
                progress.scores, progress.eval_due = scores, False
                progress.step_scores = self._counters.steps, scores
                self._end_evaluation(scores, first_set(sources, scores))
        progress.eval_due = False
        if progress.exhausted:
            with DelayedInterrupt():
                self._end_epoch()
        self.callbacks.fire("on_step_settled")
        self._counters.start_clock()

    def _score_provisionally(self) -> None:
        """Evaluate once more if a limit has ended the run between evaluations.

        A longer run would not evaluate here. So the scores are marked as provisional: schedules
        don't see them, and their effect on callbacks is undone if training goes on.
        """
        progress, sources, every = self.progress, self.eval_sources, self.limits.eval_every_steps
        steps, (scored_step, _) = self._counters.steps, progress.step_scores or (0, None)
        at_epoch_end = not progress.cursor and self.limits.evaluates_after(progress.epoch)
        was_due = steps % every == 0 if every else at_epoch_end
        if sources is None or was_due or scored_step == steps:
            return
        if self._finished() and not self._is_past_limits():
            self._counters.stop_clock()
            self._counters.settle()
            self.scores_are_provisional = True
            scores = self.evaluator.score_all(sources, None, self.signals)
            with DelayedInterrupt():
                progress.step_scores = steps, scores
                self.callbacks.hold_states()
                self._end_evaluation(scores, {})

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
