"""What the trainer asks of a device, with the CPU's answers."""

import contextlib
import functools
import os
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
    """A tensor on its way to the host. On a CPU it is there at once."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor

    @property
    def ready(self) -> bool:
        """Whether `values` would return without waiting."""
        return True

    def values(self) -> list[float]:
        return self._tensor.tolist()


class Graph(Protocol):
    """A recording of a function's kernels."""

    def replay(self) -> Any:
        """Launch them again. Returns the function's result, which the next replay overwrites."""


class Device:
    """Where a rank computes. This class is the CPU; accelerators override what differs.

    Attributes:
        location: The `torch.device` to put tensors on.
        type: The name by which autocast and device meshes know it.
    """

    is_host = True
    """Whether its tensors are in the host's memory, and their values free to read."""

    casts_natively = False
    """Whether its autocast has the lists that define O1."""

    has_rnn_dropout_state = False
    """Whether its RNN kernels draw their dropout from a state beside the generator."""

    kernel_search: Callable[[], contextlib.AbstractContextManager[Any]] | None = None
    """Inside, the device times its kernels for each new shape. None for one that can't."""

    record_graph: Callable[[Callable[[], Any]], Graph] | None = None
    """Records a function's kernels without running them. None for a device that can't."""

    def __init__(self, location: torch.device) -> None:
        self.location, self.type = location, location.type

    @property
    def name(self) -> str:
        return self.type

    @property
    def backend(self) -> str:
        """For `init_process_group`."""
        return "gloo"

    def activate(self, *, deterministic: bool) -> None:
        """Make this the process's device, before any work on it."""

    def memory_bytes(self) -> int:
        """How much memory one rank has."""
        machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        return machine // launcher.placement().local_world_size

    def has_half_units(self, dtype: torch.dtype) -> bool:
        """Whether it multiplies matrices faster in `dtype` than in fp32."""
        return any(torch.cpu.get_capabilities().get(unit) for unit in _CPU_HALF_UNITS[dtype])

    def prefers_channels_last(self, dtype: torch.dtype) -> bool:
        return True

    @functools.cached_property
    def has_fused_kernels(self) -> bool:
        """Whether PyTorch has its fused SGD and Adam kernels for this device."""
        return self.is_host or private.has_fused_kernels(self.location)

    @property
    def widest(self) -> torch.dtype:
        return widest_float_dtype(self.location)

    def seed(self, seed: int) -> None:
        """Seed the device's own generator, if it has one beside the host's."""

    def generator_state(self) -> Any:
        return None

    def set_generator_state(self, state: Any) -> None:
        """Put back what `generator_state` returned."""

    def receive(self, batches: list[Any]) -> list[Any]:
        """A loader's batches on this device, copied while it is busy with the step before."""
        return batches

    def fetch(self, tensor: Tensor) -> Transfer:
        """Begin copying a tensor to the host, without waiting for the device."""
        return Transfer(tensor)

    def full_fp32(self) -> contextlib.AbstractContextManager[Any]:
        """Inside, fp32 products keep all their digits."""
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def deterministic(self) -> Iterator[None]:
        """Allow only deterministic kernels inside."""
        before = torch.get_deterministic_debug_mode()
        torch.set_deterministic_debug_mode("error")
        try:
            yield
        finally:
            torch.set_deterministic_debug_mode(before)


HOST = Device(torch.device("cpu"))
