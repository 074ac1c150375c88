"""Ending a run whose score has stopped improving."""

import logging
import math
from typing import Any

from truestep._support.checks import check_count, check_number
from truestep.callbacks.base import Callback
from truestep.callbacks.scores import FollowedScore
from truestep.training.trainer import Trainer

logger = logging.getLogger("truestep")


class EarlyStopping(Callback):
    """Stop after `patience` evaluations in a row that don't beat the best by over `min_delta`.

    A run that has stopped so stays stopped when it is resumed, unless `patience` has grown.

    Args:
        score: A score's name, or "set/score" where `eval_data` is a dict of named sets.
        mode: "min", "max", or "auto": the least loss, error or perplexity, else the most.
    """

    def __init__(
        self, score: str = "loss", patience: int = 3, mode: str = "auto", min_delta: float = 0.0
    ) -> None:
        self._score = FollowedScore("EarlyStopping's score", score, "mode", mode)
        self._patience = check_count("patience", patience)
        self._min_delta = check_number("min_delta", min_delta, least=0)
        self._least_badness, self._waited = math.inf, 0

    def on_train_begin(self, trainer: Trainer) -> None:
        self._score.check(trainer)
        self._stop_if_out_of_patience(trainer)

    def on_eval_end(self, trainer: Trainer, scores: dict[str, Any]) -> None:
        badness = self._score.badness(self._score.read(scores))
        if badness < self._least_badness - self._min_delta:
            self._least_badness, self._waited = badness, 0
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
                    self._score.badness(self._least_badness),
                    self._waited,
                )

    def state_dict(self) -> dict[str, Any]:
        followed = [self._score.name, self._score.mode]
        return {"followed": followed, "least_badness": self._least_badness, "waited": self._waited}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["followed"] == [self._score.name, self._score.mode]:
            self._least_badness, self._waited = state["least_badness"], state["waited"]
