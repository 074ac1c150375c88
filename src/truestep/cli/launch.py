"""`--nproc`: starting the same command on several ranks of this machine.

torchrun would kill the ranks 30 s after a signal, which is too soon for a large checkpoint, and
only recent versions let that be changed. So the ranks are started here, with the environment
variables that torchrun sets.
"""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from truestep._support import launcher
from truestep.cli.terminal import complain
from truestep.errors import InputError

MISTAKE, CRASH = "mistake", "crash"

GRACE_SECONDS = 30
"""How long the other ranks may take to end, once one has failed."""

MAX_RESTARTS = 3
"""How many times one command starts its ranks again, after a rank was killed."""

_FORWARDED_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
_STATUSES_AFTER_SAVING = {128 + number for number in _FORWARDED_SIGNALS}

_Ranks = list[subprocess.Popen[bytes]]


def pass_error_to_launcher(kind: str, message: str) -> bool:
    """Record that this rank has failed, and pass its error to the `--nproc` launcher.

    When one rank fails, the others repeat its error or lose their connection to it, so the launcher
    shows only the first error. `kind` is `MISTAKE` for a user's error, and `CRASH` for a traceback.
    Returns False if there is no such launcher, and the caller must show the error.
    """
    launcher.note_failure()
    inbox = os.environ.get(launcher.NPROC_INBOX)
    if not inbox or not Path(inbox).is_dir():
        return False
    note = Path(inbox, f"{time.time_ns()}-{os.getpid()}")
    note.write_text(message, encoding="utf-8", errors="backslashreplace")
    note.rename(note.with_suffix(f".{kind}"))
    return True


def launch_and_exit(words: Sequence[str], options: Mapping[str, object], nproc: int) -> None:
    """Run the command on `nproc` ranks, with the options that are not None, and exit."""
    flags = [f"{flag}={value}" for flag, value in options.items() if value is not None]
    raise SystemExit(run_ranks([*words, *flags], nproc))


def run_ranks(arguments: Sequence[str], nproc: int) -> int:
    """Run `truestep ARGUMENTS` on `nproc` ranks over loopback, and return the exit status.

    If a rank is killed, as for lack of memory, all ranks are started again and so resume the run.
    That doesn't happen after an error, or after a signal that asks the job to stop.
    """
    if "RANK" in os.environ or launcher.placement().world_size > 1:
        starter = "torchrun" if "RANK" in os.environ else "srun"
        raise InputError(f"{starter} has already started the ranks. Leave --nproc out.")
    command, restarts = [sys.executable, "-u", "-m", "truestep", *arguments], 0
    ranks: _Ranks = []
    with _forwarding_signals(ranks) as caught:
        while True:
            status, killing = _run_once(command, nproc, ranks, caught)
            if not killing:
                return status
            if caught or status in _STATUSES_AFTER_SAVING or restarts == MAX_RESTARTS:
                complain(f"error: {killing}")
                return status
            restarts += 1
            complain(f"warning: {killing} Restarting the ranks ({restarts} of {MAX_RESTARTS}).")


def _run_once(command: list[str], nproc: int, ranks: _Ranks, caught: list[int]) -> tuple[int, str]:
    """Start the ranks as `ranks`, wait for them, and show any error that they have raised.

    Returns the exit status and, if the job has failed because a rank was killed, a sentence that
    says so. `caught` has the signals that this process has got.
    """
    with tempfile.TemporaryDirectory() as inbox:
        with _started(command, nproc, inbox, ranks):
            if caught:  # It came while some ranks were not there yet.
                _send(ranks, caught[0])
            failed = _wait_for(ranks)
        culprit = ranks[failed or 0]
        # A rank that has raised may still abort as it exits.
        was_killed = culprit.returncode < 0 and not any(Path(inbox).glob(f"*-{culprit.pid}.*"))
        for kind, status in ((MISTAKE, 2), (CRASH, 1)):
            notes = sorted(Path(inbox).glob(f"*.{kind}"))
            if notes and not (kind == CRASH and was_killed):
                complain(notes[0].read_text(encoding="utf-8").rstrip())
                return status, ""
    if failed is None:
        return max(rank.returncode for rank in ranks), ""
    if (status := culprit.returncode) > 0:
        return status, ""
    return 128 - status, f"rank {failed} was killed by {signal.Signals(-status).name}."


@contextlib.contextmanager
def _forwarding_signals(ranks: _Ranks) -> Iterator[list[int]]:
    """Send this process's signals on to whichever processes `ranks` holds, and yield their list."""
    caught: list[int] = []

    def forward(number: int, frame: object) -> None:
        caught.append(number)
        _send(ranks, number)

    with contextlib.ExitStack() as exits:
        for number in _FORWARDED_SIGNALS:
            if signal.getsignal(number) != signal.SIG_IGN:  # as SIGHUP is under nohup
                exits.callback(signal.signal, number, signal.signal(number, forward))
        yield caught


@contextlib.contextmanager
def _started(command: list[str], nproc: int, inbox: str, ranks: _Ranks) -> Iterator[None]:
    """Start the ranks, in place of any that `ranks` holds. Kill those that are left at the end.

    `inbox` is the folder in which a rank leaves its error.
    """
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    defaults = {
        "OMP_NUM_THREADS": str(max(cores // nproc, 1)),
        "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
    }
    ranks.clear()
    with contextlib.ExitStack() as exits:
        # Bound but not listening: rank 0 can take this port, and no other program is given it.
        reserved = exits.enter_context(socket.socket())
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        shared = (
            defaults
            | dict(os.environ)
            | {
                "MASTER_ADDR": "127.0.0.1",
                "MASTER_PORT": str(reserved.getsockname()[1]),
                "WORLD_SIZE": str(nproc),
                "LOCAL_WORLD_SIZE": str(nproc),
                launcher.NPROC_INBOX: inbox,
            }
        )
        for rank in map(str, range(nproc)):
            environment = shared | {"RANK": rank, "LOCAL_RANK": rank}
            # In the terminal's session a rank would get each Ctrl-C twice.
            ranks.append(subprocess.Popen(command, env=environment, start_new_session=True))
            exits.callback(ranks[-1].wait)
            exits.callback(ranks[-1].kill)
        yield


def _send(ranks: _Ranks, number: int) -> None:
    for rank in ranks:
        rank.send_signal(number)


def _wait_for(ranks: _Ranks) -> int | None:
    """Wait for the rank processes to end, and return the number of the first to fail, or None.

    After a failure the other ranks get SIGTERM, and are awaited for at most `GRACE_SECONDS`. An
    exit after a forwarded signal is no failure, so ranks that save a checkpoint may take any time.
    """
    failed, deadline = None, float("inf")
    while time.monotonic() < deadline:
        statuses = [rank.poll() for rank in ranks]
        failures = [
            (code, rank)
            for rank, code in enumerate(statuses)
            if code and code not in _STATUSES_AFTER_SAVING
        ]
        if failures and failed is None:
            failed, deadline = min(failures)[1], time.monotonic() + GRACE_SECONDS
            _send(ranks, signal.SIGTERM)
        if None not in statuses:
            break
        time.sleep(0.1)
    return failed
