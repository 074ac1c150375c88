"""What is known of CUDA beyond what all accelerators have in common."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch

from truestep.devices.accelerator import Accelerator

_AMD_WITH_MATRIX_CORES = ("gfx908", "gfx90a", "gfx94", "gfx95", "gfx11", "gfx12")
"""CDNA, and RDNA from its third generation on. Each has them for float16 and for bfloat16."""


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
        """cuDNN is switched off inside, if it would use TF32.

        Its precision can't be changed for a while: the newer setting makes `cudnn.flags` raise,
        and after either setting, convolutions never follow `torch.backends.fp32_precision` again.
        """
        cudnn: Any = torch.backends.cudnn
        uses_tf32 = "tf32" in (cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision)
        with _cudnn_flag("enabled", cudnn.enabled and not uses_tf32), _products_in_fp32():
            yield

    def kernel_search(self) -> contextlib.AbstractContextManager[None]:  # type: ignore[override]
        return _cudnn_flag("benchmark", True)

    @contextlib.contextmanager
    def deterministic(self) -> Iterator[None]:
        with _cudnn_flag("benchmark", False), super().deterministic():
            yield


class Rocm(Cuda):
    """An AMD GPU. PyTorch calls it "cuda", and gives its own version as the CUDA capability."""

    def has_half_units(self, dtype: torch.dtype) -> bool:
        architecture = torch.cuda.get_device_properties(self.location).gcnArchName
        return architecture.startswith(_AMD_WITH_MATRIX_CORES)

    def prefers_channels_last(self, dtype: torch.dtype) -> bool:
        return False


@contextlib.contextmanager
def _cudnn_flag(name: str, value: bool) -> Iterator[None]:
    before = getattr(torch.backends.cudnn, name)
    setattr(torch.backends.cudnn, name, value)
    try:
        yield
    finally:
        setattr(torch.backends.cudnn, name, before)


@contextlib.contextmanager
def _products_in_fp32() -> Iterator[None]:
    """PyTorch has an older and a newer setting for this, and raises where they disagree."""
    backends: Any = torch.backends
    try:
        older = torch.get_float32_matmul_precision()
    except RuntimeError:  # The user has chosen with the newer one.
        older = "highest"
    # A value that equals its parent's is taken to be inherited, which "none" stands for.
    newer = [
        (kind, "none" if kind.fp32_precision == parent.fp32_precision else kind.fp32_precision)
        for kind, parent in (
            (backends.cuda.matmul, backends.cudnn),
            (backends.mkldnn.matmul, backends.mkldnn),
        )
    ]
    torch.set_float32_matmul_precision("highest")  # It writes both settings.
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(older)
        for kind, precision in newer:
            kind.fp32_precision = precision
