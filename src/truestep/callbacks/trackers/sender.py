"""The sender process, which calls a tracker's client on behalf of the training process.

In the training process, a client would draw from the seeded generators (MLflow's does, between
retries), replace standard output, and delay the exit while its server is down.

Each request is a line of JSON on standard input, answered by a line on standard output. The first
request names a `TrackedRun` class and its arguments. Batches of entries follow, and the last
request ends the run.
"""

import contextlib
import json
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
        last_step: The last step that the run held when it was opened, or -1.
    """

    location: str
    last_step: int

    def add(self, entries: list[Entry]) -> str | None:
        """Log the entries. If the tracker refused their images, return the reason."""

    def end(self, ending: str) -> None:
        """Close the run, and mark it as "finished", "killed" or "failed"."""


class _Session:
    """A wrapper that opens a `TrackedRun` on first use, and skips the steps that it already has."""

    def __init__(self, kind: str, **arguments: Any) -> None:
        self._kind, self._arguments = pkgutil.resolve_name(kind), arguments
        self._run: TrackedRun | None = None
        self._is_announced = self._has_refused = False

    def add(self, entries: list[Entry]) -> dict[str, Any]:
        run = self._run = self._run or self._kind(**self._arguments)
        new = [entry for entry in entries if entry["step"] > run.last_step]
        answer: dict[str, Any] = {}
        if new and (refusal := run.add(new)) and not self._has_refused:
            answer["refusal"], self._has_refused = refusal, True
        if not self._is_announced:
            answer |= {"location": run.location, "last_step": run.last_step}
            self._is_announced = True
        return answer

    def end(self, ending: str) -> None:
        if self._run is not None:
            self._run.end(ending)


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
                session.end(request["ending"])
        except Exception as error:
            answer = {"error": describe(error)}
        with contextlib.suppress(BrokenPipeError):
            os.write(answers, f"{json.dumps(answer)}\n".encode())
        if "ending" in request:
            os._exit(0)  # Nothing is left to do, whatever threads the client has running.


if __name__ == "__main__":
    main()
