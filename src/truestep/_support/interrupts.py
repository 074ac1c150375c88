"""Keeping Ctrl-C out of the moments at which state is half changed."""

import _signal  # type: ignore[import-not-found]  # `signal` wraps it at ten times the cost.
import contextlib
import signal
import threading
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, TypeVar

T = TypeVar("T")

_SIGINT = int(signal.SIGINT)


class DelayedInterrupt:
    """A block in which what the handler of Ctrl-C raises waits, to be raised at the block's end.

    The handler itself is called at once, whoever installed it.

    Attributes:
        is_delaying: If not, Ctrl-C waits only while some context manager is entered or left.
        max_delayed_presses: One more does not, so that a block which hangs can be ended.
    """

    def __init__(self, max_delayed_presses: int = 1) -> None:
        self.is_delaying, self._is_inside = True, False
        self._handler: Any = None
        self._waiting: BaseException | None = None
        self._presses, self.max_delayed_presses = 0, max_delayed_presses

    def __enter__(self) -> "DelayedInterrupt":
        # Python runs handlers only on the main thread.
        if threading.current_thread() is threading.main_thread():
            self._handler = _signal.getsignal(_SIGINT)
            if callable(self._handler):
                self._is_inside = True
                _signal.signal(_SIGINT, self)
        return self

    def __exit__(self, *error: Any) -> None:
        if self._is_inside and _signal.getsignal(_SIGINT) is self:
            _signal.signal(_SIGINT, self._handler)
        self._is_inside = False
        if self._waiting is not None:
            raise self._waiting

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self._presses += 1
        try:
            self._handler(number, frame)
        except BaseException as interrupt:
            is_delayed = self.is_delaying and self._presses <= self.max_delayed_presses
            is_first = self._waiting is None
            if not (self._is_inside and (is_delayed or (is_first and _is_switching(frame)))):
                self._waiting = None
                raise
            self._waiting = interrupt


def _is_switching(frame: FrameType | None) -> bool:
    names = {caller.f_code.co_name for caller, _ in traceback.walk_stack(frame)}
    return not names.isdisjoint(("__enter__", "__exit__", "enter_context"))


def restore_uninterrupted(work: Callable[[], None]) -> None:
    """For putting state back. If that fails, as for lack of memory, it gets a second try."""
    with DelayedInterrupt():
        try:
            work()
        except Exception:
            work()
            raise


@contextlib.contextmanager
def uninterrupted_enter_exit(manager: contextlib.AbstractContextManager[T]) -> Iterator[T]:
    """`manager`, which Ctrl-C interrupts neither as it is entered nor as it is left."""
    with contextlib.ExitStack() as leaving, contextlib.ExitStack() as inner:
        with DelayedInterrupt():
            value = inner.enter_context(manager)
        try:
            yield value
        finally:
            leaving.enter_context(DelayedInterrupt())
