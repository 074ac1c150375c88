"""`Device`, the interface between the trainer and the hardware, as implemented for the CPU."""

import contextlib
import functools
import os
import resource
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
from torch import Tensor

from truestep._support import launcher, private
from truestep._support.floats import widest_float_dtype

_CPU_HALF_UNITS = {
    torch.float16: ("amx_fp16", "avx512_fp16"),
    torch.bfloat16: ("amx_bf16", "avx512_bf16"),
}


class Transfer:
    """A copy of a tensor from a device to the host. In this base class it is complete at once."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor

    @property
    def ready(self) -> bool:
        """Whether `values` would return without waiting."""
        return True

    def values(self) -> list[float]:
        """Return the tensor's values as a list, waiting for the copy if necessary."""
        return self._tensor.tolist()


class Graph(Protocol):
    """A recording of the kernels that a function launches, such as a CUDA graph."""

    def replay(self) -> Any:
        """Launch the kernels again, and return the result, which the next replay overwrites."""


class Device:
    """The hardware on which a rank computes. This class is the CPU, and accelerators subclass it.

    Attributes:
        location: The `torch.device` to put tensors on.
        type: The device type, such as "cuda", as autocast and device meshes name it.
    """

    is_host = True
    """Whether tensors are in the host's memory, so that reading a value waits for nothing."""

    casts_natively = False
    """Whether PyTorch's autocast on this device casts the operators that O1 is defined to cast."""

    compiles_updates = False
    """Whether `compile=True` also compiles the update of large weights."""

    has_rnn_dropout_state = False
    """Whether RNN kernels draw dropout from a hidden state, as cuDNN's do, not the generator."""

    kernel_search: Callable[[], contextlib.AbstractContextManager[Any]] | None = None
    """Gives a context in which the device benchmarks kernels for new shapes. None if it can't."""

    record_graph: Callable[[Callable[[], Any]], Graph] | None = None
    """Records a function's kernels without running them. None if the device can't."""

    def __init__(self, location: torch.device) -> None:
        self.location, self.type = location, location.type

    @property
    def name(self) -> str:
        return self.type

    @property
    def kind(self) -> str:
        """The hardware's model, with the vector instructions that decide a CPU's kernels."""
        if not self.is_host:
            return self.name
        model = torch.cpu.get_capabilities().get("cpu_name", "a CPU")
        return f"{model} with {torch.backends.cpu.get_cpu_capability()}"

    @property
    def backend(self) -> str:
        """The backend to pass to `init_process_group`."""
        return "gloo"

    def activate(self, *, deterministic: bool) -> None:
        """Make this the process's current device. Call it before any work on the device."""

    def memory_bytes(self) -> int:
        """Return the total memory that one rank has: on a CPU, its share of the machine's RAM."""
        machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        return machine // launcher.placement().local_world_size

    def peak_memory_bytes(self) -> int:
        """Return the most memory that this process has held: on a CPU, its resident set."""
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return peak if sys.platform == "darwin" else 1024 * peak

    def timestamp(self) -> Any:
        """Return the moment at which the device has done all that is queued, without waiting."""
        return time.perf_counter()

    def seconds_between(self, earlier: Any, later: Any) -> float:
        """Return the time between two results of `timestamp`, waiting until both are reached."""
        return later - earlier

    def is_capturing(self) -> bool:
        """Return whether kernels are being recorded for a graph, and not run."""
        return False

    def has_half_units(self, dtype: torch.dtype) -> bool:
        """Return whether the device multiplies matrices faster in `dtype` than in fp32."""
        return any(torch.cpu.get_capabilities().get(unit) for unit in _CPU_HALF_UNITS[dtype])

    def prefers_channels_last(self, dtype: torch.dtype) -> bool:
        """Return whether convolutions in `dtype` are expected to be faster channels-last."""
        return True

    @functools.cached_property
    def has_fused_kernels(self) -> bool:
        """Whether PyTorch has its fused SGD and Adam kernels for this device."""
        return self.is_host or private.has_fused_kernels(self.location)

    @property
    def widest(self) -> torch.dtype:
        """The most precise float dtype that the device has: float64, or else float32."""
        return widest_float_dtype(self.location)

    def seed(self, seed: int) -> None:
        """Seed the device's generator. On a CPU, which uses the global one, this does nothing."""

    def generator_state(self) -> Any:
        """Return the state of the device's generator, or None on a CPU."""
        return None

    def set_generator_state(self, state: Any) -> None:
        """Restore a state that `generator_state` has returned."""

    def receive(self, batches: list[Any]) -> list[Any]:
        """Return a loader's batches on this device, copied while the previous step runs."""
        return batches

    def fetch(self, tensor: Tensor) -> Transfer:
        """Begin copying a tensor to the host, without waiting for the device."""
        return Transfer(tensor)

    def full_fp32(self) -> contextlib.AbstractContextManager[Any]:
        """Return a context manager inside which fp32 products use full precision, and not TF32."""
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def deterministic(self) -> Iterator[None]:
        """Allow only deterministic kernels inside.

        PyTorch would then also fill each new tensor with NaN, which costs a CNN's step about 5%.
        """
        memory: Any = torch.utils.deterministic
        mode, fills = torch.get_deterministic_debug_mode(), memory.fill_uninitialized_memory
        torch.set_deterministic_debug_mode("error")
        memory.fill_uninitialized_memory = False
        try:
            yield
        finally:
            torch.set_deterministic_debug_mode(mode)
            memory.fill_uninitialized_memory = fills


@contextlib.contextmanager
def cpu_threads(count: int) -> Iterator[None]:
    """Have PyTorch compute with this many threads inside, whose number decides a sum's order."""
    before = torch.get_num_threads()
    if before == count:  # Setting it would empty oneDNN's cache of kernels.
        yield
        return
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


HOST = Device(torch.device("cpu"))
