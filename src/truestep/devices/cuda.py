"""NVIDIA and AMD GPUs, as far as they differ from other accelerators."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch

from truestep.devices.accelerator import Accelerator

_AMD_WITH_MATRIX_CORES = ("gfx908", "gfx90a", "gfx94", "gfx95", "gfx11", "gfx12")
"""CDNA, and RDNA from its third generation on. All have float16 and bfloat16 matrix cores."""


class CudaGraph:
    """A CUDA graph of the kernels that `run` launches. Recording it executes none of them."""

    def __init__(self, run: Callable[[], Any]) -> None:
        self._graph = torch.cuda.CUDAGraph()
        generator = torch.cuda.default_generators[torch.cuda.current_device()]
        unmarked = generator.clone_state()
        try:
            # `graph` leaves its capture stream current if it fails. The outer block undoes that.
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
    has_fused_kernels = casts_natively = compiles_updates = has_rnn_dropout_state = True

    def activate(self, *, deterministic: bool) -> None:
        if deterministic:
            # cuBLAS reads this once, when it is first used.
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        super().activate(deterministic=deterministic)

    def memory_bytes(self) -> int:
        return torch.cuda.get_device_properties(self.location).total_memory

    def is_capturing(self) -> bool:
        return torch.cuda.is_current_stream_capturing()

    def has_half_units(self, dtype: torch.dtype) -> bool:
        generation, _ = torch.cuda.get_device_capability(self.location)
        return generation >= (8 if dtype == torch.bfloat16 else 7)

    def prefers_channels_last(self, dtype: torch.dtype) -> bool:
        # Tensor cores are faster in channels-last, and cuDNN's fp32 kernels are slower.
        return dtype != torch.float32

    def seed(self, seed: int) -> None:
        torch.cuda.default_generators[self.location.index].manual_seed(seed)

    @contextlib.contextmanager
    def full_fp32(self) -> Iterator[None]:
        """Switch TF32 off for matrix products inside, and switch cuDNN off if it would use TF32.

        cuDNN's precision can't be changed temporarily: setting `fp32_precision` makes `cudnn.flags`
        raise, and after that setting or `allow_tf32`, convolutions never follow
        `torch.backends.fp32_precision` again.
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
    """An AMD GPU. PyTorch calls it "cuda", and its CUDA capability is AMD's version number."""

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
    """Compute fp32 matrix products in full precision inside, whatever the user has set.

    PyTorch has an older setting, `set_float32_matmul_precision`, and a newer one, `fp32_precision`.
    It raises an error where they disagree, so both are restored.
    """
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
