"""A Chrome trace of operators and kernels, which PyTorch's profiler records."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity

from truestep._support.private_profiling import is_profiler_on, keep_forks_unprofiled
from truestep.devices import Device

_LOG_LEVEL = "KINETO_LOG_LEVEL"


class Trace:
    """Records from its creation until `stop`, unless another profiler is already recording."""

    def __init__(self, device: Device) -> None:
        self._profiler: torch.profiler.profile | None = None
        if is_profiler_on():
            return
        kinds = {"CPU", device.type.upper()}
        activities = [each for each in torch.profiler.supported_activities() if each.name in kinds]
        self._profiler = torch.profiler.profile(activities=activities)
        keep_forks_unprofiled()
        with _quietly():
            self._profiler.start()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Record nothing inside the block."""
        self._collect(False)
        try:
            yield
        finally:
            self._collect(True)

    def _collect(self, is_on: bool) -> None:
        if self._profiler is not None:  # PyTorch warns unless both are named.
            both = [ProfilerActivity.CPU, ProfilerActivity.CUDA]
            self._profiler.toggle_collection_dynamic(is_on, both)

    def stop(self, path: Path | None) -> bool:
        """Stop recording, write the trace to `path` if one is given, and return whether it did."""
        profiler, self._profiler = self._profiler, None
        if profiler is not None:
            profiler.stop()
            if path is not None:
                profiler.export_chrome_trace(str(path))
        return profiler is not None and path is not None


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Keep the profiler's library from printing each start and stop, if it first starts here."""
    is_set = _LOG_LEVEL in os.environ
    os.environ.setdefault(_LOG_LEVEL, "6")
    try:
        yield
    finally:
        if not is_set:
            del os.environ[_LOG_LEVEL]
