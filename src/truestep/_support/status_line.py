"""A line of output that is redrawn in place, in a terminal or a notebook."""

import contextlib
import importlib
import itertools
import os
import sys
import threading
from collections.abc import Iterator
from typing import Any, TextIO


class TerminalLine:
    """A status line that is redrawn in place, on the terminal row where the cursor is.

    Only text and carriage returns are written, so a process that is killed leaves the terminal as
    it was. The text fills the whole row. Whatever anyone prints next therefore wraps to a new row,
    and nothing has to intercept `sys.stdout` or `sys.stderr`.
    """

    def __init__(self, stream: TextIO) -> None:
        self._stream, self._is_shown = stream, False
        self.is_unicode = (stream.encoding or "").lower().startswith("utf")

    @property
    def width(self) -> int:
        """The number of characters in a row."""
        try:
            columns = os.get_terminal_size(self._stream.fileno()).columns or 80
        except (AttributeError, OSError, ValueError):  # The stream is not a real file.
            columns = 80
        return columns - (os.name == "nt")  # The Windows console wraps as soon as a row is full.

    def show(self, text: str) -> None:
        self._is_shown = True
        self._write(text, end="")

    def clear(self) -> None:
        """Erase the line, so that the next output takes its row."""
        if self._is_shown:
            self._is_shown = False
            self._write("", end="\r")

    def _write(self, text: str, end: str) -> None:
        width = self.width
        print(f"\r{text[:width]:{width}}{end}", end="", file=self._stream, flush=True)


class NotebookLine:
    """A status line in a notebook: a display output that is updated in place, apart from prints."""

    width, is_unicode = 120, True

    def __init__(self) -> None:
        self._handle: Any = None

    def show(self, text: str) -> None:
        content = {"text/plain": text}
        if self._handle is None:
            display = importlib.import_module("IPython.display").display
            self._handle = display(content, raw=True, display_id=True)
        else:
            self._handle.update(content, raw=True)

    def clear(self) -> None:
        """Do nothing, since printed lines have their own place in the cell."""


def status_line() -> TerminalLine | NotebookLine | None:
    """Return a line that can be redrawn in place, or None outside a terminal or a notebook."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    if getattr(shell, "kernel", None) is not None:
        return NotebookLine()
    try:
        is_terminal = sys.stdout.isatty() and os.environ.get("TERM") != "dumb"
    except (AttributeError, ValueError):  # There is no standard output, or it is closed.
        return None
    return TerminalLine(sys.stdout) if is_terminal else None


@contextlib.contextmanager
def ticking(text: str) -> Iterator[None]:
    """Show `text` with the seconds that the block has taken, in a terminal or a notebook."""
    line, is_done = status_line(), threading.Event()
    if line is None:
        yield
        return

    def tick() -> None:
        for seconds in itertools.count(1):
            if is_done.wait(1):
                return
            line.show(f"{text}: {seconds} s")

    thread = threading.Thread(target=tick, daemon=True)
    thread.start()
    try:
        yield
    finally:
        is_done.set()
        thread.join()
        line.clear()
