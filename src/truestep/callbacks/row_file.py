"""A JSON Lines log that holds each step exactly once, across kills and resumes."""

import json
import math
import mmap
import os
import re
import time
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO, Literal

from truestep.callbacks.earlier_logs import copy_rows_aside, refuse_parents_log
from truestep.errors import InputError

Row = dict[str, Any]
Start = Literal["new", "restored", "resumed", "branch"]

FLUSH_SECONDS = 1.0
_ROW_PREFIX = b'{"event":'
_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False, default=str).encode


class RowFile:
    """A JSON Lines file whose rows each have an `event` and a `step`, in order of steps.

    Opening the file at `step` cuts off what a killed run wrote after that step, since the resumed
    run will write it again. Opening it at step 0, or for a branch (a new run from another's
    checkpoint), empties it. That step's rows marked "provisional", from an evaluation that ran only
    because `train` ended there, are cut off when the next row is written.

    Args:
        start: How the run has come to `step`. Unless it has resumed, the rows that are cut off will
            not be written again, so the file is first copied aside. If the trainer has gone back to
            `step`, the file stays as it is until the trainer takes a step.
        own_folder: A branch's folder, in which a log can't be its parent's.
    """

    def __init__(
        self, path: Path, step: int, start: Start = "resumed", own_folder: Path | None = None
    ) -> None:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file: BinaryIO = path.open("a+b")
        except OSError as error:
            raise InputError(
                f"Can't write the log {str(path)!r}: {error.strerror}. Choose another path."
            ) from error
        self._path, self._step = path, step
        self._events_of_step: Counter[tuple[str, Any]] = Counter()
        self._flushed_at = time.monotonic()
        self._provisional_from: int | None = None
        self._later_rows_from: int | None = None
        self._waiting: list[tuple[str, Row]] = []
        try:
            self._cut(path, start, own_folder)
        except BaseException:
            self._file.close()
            raise

    def _cut(self, path: Path, start: Start, own_folder: Path | None) -> None:
        self._file.seek(0)
        first_line = self._file.readline(2**20)
        if not _ROW_PREFIX.startswith(first_line[: len(_ROW_PREFIX)]):
            raise InputError(
                f"{str(path)!r} exists and is not a truestep log. Move it, or choose another path."
            )
        if start == "branch" and (match := re.search(rb'"step":(\d+)', first_line)):
            refuse_parents_log(path, int(match[1]), self._step, own_folder)
        size = self._file.seek(0, os.SEEK_END)
        kept = self._find_end_of_step(size) if size and self._step and start != "branch" else 0
        if kept < size and self._step and start in ("new", "restored"):
            self._later_rows_from = kept
        elif kept < size:
            if start != "resumed" or not self._step:
                copy_rows_aside(path)
            self._file.truncate(kept)

    def _find_end_of_step(self, size: int) -> int:
        """Return the byte offset after the last whole row up to the step at which the run resumes.

        It also records which events that step already has, and where its provisional rows begin.
        The search runs backwards from the end, so its cost doesn't grow with the rows that stay.
        """
        kept = 0
        with mmap.mmap(self._file.fileno(), size, access=mmap.ACCESS_READ) as text:
            end = text.rfind(b"\n") + 1
            while end:
                start = text.rfind(b"\n", 0, end - 1) + 1
                try:
                    row = json.loads(text[start:end])
                    event, step = (row["event"], row.get("name")), int(row["step"])
                    is_provisional = "provisional" in row
                except (ValueError, KeyError, TypeError, AttributeError):
                    event, step = ("", None), self._step + 1
                if step <= self._step:
                    kept = kept or end
                    if step < self._step:
                        break
                    if is_provisional:
                        self._provisional_from, self._events_of_step = start, Counter()
                    else:
                        self._events_of_step[event] += 1
                end = start
        return kept

    def holds(self, event: str, row: Row) -> bool:
        """Return whether `row` is of the step at which the run resumed, and is in the file already.

        A checkpoint may be saved before its step's evaluation and epoch rows are written. The
        resumed run then repeats that work, and must not log it twice. Each row that was in the file
        answers one call, since a step may have several evaluations.
        """
        if row["step"] != self._step:
            return False
        self._events_of_step[key := (event, row.get("name"))] -= 1
        return self._events_of_step[key] >= 0

    def write(self, event: str, row: Row) -> None:
        """Append a row. Step rows are flushed about once a second, and other rows at once."""
        if self._later_rows_from is not None:
            if event != "step":
                self._waiting.append((event, row))
                return
            copy_rows_aside(self._path)
            self._file.truncate(self._later_rows_from)
            self._later_rows_from = None
            for waiting in self._waiting:
                self.write(*waiting)
        if self._provisional_from is not None:
            self._file.truncate(self._provisional_from)
            self._provisional_from = None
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
        """Flush and fsync the file, so that its rows are as durable as the next checkpoint."""
        self._file.flush()
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()


def _strict(value: Any) -> Any:
    """Return `value` as strict JSON allows it: None for NaN and infinity, and text for keys."""
    if isinstance(value, Mapping):
        return {str(key): _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
