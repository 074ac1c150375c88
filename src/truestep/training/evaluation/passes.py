"""Running an evaluation's steps, with the same retries as a training step has."""

import contextlib
import functools
import logging
import re
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import torch

from truestep._support.attempts import Applied, Attempts, Remedy
from truestep.counting.counting import Counting
from truestep.data.cutting import one_by_one
from truestep.data.source import StepBatches
from truestep.parallel.engine import Engine
from truestep.state.user_state import UserState
from truestep.step.splitting import BatchSplit

logger = logging.getLogger("truestep")
T = TypeVar("T")

_NEEDS_GRADIENTS = re.compile("does not require grad|doesn't require grad|not have a grad_fn")


class EvaluationPasses:
    """Runs an evaluation's steps, and tries again after errors such as running out of memory."""

    def __init__(self, engine: Engine, state: UserState, split: BatchSplit) -> None:
        self._engine, self._model, self._state, self.split = engine, engine.model, state, split
        self._with_gradients = False

    def run(
        self,
        data: StepBatches,
        work: Callable[[StepBatches], T],
        *,
        number: int,
        countings: Sequence[Counting] = (),
        try_pieces: Callable[[StepBatches], None] = lambda pieces: None,
        keeps_together: bool = False,
        last_remedy: Remedy = lambda error: None,
    ) -> Iterator[tuple[StepBatches, T]]:
        """Run `work` on a step's batches, with retries, and yield (batches, result of `work`).

        That is one pair for all of `data`, unless memory has run out. The batches are then split,
        and there is a pair for each piece.

        Args:
            number: The step's number, which seeds a collate function that has to be run again.
            try_pieces: Called with the split batches, to test that the loss allows splitting.
            keeps_together: Whether `work` gets all pieces at once. If not, only one piece's
                outputs are in memory at a time.
            last_remedy: Gets an error that nothing else could avoid, and may prepare a retry.
        """
        pending = deque([data])
        while pending:
            whole, memory_format = pending.popleft(), self._model.memory_format
            memory = functools.partial(self.split.remedy, whole, countings)
            with self._engine.apart():
                for attempt in self.attempts([memory], [self._allow_gradients, last_remedy]):
                    with attempt:
                        pieces = self.split.cut(whole, countings, number)
                        if pieces is not whole:
                            try_pieces(pieces)
                            pieces = whole if self.split.is_refused(whole, countings) else pieces
                        is_apart = pieces is not whole and not keeps_together
                        first, *rest = one_by_one(pieces) if is_apart else [pieces]
                        with memory_format.watched(), self._gradients():
                            result = work(first)
            memory_format.is_checked |= bool(first.batches)
            pending.extendleft(reversed(rest))
            yield first, result

    def attempts(self, first: Sequence[Remedy], last: Sequence[Remedy] = ()) -> Attempts:
        """Return a retry loop that restores the user's state before each retry.

        After an error it tries the fixes in `first`, then turning off channels-last, then casting
        without autocast, and then the fixes in `last`.
        """
        common = self._model.memory_format.remedy, self._model.precision.remedy
        return Attempts([*first, *common, *last], self._state.snapshot().put_back)

    def _gradients(self) -> contextlib.AbstractContextManager[object]:
        return torch.enable_grad() if self._with_gradients else contextlib.nullcontext()

    def _allow_gradients(self, error: Exception) -> Applied | None:
        """Turn gradients on if the loss failed for lack of them, as a gradient penalty does."""
        if self._with_gradients or not _NEEDS_GRADIENTS.search(str(error)):
            return None
        self._with_gradients = True
        return Applied(self._announce, functools.partial(setattr, self, "_with_gradients", False))

    def _announce(self) -> None:
        if self._engine.ranks.rank == 0:
            logger.info(
                "Evaluations run with gradients on, since the loss takes a gradient itself."
            )
