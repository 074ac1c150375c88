"""Python processes that start in milliseconds, as forks of a server that has done the imports.

A new interpreter spends seconds on importing torch. Only a test of what importing does needs one.
"""

import atexit
import functools
import logging
import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
from multiprocessing import forkserver, reduction
from pathlib import Path
from unittest import mock

_ROOT = Path(__file__).parents[2]
FEW_IMPORTS = "TRUESTEP_TESTS_FEW_IMPORTS"
"""With this variable, the server leaves out the slow imports that only some forks need."""


@functools.cache
def server():
    """The `multiprocessing` context whose processes are forks of the server."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["support.preloaded"])
    # The server is not given this process's `sys.path`, and ignores an import that fails.
    paths = filter(None, [str(_ROOT / "tests"), str(_ROOT), os.environ.get("PYTHONPATH")])
    with mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(paths)):
        forkserver.ensure_running()
    return context


class Popen(subprocess.Popen):
    """`subprocess.Popen`, but `sys.executable` with `-m`, `-c` or a script is a fork of the server.

    So are the Pythons that such a process starts, such as torchrun's ranks. Variables that a
    library reads as it is imported have no effect.
    """

    _fork = None
    _context = staticmethod(server)

    def _execute_child(self, command, *options):
        if isinstance(command, str | Path) or command[0] != sys.executable:
            return super()._execute_child(command, *options)
        folder, variables = options[4:6]
        pipes, new_session = options[9:15], options[20]
        stdin, _, _, stdout, _, stderr = pipes
        streams = [
            _Descriptor(n if fd == -1 else fd) for n, fd in enumerate((stdin, stdout, stderr))
        ]
        arguments = [str(part) for part in command[1:]]
        variables = dict(os.environ if variables is None else variables)
        self._fork = self._context().Process(
            target=_run_python,
            args=(arguments, streams, folder or Path.cwd(), variables, new_session),
        )
        self._fork.start()
        multiprocessing.process._children.discard(self._fork)  # which an exit would wait for
        self.pid = self._fork.pid
        self._close_pipe_fds(*pipes)

    def poll(self):
        if self._fork is None:
            return super().poll()
        if (code := self._fork.exitcode) is not None:  # Another thread's None must not undo it.
            self.returncode = code
        return code

    def wait(self, timeout=None):
        if self._fork is None:
            return super().wait(timeout)
        self._fork.join(timeout)
        while self.poll() is None:  # Another thread may have reaped it, and not yet said so.
            if timeout is not None:
                raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode


def python(*arguments, **options):
    """Start `python ARGUMENTS`, with all that it prints as text in `.stdout`."""
    merged = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return Popen([sys.executable, *arguments], **merged | options)


class _Descriptor:
    """A file descriptor that reaches a new process, whether that is forked here or elsewhere."""

    def __init__(self, number):
        self.number = number

    def __reduce__(self):
        return _received, (reduction.DupFd(self.number),)


def _received(copy):
    return _Descriptor(copy.detach())


def _run_python(arguments, streams, folder, variables, new_session):
    if new_session:
        os.setsid()
    for number, stream in enumerate(streams):
        os.dup2(stream.number, number)
    for number in {stream.number for stream in streams} - {0, 1, 2}:
        os.close(number)
    sys.stdin = sys.__stdin__ = open(0, closefd=False)  # noqa: SIM115
    sys.stdout.reconfigure(line_buffering=True)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(variables)
    _start_afresh()

    while arguments[0] in ("-u", "-P"):
        del arguments[0]
    sys.path.insert(0, str(folder))
    try:
        if arguments[0] == "-m":
            sys.argv = arguments[1:]
            runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
        elif arguments[0] == "-c":
            sys.argv = ["-c", *arguments[2:]]
            exec(arguments[1], vars(sys.modules["__main__"]))
        else:
            sys.argv, sys.path[0] = arguments, str(Path(arguments[0]).resolve().parent)
            runpy.run_path(arguments[0], run_name="__main__")
    finally:
        atexit._run_exitfuncs()


def _start_afresh():
    """Undo what a fork inherits and a new interpreter would not, and fork this one's Pythons."""
    from torch.distributed.elastic.multiprocessing.subprocess_handler import subprocess_handler

    atexit._clear()
    logging.disable(logging.NOTSET)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    multiprocessing.set_start_method("fork", force=True)
    Popen._context = staticmethod(multiprocessing.get_context)
    subprocess.Popen = subprocess_handler.Popen = Popen
