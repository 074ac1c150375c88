"""Lines that stay at the bottom of a terminal while other output scrolls above them."""

import os
import sys
from typing import TextIO

from rich.console import Console, RenderableType

# VT100 control sequences. Setting the scrolling region moves the cursor, so it is saved first.
_SAVE_CURSOR, _RESTORE_CURSOR = "\x1b7", "\x1b8"
_DOWN, _UP = "\x1bD", "\x1b[A"  # Both keep the column, and moving down scrolls if it must.
_SCROLL_WHOLE_SCREEN = f"{_SAVE_CURSOR}\x1b[r{_RESTORE_CURSOR}"
_ERASE_LINES_BELOW = f"{_DOWN}\x1b[2K\x1b[J{_UP}"


class Footer:
    """The last rows of the terminal on standard output, kept outside its scrolling region.

    The terminal itself keeps other output off those rows. So nothing has to intercept `sys.stdout`
    or `sys.stderr`, and what C libraries, subprocesses and other ranks print stays whole too.
    """

    def __init__(self) -> None:
        self._stream: TextIO | None = None

    @property
    def is_shown(self) -> bool:
        """Whether a footer is on the screen."""
        return self._stream is not None

    def show(self, content: RenderableType) -> bool:
        """Draw `content` in place of the last footer. Return False if no terminal can hold it."""
        stream = sys.stdout
        try:
            columns, rows = os.get_terminal_size(stream.fileno()) if stream.isatty() else (0, 0)
        except (AttributeError, OSError, ValueError):  # The stream is not a real file.
            return False
        console = Console(file=stream, width=columns, height=rows)
        if not (columns and console.is_interactive) or console.legacy_windows:
            return False
        with console.capture() as captured:
            console.print(content)
        lines = captured.get().splitlines()
        free_rows = rows - len(lines)
        if free_rows < 2:  # A scrolling region needs two rows.
            self.remove()
            return False
        # Each drawing starts from a plain screen, because the window may have been resized.
        make_room = _DOWN * len(lines) + _UP * len(lines)
        text = "".join(f"\x1b[{row};1H{line}" for row, line in enumerate(lines, free_rows + 1))
        drawing = f"{_SAVE_CURSOR}\x1b[1;{free_rows}r{text}{_RESTORE_CURSOR}"
        self._stream = stream
        self._write(_SCROLL_WHOLE_SCREEN + _ERASE_LINES_BELOW + make_room + drawing)
        return True

    def remove(self) -> None:
        """Erase the footer, and let the whole screen scroll again."""
        try:
            self._write(_SCROLL_WHOLE_SCREEN + _ERASE_LINES_BELOW)
        finally:
            self._stream = None

    def _write(self, text: str) -> None:
        if self._stream is not None:
            print(text, end="", file=self._stream, flush=True)
