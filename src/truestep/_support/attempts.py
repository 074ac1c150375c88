"""The one loop that tries work again after a failure."""

import gc
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple


class Applied(NamedTuple):
    """A remedy that is being tried.

    Attributes:
        announce: Says what was done. It is called once the work has succeeded.
        take_back: Called if the work fails after all.
    """

    announce: Callable[[], Any]
    take_back: Callable[[], Any]


Remedy = Callable[[Exception], Applied | None]
"""Changes something so that the error may not come again, or gives None if it can't help."""


class Attempts:
    """`for attempt in Attempts(...): with attempt: work()` runs `work` until it succeeds.

    After a failure the remedies are asked in order. If none helps, the error comes through.

    Args:
        undo: Puts back what a failed attempt has changed. It is called only before a retry.
        may_retry: Whether the failed attempt can still be undone.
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
            gc.collect()  # Only here has the error let go of the failed pass's tensors.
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
