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
from collections.abc import Iterator, Sequence
from pathlib import Path

from truestep._support import launcher
from truestep.cli.terminal import complain
from truestep.errors import InputError

MISTAKE, CRASH = "mistake", "crash"

GRACE_SECONDS = 30
"""How long the other ranks may take to end, once one has failed."""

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


def run_ranks(arguments: Sequence[str], nproc: int) -> int:
    """Run `truestep ARGUMENTS` on `nproc` ranks over loopback, and return the exit status."""
    if "RANK" in os.environ or launcher.placement().world_size > 1:
        starter = "torchrun" if "RANK" in os.environ else "srun"
        raise InputError(f"{starter} has already started the ranks. Leave --nproc out.")
    with tempfile.TemporaryDirectory() as inbox:
        with _started([sys.executable, "-u", "-m", "truestep", *arguments], nproc, inbox) as ranks:
            failed = _wait_for(ranks)
        for kind, status in ((MISTAKE, 2), (CRASH, 1)):
            if notes := sorted(Path(inbox).glob(f"*.{kind}")):
                was_caused_by_kill = kind == CRASH and ranks[failed or 0].returncode < 0
                if not was_caused_by_kill:
                    complain(notes[0].read_text(encoding="utf-8").rstrip())
                    return status
    if failed is None:
        return max(rank.returncode for rank in ranks)
    status = ranks[failed].returncode
    if status < 0:
        complain(f"error: rank {failed} was killed by {signal.Signals(-status).name}.")
    return 128 - status if status < 0 else status


@contextlib.contextmanager
def _started(command: list[str], nproc: int, inbox: str) -> Iterator[_Ranks]:
    """Start the ranks, and forward this process's signals to them. Kill any left at the end.

    `inbox` is the folder in which a rank leaves its error.
    """
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    defaults = {
        "OMP_NUM_THREADS": str(max(cores // nproc, 1)),
        "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
    }
    ranks: _Ranks = []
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
        for number in _FORWARDED_SIGNALS:
            if signal.getsignal(number) != signal.SIG_IGN:  # as SIGHUP is under nohup
                previous = signal.signal(number, lambda caught, _: _send(ranks, caught))
                exits.callback(signal.signal, number, previous)
        for rank in map(str, range(nproc)):
            environment = shared | {"RANK": rank, "LOCAL_RANK": rank}
            # In the terminal's session a rank would get each Ctrl-C twice.
            ranks.append(subprocess.Popen(command, env=environment, start_new_session=True))
            exits.callback(ranks[-1].wait)
            exits.callback(ranks[-1].kill)
        yield ranks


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
