"""One evaluation score that a callback follows, and the direction in which it improves."""

import re
from collections.abc import Mapping
from typing import Any

from truestep._support.checks import check_choice
from truestep.training.evaluation.scores import read_score
from truestep.training.trainer import Trainer

_LOWER_IS_BETTER = re.compile(
    r"loss|perplexity|error|(?<![a-z])(ppl|nll|mae|mse|rmse|wer|cer|err)(?![a-z])", re.IGNORECASE
)


class FollowedScore:
    """The evaluation score that a callback monitors, and whether lower or higher is better.

    Args:
        option, mode_option: The names of the callback's two arguments, for error messages.
        name: The score's name, which is "set/score" where `eval_data` is a dict of named sets.
        mode: "min", "max", or "auto" to decide by the name.
    """

    def __init__(self, option: str, name: str, mode_option: str, mode: str) -> None:
        if not isinstance(name, str):
            raise TypeError(f"{option} must be the name of an evaluation score, got {name!r}.")
        self._option, self.name = option, name
        self.mode = check_choice(mode_option, mode, ("auto", "min", "max"))
        if self.mode == "auto":
            self.mode = "min" if _LOWER_IS_BETTER.search(name.rpartition("/")[2]) else "max"

    def check(self, trainer: Trainer) -> None:
        """Raise before training if no evaluation will have a score of this name."""
        trainer.require_score(self.name, self._option)

    def read(self, scores: Mapping[str, Any]) -> float:
        """Return this score's value from an evaluation's `scores`."""
        return read_score(scores, self.name, self._option)

    def minimized(self, value: float) -> float:
        """Return `value`, negated if the score is maximized, so that lower is always better."""
        return value if self.mode == "min" else -value
