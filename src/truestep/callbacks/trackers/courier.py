"""The thread that takes a backlog to the sender's process, and tries again while that fails."""

import contextlib
import json
import logging
import math
import os
import subprocess
import sys
import threading
import time
from typing import Any

from truestep._support.credentials import without_secrets
from truestep.callbacks.reporter import printable
from truestep.callbacks.trackers.backlog import Backlog

logger = logging.getLogger("truestep")

SEND_SECONDS = 1.0
LONGEST_PAUSE_SECONDS = 60.0
ANSWER_SECONDS = 20.0
"""How long an answer may take before the end of training stops waiting for it."""
SLOW_ANSWER_SECONDS = 60.0
"""The same for importing the client, and for closing the run, which uploads what it buffered."""
ENTRIES_AT_ONCE = 200


class _Failure(Exception):
    """The tracker did not take a request."""


class Courier:
    """Serves one call of `train`. It never raises: a tracker's faults are logged.

    Args:
        title: The tracker's name in messages.
        opening: What `sender.py` needs to open the run.
        first_step: The step that training goes on from.
    """

    def __init__(
        self, title: str, opening: dict[str, Any], backlog: Backlog, first_step: int
    ) -> None:
        self._title, self._opening, self._backlog = title, opening, backlog
        self._first_step = first_step
        self._ending: str | None = None
        self._wake = threading.Event()
        self._answer_due = math.inf
        self._is_failing = self._is_closed = False
        self._sender_is_ready = self._sender_has_ended = False
        # Started here, since a loader's workers, forked meanwhile, would hold `Popen` up.
        self._start_sender()
        self._thread = threading.Thread(target=self._run, name=title, daemon=True)
        self._thread.start()

    def close(self, ending: str) -> None:
        """Send what is left, and mark the run "finished", "killed" or "failed".

        A finished run waits for as long as the tracker answers. Any other has a checkpoint to go
        on from, and may have little time.
        """
        self._ending = ending
        self._wake.set()
        limit = math.inf if ending == "finished" else time.monotonic() + ANSWER_SECONDS
        try:
            while self._thread.is_alive() and time.monotonic() < min(self._answer_due, limit):
                self._thread.join(0.05)
        finally:
            is_silent, self._is_closed = self._thread.is_alive(), True
            self._stop_sender()
        if missing := len(self._backlog) + self._backlog.dropped:
            cause = "is not answering, and " if is_silent else ""
            logger.warning("%s %shas not received %d steps.", self._title, cause, missing)
        elif is_silent:
            logger.warning("%s is not answering, and may lack the last steps.", self._title)

    def _run(self) -> None:
        pause, is_open, last_tries = SEND_SECONDS, False, 2
        while not self._is_closed:
            ending, lines = self._ending, self._backlog.oldest(ENTRIES_AT_ONCE)
            try:
                if lines or not is_open:
                    self._send(lines)
                    is_open = True
                if ending and not self._backlog:
                    self._ask(json.dumps({"ending": ending}), SLOW_ANSWER_SECONDS)
                    return
            except _Failure as failure:
                if not (self._is_failing or self._is_closed):
                    self._warn(
                        f"Logging to {self._title} has failed, and training goes on", failure
                    )
                if self._backlog.take_back():  # A client that buffers has lost them, and its run.
                    self._stop_sender()
                last_tries -= ending is not None
                if not last_tries:
                    return
                is_open = False
                pause = min(2 * pause, LONGEST_PAUSE_SECONDS) if self._is_failing else SEND_SECONDS
                self._is_failing = True
            else:
                pause = 0 if len(lines) == ENTRIES_AT_ONCE else SEND_SECONDS
            self._wake.wait(pause)

    def _send(self, lines: list[str]) -> None:
        if self._sender_has_ended and not self._is_closed:
            self._answer_due = time.monotonic() + ANSWER_SECONDS
            self._start_sender()
        if not self._sender_is_ready:
            self._ask(json.dumps(self._opening), SLOW_ANSWER_SECONDS)
            self._sender_is_ready = True
        answer = self._ask(f'{{"entries": [{",".join(lines)}]}}', ANSWER_SECONDS)
        self._backlog.mark_sent(lines)
        if "place" in answer:
            logger.info("%s run: %s", self._title, _for_the_log(answer["place"]))
            if answer["last_step"] > self._first_step:
                logger.info("It keeps the steps that it has, up to %d.", answer["last_step"])
        elif self._is_failing:
            logger.info("Logging to %s works again.", self._title)
        if answer.get("refusal"):
            self._warn(f"{self._title} does not take images", answer["refusal"])
        self._is_failing = False

    def _ask(self, request: str, seconds: float) -> dict[str, Any]:
        sender: Any = self._sender
        self._answer_due = time.monotonic() + seconds
        try:
            print(request, file=sender.stdin, flush=True)
            answer = json.loads(sender.stdout.readline())
        except (OSError, ValueError):
            status = sender.wait()
            self._stop_sender()
            raise _Failure(f"its client's process has ended with status {status}") from None
        finally:
            self._answer_due = math.inf
        if "error" in answer:
            raise _Failure(answer["error"])
        return answer

    def _start_sender(self) -> None:
        self._sender_is_ready = self._sender_has_ended = False
        self._sender = subprocess.Popen(
            [sys.executable, "-P", "-m", "truestep.callbacks.trackers.sender", str(os.getpid())],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,  # The clients' own messages may hold credentials.
            text=True,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, map(str, sys.path)))},
            start_new_session=True,
        )

    def _stop_sender(self) -> None:
        self._sender_has_ended = True
        self._sender.kill()
        with contextlib.suppress(OSError), self._sender:  # which closes the pipes, and waits
            pass

    def _warn(self, what: str, cause: object) -> None:
        logger.warning("%s: %s", what, _for_the_log(str(cause))[:400])


def _for_the_log(text: str) -> str:
    return printable(" ".join(without_secrets(text).split()))
