"""Run a function on several ranks, as real processes that talk over loopback."""

import contextlib
import multiprocessing
import os
import pickle
import socket
import tempfile
import time
import traceback
from pathlib import Path

import torch

from support.processes import server


@contextlib.contextmanager
def reserved_port():
    """A port on loopback that rank 0 can listen on, and that no other program is given."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


def _main(rank, size, port, folder, function, args):
    os.setpgid(0, 0)
    multiprocessing.set_start_method("fork", force=True)
    torch.set_num_threads(1)
    if size > 1:
        os.environ.update(
            RANK=str(rank),
            LOCAL_RANK=str(rank),
            WORLD_SIZE=str(size),
            MASTER_ADDR="127.0.0.1",
            MASTER_PORT=str(port),
        )
    try:
        outcome = function(*args)
    except Exception as error:
        error.add_note(traceback.format_exc())
        outcome = error
    (folder / str(rank)).write_bytes(pickle.dumps(outcome))
    if size > 1 and not isinstance(outcome, Exception):
        torch.distributed.barrier()


def outcomes(size, function, *args, seconds=600):
    """For each rank: what `function` returned, the exception it raised, or else its exit code.

    `function` must be importable, so it lives in a module of `support`.
    """
    with tempfile.TemporaryDirectory() as name, reserved_port() as port:
        folder = Path(name)
        processes = [
            server().Process(target=_main, args=(rank, size, port, folder, function, args))
            for rank in range(size)
        ]
        for process in processes:
            process.start()
        deadline = time.monotonic() + seconds
        for process in processes:
            process.join(max(deadline - time.monotonic(), 0))
        hung = [process for process in processes if process.is_alive()]
        for process in hung:
            process.kill()
        assert not hung, "the ranks hang"
        files = [folder / str(rank) for rank in range(size)]
        return [
            pickle.loads(file.read_bytes()) if file.exists() else process.exitcode
            for file, process in zip(files, processes, strict=True)
        ]


def run(size, function, *args):
    """What `function` returns on each rank."""
    results = outcomes(size, function, *args)
    for result in results:
        if isinstance(result, Exception):
            raise result
    return results
