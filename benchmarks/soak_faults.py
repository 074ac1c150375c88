"""The faults that the soak injects inside a process. Each strikes once, at a random moment."""

import contextlib
import errno
import itertools
import os
import signal
from functools import partial
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import truestep as ts
from truestep.checkpoint import snapshot


class Injected(Exception):
    pass


class Fault(ts.Callback):
    """Armed from the start of training to its end.

    Attributes:
        ends_in: What `train` may then raise.
    """

    ends_in: tuple[type[BaseException], ...] = (Injected, torch.OutOfMemoryError)

    def __init__(self, draw, step_seconds):
        self.draw, self.step_seconds, self.has_struck = draw, step_seconds, False
        self.undo = contextlib.ExitStack()

    def on_train_exit(self, trainer):
        self.undo.close()

    def countdown(self, most, error):
        """A function that raises `error` at one of its first `most` calls."""
        left, pid = itertools.count(self.draw.randrange(most), -1), os.getpid()

        def tick(*_):
            if next(left) == 0 and os.getpid() == pid:  # A loader's workers inherit it.
                self.has_struck = True
                raise error

        return tick


class InForward(Fault):
    """After BatchNorm has moved its statistics, in training or in an evaluation."""

    def on_train_begin(self, trainer):
        hook = trainer.network[-1].register_forward_hook(self.countdown(14, Injected()))
        self.undo.callback(hook.remove)


class InBackward(Fault):
    def on_train_begin(self, trainer):
        tick = self.countdown(12, Injected())

        def watch(module, inputs, output):
            if output.requires_grad:
                output.register_hook(tick)

        self.undo.callback(trainer.network[0].register_forward_hook(watch).remove)


class InOperation(Fault):
    """Any tensor operation of the training thread runs out of memory, the update's too."""

    def on_train_begin(self, trainer):
        tick = self.countdown(1200, torch.OutOfMemoryError("injected"))

        class Failing(TorchDispatchMode):
            def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
                tick()
                return operation(*args, **kwargs or {})

        self.undo.enter_context(Failing())


class InCallback(Fault):
    def on_train_begin(self, trainer):
        self.on_step_settled = self.countdown(6, Injected())


class InWrite(Fault):
    ends_in = (ts.CheckpointError, OSError)

    def on_train_begin(self, trainer):
        number = self.draw.choice([errno.ENOSPC, errno.EIO])
        tick = self.countdown(30, OSError(number, os.strerror(number)))
        calls = [(os, name) for name in ("fsync", "rename", "mkdir", "unlink")]
        for owner, name in [*calls, (snapshot, "save_file")]:
            failing = partial(self._call, tick, getattr(owner, name))
            self.undo.enter_context(mock.patch.object(owner, name, failing))

    @staticmethod
    def _call(tick, function, *args, **options):
        tick()
        return function(*args, **options)


class Signalled(Fault):
    ends_in = (SystemExit, KeyboardInterrupt)

    def __init__(self, numbers, draw, step_seconds):
        super().__init__(draw, step_seconds)
        self._numbers = list(numbers)

    def on_train_begin(self, trainer):
        self.undo.callback(signal.signal, signal.SIGALRM, signal.signal(signal.SIGALRM, self._send))
        self.undo.callback(signal.setitimer, signal.ITIMER_REAL, 0)
        signal.setitimer(signal.ITIMER_REAL, self.draw.uniform(1e-4, 6 * self.step_seconds))

    def _send(self, *_):
        self.has_struck, number = True, self._numbers.pop()
        if self._numbers:
            signal.setitimer(signal.ITIMER_REAL, self.draw.uniform(1e-4, self.step_seconds))
        signal.raise_signal(number)


FAULTS = {
    "exceptions in forward": InForward,
    "exceptions in backward": InBackward,
    "operations out of memory": InOperation,
    "exceptions in a callback": InCallback,
    "write errors": InWrite,
    "SIGTERMs": partial(Signalled, [signal.SIGTERM]),
    "Ctrl-Cs": partial(Signalled, [signal.SIGINT]),
    "double Ctrl-Cs": partial(Signalled, [signal.SIGINT] * 2),
}
