"""Support for any accelerator that PyTorch reports, through `torch.accelerator`."""

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from truestep._support.tensors import has_to_method, pinnable, to_device
from truestep._support.tree import map_leaves
from truestep.devices.base import Device, Transfer


class Accelerator(Device):
    """A device with separate memory and generator, which runs kernels asynchronously."""

    is_host = False

    def __init__(self, location: torch.device) -> None:
        super().__init__(location)
        self._module = torch.get_device_module(location)

    @property
    def name(self) -> str:
        name_of = getattr(self._module, "get_device_name", None)
        return name_of(self.location) if name_of else self.type

    @property
    def backend(self) -> str:
        return f"cpu:gloo,{self.type}:{dist.get_default_backend_for_device(self.location)}"

    def activate(self, *, deterministic: bool) -> None:
        torch.accelerator.set_device_index(self.location.index)

    def memory_bytes(self) -> int:
        return torch.accelerator.get_memory_info(self.location)[1]

    def peak_memory_bytes(self) -> int:
        return torch.accelerator.max_memory_allocated(self.location)

    def timestamp(self) -> Any:
        event = self._module.Event(enable_timing=True)
        event.record()
        return event

    def seconds_between(self, earlier: Any, later: Any) -> float:
        earlier.synchronize()
        later.synchronize()
        return earlier.elapsed_time(later) / 1000

    def has_half_units(self, dtype: torch.dtype) -> bool:
        return dtype == torch.float16

    def prefers_channels_last(self, dtype: torch.dtype) -> bool:
        return False

    def seed(self, seed: int) -> None:
        self._module.manual_seed(seed)

    def generator_state(self) -> Any:
        return self._module.get_rng_state(self.location)

    def set_generator_state(self, state: Any) -> None:
        self._module.set_rng_state(state, self.location)

    @functools.cached_property
    def _copy_stream(self) -> torch.Stream:
        return torch.Stream(self.location)

    def receive(self, batches: list[Any]) -> list[Any]:
        main = torch.accelerator.current_stream(self.location)

        def send(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor) or not leaf.is_cpu or leaf.layout != torch.strided:
                return leaf
            copy = pinnable(leaf).pin_memory().to(self.location, non_blocking=True)
            copy.record_stream(main)  # Otherwise its memory could be reused while a step reads it.
            return copy

        with self._copy_stream:
            batches = map_leaves(send, batches, has_to_method)
        main.wait_stream(self._copy_stream)
        # What an object's `to` method allocates can't be recorded, so it runs on the main stream.
        return to_device(batches, self.location)

    def fetch(self, tensor: Tensor) -> Transfer:
        copy = tensor.to("cpu", non_blocking=True)
        return _QueuedTransfer(copy, torch.accelerator.current_stream(self.location).record_event())


class _QueuedTransfer(Transfer):
    """An asynchronous copy to the host, which is complete once its event has been reached."""

    def __init__(self, copy: Tensor, event: torch.Event) -> None:
        super().__init__(copy)
        self._event = event

    @property
    def ready(self) -> bool:
        return self._event.query()

    def values(self) -> list[float]:
        self._event.synchronize()
        return super().values()
