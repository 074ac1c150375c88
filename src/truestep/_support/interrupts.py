"""Delays Ctrl-C while state is half changed."""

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
    """A context manager that delays the `KeyboardInterrupt` of a Ctrl-C until its block ends.

    The installed SIGINT handler is still called at once. Only the exception that it raises is
    delayed.

    Attributes:
        is_delaying: If false, Ctrl-C acts at once, unless it arrives while some context manager is
            being entered or exited.
        max_delayed_presses: How many presses are delayed. The next press acts at once, so that the
            user can end a block that hangs.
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
            if not (
                self._is_inside and (is_delayed or (is_first and _is_entering_or_exiting(frame)))
            ):
                self._waiting = None
                raise
            self._waiting = interrupt


def _is_entering_or_exiting(frame: FrameType | None) -> bool:
    """Return whether the stack at `frame` is inside a context manager's entry or exit."""
    names = {caller.f_code.co_name for caller, _ in traceback.walk_stack(frame)}
    return not names.isdisjoint(("__enter__", "__exit__", "enter_context"))


def restore_uninterrupted(work: Callable[[], None]) -> None:
    """Call `work`, which restores some state, with Ctrl-C delayed until it is done.

    If `work` raises, for example for lack of memory, it is called once more so that the state is
    still restored, and the error is then raised.
    """
    with DelayedInterrupt():
        try:
            work()
        except Exception:
            work()
            raise


@contextlib.contextmanager
def uninterrupted_enter_exit(manager: contextlib.AbstractContextManager[T]) -> Iterator[T]:
    """Wrap a context manager so that Ctrl-C is delayed during its entry and its exit.

    In the body of the block, Ctrl-C acts at once.
    """
    with contextlib.ExitStack() as leaving, contextlib.ExitStack() as inner:
        with DelayedInterrupt():
            value = inner.enter_context(manager)
        try:
            yield value
        finally:
            leaving.enter_context(DelayedInterrupt())
