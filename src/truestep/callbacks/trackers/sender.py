"""The sender process, which calls a tracker's client on behalf of the training process.

In the training process, a client would draw from the seeded generators (MLflow's does, between
retries), replace standard output, and delay the exit while its server is down.

Each request is a line of JSON on standard input, answered by a line on standard output. The first
request names a `TrackedRun` class and its arguments. Batches of entries follow, and the last
request ends the run.
"""

import contextlib
import importlib.util
import json
import math
import os
import pkgutil
import queue
import re
import signal
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any, Protocol, TypedDict

ORPHAN_SECONDS = 30
"""How long this process may take to close the run after the training process has died."""
COMPARED = ("train/loss", "train/lr")
"""The values that tell whether a step that is done again is the same step."""


class Entry(TypedDict):
    """The values and images logged at one step.

    `time` is in Unix seconds, and each image is a PNG file in base64.
    """

    step: int
    time: float
    values: dict[str, float]
    images: dict[str, str]


class TrackedRun(Protocol):
    """The interface to one run in a tracker. Its constructor finds or creates the run by `key`.

    Attributes:
        location: The run's URL or folder, to show to the user.
        last_step: The last step that the run held when it was opened, or -1. `cut_after` resets it.
    """

    location: str
    last_step: int

    def add(self, entries: list[Entry]) -> str | None:
        """Log the entries. If the tracker refused their images, return the reason."""

    def history(self, name: str) -> dict[int, float]:
        """Return the values that the run holds under `name`, by step."""

    def cut_after(self, step: int) -> None:
        """Switch to a new run with a copy of this run's values up to `step`.

        Trackers can't delete steps, so the old run keeps them all, and is marked as abandoned. A
        resume finds the new run.
        """

    def end(self, ending: str) -> None:
        """Close the run, and mark it as "finished", "killed" or "failed"."""


class _Session:
    """A wrapper that opens a `TrackedRun` on first use, and gives it each step once.

    A step that the run held before is skipped if its loss and rate are the same. If they differ, or
    if this session has sent the step already, training has gone back to a checkpoint. Logging then
    goes on in a copy of the run that ends before that step.

    Args:
        first_step: The number of steps that were done before this call of `train`.
    """

    def __init__(self, kind: str, first_step: int, **arguments: Any) -> None:
        self._kind, self._arguments = pkgutil.resolve_name(kind), arguments
        self._first_step, self._last_added = first_step, -1
        self._run: TrackedRun | None = None
        self._held: dict[str, dict[int, float]] = {}
        self._news: dict[str, Any] = {}
        self._has_refused = False

    def add(self, entries: list[Entry]) -> dict[str, Any]:
        if self._run is None:
            self._run = self._kind(**self._arguments)
            self._news["location"] = self._run.location
        run, last_added = self._run, self._last_added
        new: list[Entry] = []
        for entry in entries:
            step, is_step = entry["step"], COMPARED[0] in entry["values"]
            if is_step and (step <= last_added or self._differs(run, entry)):
                self._add_new(run, new)
                self._cut(run, step - 1)
                new = []
            if step > run.last_step:
                new.append(entry)
                last_added = step if is_step else last_added
        self._add_new(run, new)
        self._last_added = last_added  # Only now, since a batch that fails is sent again.
        return self._take_news()

    def end(self, ending: str, step: int | None = None) -> dict[str, Any]:
        """Close the run as "finished", "killed" or "failed". `step` is the last step trained.

        If training has finished before the run's last logged step, the later steps are from an
        abandoned attempt, so the run is first replaced by a copy without them.
        """
        if (run := self._run) is not None:
            if ending == "finished" and step and self._first_step < step < run.last_step:
                self._cut(run, step)
            run.end(ending)
        return self._take_news()

    def _differs(self, run: TrackedRun, entry: Entry) -> bool:
        """Return whether a step that this `train` repeats has another loss or rate in `run`."""
        if not self._first_step < entry["step"] <= run.last_step:
            return False
        self._held = self._held or {name: run.history(name) for name in COMPARED}
        for name, held in self._held.items():
            ours, theirs = entry["values"].get(name), held.get(entry["step"])
            if ours is not None and theirs is not None and not _is_same(ours, theirs):
                return True
        return False

    def _add_new(self, run: TrackedRun, entries: list[Entry]) -> None:
        if entries and (refusal := run.add(entries)) and not self._has_refused:
            self._news["refusal"], self._has_refused = refusal, True

    def _cut(self, run: TrackedRun, step: int) -> None:
        run.cut_after(step)
        self._last_added = -1
        self._news |= {"location": run.location, "cut_after": step}

    def _take_news(self) -> dict[str, Any]:
        news, self._news = self._news, {}
        return news


def _is_same(ours: float, theirs: float) -> bool:
    """Compare two logged values. A tracker's database may store infinity as the largest float."""
    if not math.isfinite(ours):
        return not abs(theirs) < sys.float_info.max
    return math.isclose(ours, theirs, rel_tol=1e-7)


def has_database_client() -> bool:
    """Return whether MLflow can use a database. Our extra installs only its light client."""
    return all(map(importlib.util.find_spec, ("sqlalchemy", "alembic")))


def describe(error: BaseException) -> str:
    """Return a short description of a tracker client's error.

    Clients wrap a network error in several layers, which are reduced to the address and the cause.
    """
    cause = error
    while deeper := cause.__cause__ or cause.__context__:
        cause = deeper
    address = re.search(r"https?://[^/\s]+", str(error))
    if address and isinstance(cause, OSError) and cause.strerror:
        return f"{address[0]}: {cause.strerror}."
    return f"{type(error).__name__}: {error}"


def _requests() -> Iterator[dict[str, Any]]:
    """Yield the training process's requests, and a final "killed" ending if that process dies."""
    waiting: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()

    def read() -> None:
        with contextlib.suppress(ValueError):  # A kill may cut the last line short.
            for line in sys.stdin:
                waiting.put(json.loads(line))

    def watch(parent: int) -> None:
        while os.getppid() == parent:  # The pipe stays open while a loader's worker lives.
            time.sleep(0.2)
        signal.alarm(ORPHAN_SECONDS)
        waiting.put({"ending": "killed"})

    threading.Thread(target=read, daemon=True).start()
    threading.Thread(target=watch, args=(int(sys.argv[1]),), daemon=True).start()
    while True:
        yield waiting.get()


def main() -> None:
    for number in (signal.SIGTERM, signal.SIGUSR1):  # A scheduler signals all of a job's processes.
        signal.signal(number, signal.SIG_IGN)
    answers = os.dup(1)
    os.dup2(2, 1)
    session = None
    for request in _requests():
        answer: dict[str, Any] = {}
        try:
            if "kind" in request:
                session = _Session(**request)
            elif session and "entries" in request:
                answer = session.add(request["entries"])
            elif session:
                answer = session.end(**request)
        except Exception as error:
            answer = {"error": describe(error)}
        with contextlib.suppress(BrokenPipeError):
            os.write(answers, f"{json.dumps(answer)}\n".encode())
        if "ending" in request:
            os._exit(0)  # Nothing is left to do, whatever threads the client has running.


if __name__ == "__main__":
    main()
