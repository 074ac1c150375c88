"""Asks a dataloader's worker for its Python stack, with a signal.

The worker answers through `faulthandler`, which needs neither a thread nor the GIL.
"""

import codecs
import contextlib
import faulthandler
import functools
import multiprocessing
import os
import re
import signal
from collections.abc import Iterator
from multiprocessing.connection import Connection

ANSWER_SECONDS = 1.0
"""How long a worker has to begin its answer."""

_SIGNAL = signal.SIGURG
"""A process that has no handler for this signal ignores it."""
_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')

_offers: list[Connection] = []


@functools.cache
def _pipe(pid: int) -> tuple[Connection, Connection]:
    """Return the two ends of the pipe through which the workers of process `pid` answer."""
    return multiprocessing.Pipe(duplex=False)


def answers() -> Connection:
    """Return the end of the pipe that this process's workers must pass to `offer`."""
    return _pipe(os.getpid())[1]


def offer(pipe: Connection) -> None:
    """Make this process write its stack to `pipe` whenever its parent asks."""
    faulthandler.register(_SIGNAL, pipe, all_threads=False, chain=True)


@contextlib.contextmanager
def offered_by_forks() -> Iterator[None]:
    """Make the processes forked in a `with` block offer their stacks, whoever starts them."""
    _offers.append(answers())
    try:
        yield
    finally:
        _offers.pop()


os.register_at_fork(after_in_child=lambda: offer(_offers[-1]) if _offers else None)


def stack_of(pid: int) -> list[tuple[str, int, str]]:
    """Return the file, line and function of a worker's frames, outermost first.

    The list is empty if the worker doesn't answer.
    """
    pipe, text = _pipe(os.getpid())[0], b""
    while pipe.poll():  # An earlier answer has come late.
        os.read(pipe.fileno(), 65_536)
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, _SIGNAL)
        # The answer comes in pieces, and a forked worker's goes on into its parent's old frames.
        while pipe.poll(ANSWER_SECONDS / (50 if b" in _worker_loop\n" in text else 1)):
            text += os.read(pipe.fileno(), 65_536)
    frames = []
    for file, line, function in _FRAME.findall(text.decode("ascii", "replace")):
        frames.append((codecs.decode(file, "unicode_escape"), int(line), function))
        if function == "_worker_loop":
            break
    return frames[::-1]
