"""One call to `Trainer.train`: epochs, evaluations and callbacks around the steps."""

from __future__ import annotations

import contextlib
import logging
import time
from typing import TYPE_CHECKING, Any

from truestep.data.delivery import deliver
from truestep.data.source import Feed
from truestep.devices.randomness import Seeds
from truestep.errors import InputError
from truestep.parallel.agreement import require_same_data, require_same_window
from truestep.parallel.ranks import Answer
from truestep.step.counters import EpochTotals
from truestep.training.evaluation import Interrupted

if TYPE_CHECKING:
    from truestep.training.state import Progress
    from truestep.training.trainer import Trainer

logger = logging.getLogger("truestep")


class Loop:
    """Runs from wherever the trainer's progress stands, which may be between any two hooks.

    Attributes:
        stop: Set on any rank, it ends training before the next step.
        exit_code: Set on any rank, it ends the process with that code at the next safe point.
        clock: Seconds on the clock of rank 0 as the last step began: the same on every rank.
    """

    def __init__(
        self,
        trainer: Trainer,
        feed: Feed,
        eval_feeds: Feed | dict[str, Feed] | None,
        epochs: int | None,
        max_steps: int | None,
        eval_every_steps: int | None,
    ) -> None:
        self._trainer, self._feed, self._eval_feeds = trainer, feed, eval_feeds
        self._epochs, self._max_steps, self._eval_every_steps = epochs, max_steps, eval_every_steps
        self._stepper, self._ranks = trainer._stepper, trainer._ranks
        self.stop, self.exit_code, self.clock = False, 0, 0.0

    @property
    def _progress(self) -> Progress:
        return self._trainer._state.progress

    @property
    def eval_names(self) -> list[str] | None:
        """The names of the evaluation sets: empty for a single one, None if there is none."""
        feeds = self._eval_feeds
        return None if feeds is None else list(feeds) if isinstance(feeds, dict) else []

    def run(self) -> None:
        with contextlib.ExitStack() as exits:
            exits.callback(self._feed.close)
            for callback in reversed(self._trainer.callbacks):
                exits.callback(callback.on_train_exit, self._trainer)
            self._count()
            self._fire("on_train_setup")
            self._fire("on_train_begin")
            try:
                self._train()
                self._stepper.conclude()
                self._fire("on_train_end")
                self._trainer._evaluator.unite()
                self._listen(self._ranks.roll_call(Answer(exit_code=self.exit_code)))
            except Interrupted:
                codes = self._ranks.gather(self.exit_code)
                self._fire("on_interrupt")
                raise SystemExit(max(codes)) from None

    def _count(self) -> None:
        trainer = self._trainer
        trainer.steps_per_epoch = trainer._count_steps(self._feed, 1)
        total = None if self._epochs is None else trainer._count_steps(self._feed, self._epochs)
        trainer.total_steps = min(
            (n for n in (total, self._max_steps) if n is not None), default=None
        )

    def _finished(self) -> bool:
        return (self._epochs is not None and self._progress.epoch >= self._epochs) or (
            self._max_steps is not None and self._trainer.global_step >= self._max_steps
        )

    def _train(self) -> None:
        progress = self._progress
        self._tick = time.perf_counter()
        if progress.eval_due or progress.exhausted:
            self._follow_step()
        elif self._finished() and self._ranks.rank == 0:
            logger.warning(
                "Training is already finished, at step %d after %d epochs. Ask for more to go on.",
                self._trainer.global_step,
                progress.epoch,
            )
        if not self._finished():
            require_same_data(self._ranks, self._feed, progress.epoch, progress.cursor)
        while not self._finished() and self._run_epoch():
            pass

    def _run_epoch(self) -> bool:
        """Take steps until the epoch ends, or training does. False if it was stopped."""
        trainer, progress, stepper = self._trainer, self._progress, self._stepper
        epoch, alone = progress.epoch, self._ranks.size == 1
        trainer._enter_training_mode(again=True)
        windows = deliver(self._feed, epoch, progress.cursor, stepper.step.forward.objective.weigh)
        with contextlib.closing(windows), contextlib.ExitStack() as exits:
            exits.callback(stepper.step.forward.layout.restore_weights)
            first = True
            while progress.epoch == epoch and not self._finished():
                # Alone, there is no need to load a window before saying that we stop.
                if alone and not self._listen([Answer(stop=self.stop, exit_code=self.exit_code)]):
                    return False
                asked = time.perf_counter()
                window = next(windows)
                waited = time.perf_counter() - asked
                require_same_window(self._ranks, self._feed, window, first)
                answers = stepper.roll_call(window, self.stop, self.exit_code)
                if not self._listen(answers):
                    return False
                first, self.clock = False, answers[0].clock

                if any(answer.samples for answer in answers):
                    trainer._enter_training_mode(again=False)
                    result = stepper(window, answers, epoch, waited, in_loop=True)
                    self._note_step(window.cursor, all(answer.last for answer in answers))
                    self._fire("on_step_end", result)
                else:
                    self._note_no_step()
                self._follow_step()
        return True

    def _listen(self, answers: list[Answer]) -> bool:
        """Whether training goes on."""
        if any(answer.exit_code for answer in answers):
            raise Interrupted
        return not any(answer.stop for answer in answers)

    def _note_step(self, cursor: dict[str, Any], exhausted: bool) -> None:
        progress, every = self._progress, self._eval_every_steps
        progress.cursor, progress.exhausted = cursor, exhausted
        progress.cursor_is_own = self._feed.deal.own_share_of is not None
        progress.eval_due = self._trainer.global_step % every == 0 if every else exhausted

    def _note_no_step(self) -> None:
        progress = self._progress
        if not any(self._ranks.gather(bool(progress.cursor))):
            raise InputError(
                f"data gives no step in epoch {progress.epoch + 1}: it is empty, can be read only "
                "once, or has drop_last=True and fewer samples than one step takes (batch size x "
                "gradient_accumulation_steps x ranks)."
            )
        # A larger step than the checkpoint's, with drop_last, has left nothing of this epoch.
        progress.exhausted, progress.eval_due = True, not self._eval_every_steps

    def _follow_step(self) -> None:
        trainer, progress, step = self._trainer, self._progress, self._stepper.step
        self._stepper.ledger.epoch.seconds += time.perf_counter() - self._tick
        if progress.eval_due or progress.exhausted:
            step.forward.layout.restore_weights()
        if progress.eval_due and self._eval_feeds is not None:
            scores = trainer._evaluator.score_all(self._eval_feeds, None, lambda: self.exit_code)
            progress.scores, progress.eval_due = scores, False
            step.rates.end_evaluation(next(iter(scores.values())) if self.eval_names else scores)
            self._seed_hooks("eval")
            self._fire("on_eval_end", scores)
        progress.eval_due = False
        if progress.exhausted:
            self._end_epoch()
        self._fire("on_step_settled")
        self._tick = time.perf_counter()

    def _end_epoch(self) -> None:
        progress, ledger = self._progress, self._stepper.ledger
        ledger.settle()
        totals, ledger.epoch = ledger.epoch, EpochTotals()
        summary = {
            "epoch": progress.epoch + 1,
            "step": ledger.steps,
            "loss": totals.loss,
            "skipped": totals.skipped,
            "seconds": totals.seconds,
            "data_seconds": totals.data_seconds,
        } | ({} if progress.scores is None else {"eval": progress.scores})
        progress.history.append(summary)
        progress.epoch += 1
        progress.cursor, progress.exhausted, progress.scores = {}, False, None
        progress.cursor_is_own = False
        self._stepper.step.rates.end_epoch()
        self._seed_hooks("epoch")
        self._fire("on_epoch_end", summary)

    def _seed_hooks(self, use: str) -> None:
        """These hooks may be the first to run after a resume, with no step to have seeded them."""
        trainer = self._trainer
        Seeds(trainer.settings["seed"], use, trainer.rank).apply(
            trainer.global_step, trainer.device
        )

    def _fire(self, hook: str, *args: Any) -> None:
        for callback in self._trainer.callbacks:
            getattr(callback, hook)(self._trainer, *args)
