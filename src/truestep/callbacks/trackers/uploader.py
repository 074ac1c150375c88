"""The thread that passes queued log entries to the sender process, and retries after failures."""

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
from truestep.callbacks.trackers.entry_queue import EntryQueue

logger = logging.getLogger("truestep")

SEND_SECONDS = 1.0
LONGEST_PAUSE_SECONDS = 60.0
ANSWER_SECONDS = 20.0
"""At the end of training, how long to wait for the sender process to answer a request."""
SLOW_ANSWER_SECONDS = 60.0
"""That limit for the slow requests: importing the client, and closing the run."""
ENTRIES_AT_ONCE = 200


class _Failure(Exception):
    """Raised when the tracker or the sender process fails to carry out a request."""


class Uploader:
    """A background thread that sends queued entries to a tracker during one call of `train`.

    It starts the sender process, and restarts it if it dies. A tracker's failures are logged and
    retried, never raised.

    Args:
        title: The tracker's name in messages.
        open_request: The first request to the sender process, which says how to open the run.
    """

    def __init__(self, title: str, open_request: dict[str, Any], entries: EntryQueue) -> None:
        self._title, self._open_request, self._entries = title, open_request, entries
        self._ending: dict[str, Any] | None = None
        self._wake = threading.Event()
        self._answer_deadline = math.inf
        self._is_failing = self._is_closed = False
        self._sender_is_ready = self._sender_has_ended = False
        # Not started on the thread: a dataloader worker forked during `Popen` would block it.
        self._start_sender()
        self._thread = threading.Thread(target=self._run, name=title, daemon=True)
        self._thread.start()

    def close(self, ending: str, step: int) -> None:
        """Send the remaining entries, and mark the run as "finished", "killed" or "failed".

        For a finished run, this waits for as long as the tracker keeps answering. Otherwise it
        waits at most `ANSWER_SECONDS`: the process may be killed soon, and a resume sends the rest.
        `step` is the last step that was completed.
        """
        self._ending = {"ending": ending, "step": step}
        self._wake.set()
        limit = math.inf if ending == "finished" else time.monotonic() + ANSWER_SECONDS
        try:
            while self._thread.is_alive() and time.monotonic() < min(self._answer_deadline, limit):
                self._thread.join(0.05)
        finally:
            is_silent, self._is_closed = self._thread.is_alive(), True
            self._stop_sender()
        if missing := len(self._entries) + self._entries.dropped:
            cause = "is not answering, and " if is_silent else ""
            logger.warning("%s %shas not received %d steps.", self._title, cause, missing)
        elif is_silent:
            logger.warning("%s is not answering, and may lack the last steps.", self._title)

    def _run(self) -> None:
        """Send batches of entries until the run is closed, with growing pauses after failures."""
        pause, is_open, last_tries = SEND_SECONDS, False, 2
        while not self._is_closed:
            ending, lines = self._ending, self._entries.oldest(ENTRIES_AT_ONCE)
            try:
                if lines or not is_open:
                    self._send(lines)
                    is_open = True
                if ending and not self._entries:
                    self._announce(self._request(json.dumps(ending), SLOW_ANSWER_SECONDS))
                    return
            except _Failure as failure:
                if not (self._is_failing or self._is_closed):
                    self._warn(
                        f"Logging to {self._title} has failed, and training goes on", failure
                    )
                if (
                    self._entries.requeue_unconfirmed()
                ):  # Lines that a client had buffered are lost.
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
        """Send `lines` to the tracker, first starting the sender and opening the run if need be."""
        if self._sender_has_ended and not self._is_closed:
            self._answer_deadline = time.monotonic() + ANSWER_SECONDS
            self._start_sender()
        if not self._sender_is_ready:
            self._request(json.dumps(self._open_request), SLOW_ANSWER_SECONDS)
            self._sender_is_ready = True
        answer = self._request(f'{{"entries": [{",".join(lines)}]}}', ANSWER_SECONDS)
        self._entries.mark_sent(lines)
        self._announce(answer)
        if self._is_failing and "location" not in answer:
            logger.info("Logging to %s works again.", self._title)
        if answer.get("refusal"):
            self._warn(f"{self._title} does not take images", answer["refusal"])
        self._is_failing = False

    def _announce(self, answer: dict[str, Any]) -> None:
        """Log the run's URL or folder, and any abandoned steps, if the sender reports them."""
        if "cut_after" in answer:
            logger.info(
                "Training has abandoned the steps after %d that %s holds. They stay in the earlier "
                "run, and a copy without them goes on.",
                answer["cut_after"],
                self._title,
            )
        if "location" in answer:
            logger.info("%s run: %s", self._title, _for_the_log(answer["location"]))

    def _request(self, request: str, seconds: float) -> dict[str, Any]:
        """Send one line of JSON to the sender process, and return its answer or raise `_Failure`.

        `seconds` is how long `close` may wait for this answer. The call itself has no timeout.
        """
        sender: Any = self._sender
        self._answer_deadline = time.monotonic() + seconds
        try:
            print(request, file=sender.stdin, flush=True)
            answer = json.loads(sender.stdout.readline())
        except (OSError, ValueError):
            status = sender.wait()
            self._stop_sender()
            raise _Failure(f"its client's process has ended with status {status}") from None
        finally:
            self._answer_deadline = math.inf
        if "error" in answer:
            raise _Failure(answer["error"])
        return answer

    def _start_sender(self) -> None:
        self._sender_is_ready = self._sender_has_ended = False
        self._sender = subprocess.Popen(
            [sys.executable, "-P", "-m", "truestep.callbacks.trackers.sender", str(os.getpid())],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,  # A client's messages may hold credentials.
            text=True,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, map(str, sys.path)))},
            start_new_session=True,
        )

    def _stop_sender(self) -> None:
        self._sender_has_ended = True
        self._sender.kill()
        with contextlib.suppress(OSError), self._sender:  # Closes the pipes, and waits.
            pass

    def _warn(self, what: str, cause: object) -> None:
        logger.warning("%s: %s", what, _for_the_log(str(cause))[:400])


def _for_the_log(text: str) -> str:
    """Return `text` on one line, without secrets or control characters."""
    return printable(" ".join(without_secrets(text).split()))
