"""What is known of CUDA beyond what all accelerators have in common."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch

from truestep.devices.accelerator import Accelerator


class CudaGraph:
    """A recording of the kernels that `run` launches. Making it runs none of them."""

    def __init__(self, run: Callable[[], Any]) -> None:
        self._graph = torch.cuda.CUDAGraph()
        generator = torch.cuda.default_generators[torch.cuda.current_device()]
        unmarked = generator.clone_state()
        try:
            # `graph` stays in its own stream if the capture fails. The outer block leaves that.
            with (
                torch.cuda.stream(torch.cuda.current_stream()),
                # Other threads, which pin batches or write checkpoints, may go on using CUDA.
                torch.cuda.graph(self._graph, capture_error_mode="thread_local"),
            ):
                self._result = run()
        except BaseException:
            generator.graphsafe_set_state(unmarked)  # Its state may still be marked as capturing.
            raise

    def replay(self) -> Any:
        self._graph.replay()
        return self._result


class Cuda(Accelerator):
    """An NVIDIA GPU."""

    record_graph = CudaGraph
    has_fused_kernels = casts_natively = has_rnn_dropout_state = True

    def activate(self, *, deterministic: bool) -> None:
        if deterministic:
            # cuBLAS reads this once, when it is first used.
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        super().activate(deterministic=deterministic)

    def memory_bytes(self) -> int:
        return torch.cuda.get_device_properties(self.location).total_memory

    def has_half_units(self, dtype: torch.dtype) -> bool:
        generation, _ = torch.cuda.get_device_capability(self.location)
        return generation >= (8 if dtype == torch.bfloat16 else 7)

    def prefers_channels_last(self, dtype: torch.dtype) -> bool:
        # Tensor cores want it; cuDNN's fp32 kernels are faster without.
        return dtype != torch.float32

    def seed(self, seed: int) -> None:
        torch.cuda.default_generators[self.location.index].manual_seed(seed)

    @contextlib.contextmanager
    def full_fp32(self) -> Iterator[None]:
        cudnn: Any = torch.backends.cudnn
        kinds = (torch.backends.cuda.matmul, cudnn.conv, cudnn.rnn)
        before = [kind.fp32_precision for kind in kinds]
        for kind in kinds:
            kind.fp32_precision = "ieee"
        try:
            yield
        finally:
            for kind, precision in zip(kinds, before, strict=True):
                kind.fp32_precision = precision

    def kernel_search(self) -> contextlib.AbstractContextManager[None]:  # type: ignore[override]
        return _cudnn_benchmark(True)

    @contextlib.contextmanager
    def deterministic(self) -> Iterator[None]:
        with _cudnn_benchmark(False), super().deterministic():
            yield


@contextlib.contextmanager
def _cudnn_benchmark(on: bool) -> Iterator[None]:
    before, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, on
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = before
