"""`--nproc`: the same command on several ranks of this machine, through torchrun."""

import logging
import os
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from truestep.cli.terminal import complain

MISTAKE, CRASH = "mistake", "crash"
_INBOX = "TRUESTEP_LAUNCHER_INBOX"


def hand_over(kind: str, message: str) -> bool:
    """Leave a rank's error to its launcher, if it has one.

    When one rank fails, the others repeat its error or lose their connection to it. The launcher
    shows only the cause.
    """
    inbox = os.environ.get(_INBOX)
    if inbox:
        note = Path(inbox, f"{time.time_ns()}-{os.getpid()}")
        note.write_text(message, encoding="utf-8", errors="backslashreplace")
        note.rename(note.with_suffix(f".{kind}"))
    return bool(inbox)


def run_ranks(arguments: Sequence[str], nproc: int) -> int:
    """Run `truestep ARGUMENTS` on `nproc` ranks over loopback, and return the exit status."""
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    os.environ.setdefault("OMP_NUM_THREADS", str(max(cores // nproc, 1)))
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    options = [
        f"--nproc-per-node={nproc}",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
        "--signals-to-handle=SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1",
    ]
    with tempfile.TemporaryDirectory() as inbox:
        os.environ[_INBOX] = inbox
        logging.disable(logging.ERROR)  # torchrun's own account of a failure or a signal
        try:
            torchrun.run(torchrun.parse_args([*options, "-m", "truestep", *arguments]))
        except SignalException as signalled:
            return 128 + signalled.sigval
        except ChildFailedError as failed:
            for kind, status in ((MISTAKE, 2), (CRASH, 1)):
                if notes := sorted(Path(inbox).glob(f"*.{kind}")):
                    complain(notes[0].read_text(encoding="utf-8").rstrip())
                    return status
            rank, failure = failed.get_first_failure()
            if failure.exitcode < 0:
                complain(f"error: rank {rank} was killed by {failure.signal_name()}.")
            return 128 - failure.exitcode if failure.exitcode < 0 else failure.exitcode
        finally:
            logging.disable(logging.NOTSET)
            del os.environ[_INBOX]
    return 0
