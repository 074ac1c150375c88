"""Streams, events and graphs. Kernels run at once, so nothing ever has to wait for a stream."""

import contextlib
import functools

import torch

from support.simulated.arguments import tensors_in
from support.simulated.state import STATE


class Event:
    """Its clock is the device's: each matrix product or convolution takes a millisecond."""

    def __init__(self, *args, **options): ...
    def wait(self, stream=None): ...
    def synchronize(self): ...

    def record(self, stream=None):
        self._products = None if STATE.capture is not None else STATE.products

    def elapsed_time(self, later):
        return float(later._products - self._products)

    def query(self):
        return True


class Stream:
    """As a context manager, it is the current stream."""

    def __init__(self, *args, **options):
        self.device, self._outer = STATE.device, []

    def __enter__(self):
        self._outer.append(STATE.stream)
        STATE.stream = self
        return self

    def __exit__(self, *error):
        STATE.stream = self._outer.pop()

    def __reduce__(self):
        raise TypeError("cannot pickle 'torch.Stream' object")

    def wait_stream(self, other): ...
    def wait_event(self, event): ...
    def synchronize(self): ...

    def is_capturing(self):
        return STATE.capture is not None

    def record_event(self, event=None):
        return event or Event()


class Graph:
    """A capture runs its kernels, to learn their shapes, and then takes back what they wrote."""

    def __init__(self):
        self.has_failed, self._calls, self._overwritten = False, [], []

    def add(self, compute, results=()):
        """A replay calls `compute`, and copies the tensors that it returns into `results`."""
        self._calls.append((compute, results))

    def before_writing(self, tensors):
        self._overwritten += [(tensor, tensor.clone()) for tensor in tensors if tensor.numel()]

    @contextlib.contextmanager
    def capturing(self, **options):
        """As `torch.cuda.graph`, which leaves its stream current after an illegal operation."""
        drawn, outer = STATE.generator.get_state(), STATE.stream
        STATE.capture, STATE.stream, STATE.generator_is_capturing = self, Stream(), True
        try:
            yield
        finally:
            STATE.capture = None
            STATE.generator.set_state(drawn)
            while self._overwritten:
                torch.Tensor.copy_(*self._overwritten.pop())
            if self.has_failed:
                raise RuntimeError(
                    "CUDA error: operation failed due to a previous error during capture"
                )
            STATE.stream, STATE.generator_is_capturing = outer, False

    @torch.no_grad()
    def replay(self):
        with torch._C._DisableAutocast():
            for compute, results in self._calls:
                for old, new in zip(results, tensors_in(compute()), strict=False):
                    old.copy_(new)


def generator_state(device=None):
    """In a capture, a state is relative to the one with which each replay begins."""
    state = STATE.generator.get_state()
    if STATE.capture is not None:
        STATE.capture.add(STATE.generator.get_state, [state])
    return state


def set_generator_state(state, device=None):
    STATE.generator.set_state(state)
    if STATE.capture is not None:
        STATE.capture.add(functools.partial(STATE.generator.set_state, state))
