"""A JSON Lines file that follows a run through kills and resumes."""

import json
import math
import mmap
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

from truestep.errors import InputError

Row = dict[str, Any]

FLUSH_SECONDS = 1.0
_OPENING = b'{"event":'
_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False, default=str).encode


class RowFile:
    """Rows that each begin with an `event` and a `step`, the steps never falling.

    Opening the file at `step` cuts off what a killed run wrote after that step, since the resumed
    run will write it again. Nothing else is touched until the first `write`.
    """

    def __init__(self, path: Path, step: int) -> None:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file: BinaryIO = path.open("a+b")
        except OSError as error:
            raise InputError(
                f"Can't write the log {str(path)!r}: {error.strerror}. Choose another path."
            ) from error
        self._file.seek(0)
        if not _OPENING.startswith(self._file.read(len(_OPENING))):
            self._file.close()
            raise InputError(
                f"{str(path)!r} exists and is not a truestep log. Move it, or choose another path."
            )
        self._step = step
        self._held: set[tuple[str, Any]] = set()
        self._flushed_at = time.monotonic()
        size = self._file.seek(0, os.SEEK_END)
        kept = self._find_end_of_step(size) if size and step else 0
        if kept < size:
            self._file.truncate(kept)

    def _find_end_of_step(self, size: int) -> int:
        """Walk back from the end, so that a resume costs nothing for the steps that stay."""
        kept = 0
        with mmap.mmap(self._file.fileno(), size, access=mmap.ACCESS_READ) as text:
            end = text.rfind(b"\n") + 1
            while end:
                start = text.rfind(b"\n", 0, end - 1) + 1
                try:
                    row = json.loads(text[start:end])
                    event, step = (row["event"], row.get("name")), int(row["step"])
                except (ValueError, KeyError, TypeError, AttributeError):
                    event, step = ("", None), self._step + 1
                if step <= self._step:
                    kept = kept or end
                    if step < self._step:
                        break
                    self._held.add(event)
                end = start
        return kept

    def holds(self, event: str, row: Row) -> bool:
        """Whether a run that was killed had already written this row.

        A checkpoint made during an evaluation comes before that step's last rows.
        """
        return row["step"] == self._step and (event, row.get("name")) in self._held

    def write(self, event: str, row: Row) -> None:
        row = {"event": event, **row}
        try:
            line = _encode(row)
        except (ValueError, TypeError):
            line = _encode(_strict(row))
        self._file.write(f"{line}\n".encode())
        now = time.monotonic()
        if event != "step" or now - self._flushed_at > FLUSH_SECONDS:
            self._file.flush()
            self._flushed_at = now

    def sync(self) -> None:
        """Make the rows as durable as the checkpoint that is about to count on them."""
        self._file.flush()
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()


def _strict(value: Any) -> Any:
    """JSON has no NaN or infinity, which become null, and only text for keys."""
    if isinstance(value, Mapping):
        return {str(key): _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
