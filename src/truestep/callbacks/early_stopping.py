"""Ending a run whose score has stopped improving."""

import logging
import math
from typing import Any

from truestep._support.checks import check_count, check_number
from truestep.callbacks.base import OfOneRun
from truestep.callbacks.scores import FollowedScore
from truestep.training.trainer import Trainer

logger = logging.getLogger("truestep")


class EarlyStopping(OfOneRun):
    """A callback that stops training when an evaluation score has stopped improving.

    Its count of evaluations is kept across a resume. So a run that it has stopped stays stopped,
    unless `patience` has grown. The count starts afresh with another trainer, and in a branch from
    the checkpoint at which the run stopped.

    Args:
        score: The score's name, or "set/score" where `eval_data` is a dict of named sets.
        patience: Training stops after this many evaluations in a row without an improvement.
        mode: "min" or "max". "auto" minimizes a score that is named like a loss, an error or a
            perplexity, and maximizes any other.
        min_delta: A score is an improvement only if it beats the best by more than this.
    """

    def __init__(
        self, score: str = "loss", patience: int = 3, mode: str = "auto", min_delta: float = 0.0
    ) -> None:
        self._score = FollowedScore("EarlyStopping's score", score, "mode", mode)
        self._patience = check_count("patience", patience)
        self._min_delta = check_number("min_delta", min_delta, least=0)
        self._forget_run()

    def _forget_run(self) -> None:
        self._lowest, self._waited = math.inf, 0

    def renew_patience(self) -> None:
        """Start to count anew if the patience has run out, as a branch of a stopped run does."""
        if self._waited >= self._patience:
            self._waited = 0

    def on_train_begin(self, trainer: Trainer) -> None:
        self._score.check(trainer)
        self._stop_if_out_of_patience(trainer)

    def on_eval_end(self, trainer: Trainer, scores: dict[str, Any]) -> None:
        if trainer.scores_are_provisional:
            return
        value = self._score.minimized(self._score.read(scores))
        if value < self._lowest - self._min_delta:
            self._lowest, self._waited = value, 0
        else:
            self._waited += 1
        self._stop_if_out_of_patience(trainer)

    def _stop_if_out_of_patience(self, trainer: Trainer) -> None:
        if self._waited >= self._patience:
            trainer.stop()
            if trainer.rank == 0:
                logger.info(
                    "Stopping early: %s has not improved on %.4g in %d evaluations.",
                    self._score.name,
                    self._score.minimized(self._lowest),
                    self._waited,
                )

    def state_dict(self) -> dict[str, Any]:
        followed = [self._score.name, self._score.mode]
        return {"followed": followed, "least_badness": self._lowest, "waited": self._waited}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["followed"] == [self._score.name, self._score.mode]:
            self._lowest, self._waited = state["least_badness"], state["waited"]
