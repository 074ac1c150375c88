"""The retry loop that steps and evaluations share."""

import gc
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple


class Applied(NamedTuple):
    """A change made to avoid an error, such as smaller batches, whose retry has not finished yet.

    Attributes:
        announce: Tells the user what was changed. It is called once the retry has succeeded.
        take_back: Reverts the change. It is called if the work fails in the end.
    """

    announce: Callable[[], Any]
    take_back: Callable[[], Any]


Remedy = Callable[[Exception], Applied | None]
"""A function that changes something to avoid an error, or returns None if it can't help."""


class Attempts:
    """A retry loop, used as `for attempt in Attempts(...): with attempt: work()`.

    A remedy is a function that gets the exception and changes something to avoid it, such as the
    batch size, or returns None if it can't help. After an exception, the first remedy that helps is
    used and `work` runs again. If none does, all changes so far are reverted and the exception
    propagates.

    Args:
        remedies: The remedies to ask, in order.
        undo: Restores what a failed attempt has changed. It is called only before a retry.
        may_retry: Returns whether the failed attempt can still be undone.
    """

    def __init__(
        self,
        remedies: Sequence[Remedy],
        undo: Callable[[], Any],
        may_retry: Callable[[], bool] = lambda: True,
    ) -> None:
        self._remedies, self._undo, self._may_retry = remedies, undo, may_retry
        self._applied: list[Applied] = []
        self._has_succeeded = False

    def __iter__(self) -> Iterator["Attempts"]:
        yield self
        while not self._has_succeeded:
            gc.collect()  # Frees the failed pass's tensors, which its traceback held until now.
            yield self

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> bool:
        if error is None:
            self._has_succeeded = True
            for applied in self._applied:
                applied.announce()
            return False
        is_retried = False
        try:
            is_retried = isinstance(error, Exception) and self._may_retry() and self._remedy(error)
        finally:
            for applied in () if is_retried else reversed(self._applied):
                applied.take_back()
        return is_retried

    def _remedy(self, error: Exception) -> bool:
        for remedy in self._remedies:
            if (applied := remedy(error)) is not None:
                self._applied.append(applied)
                self._undo()
                return True
        return False
