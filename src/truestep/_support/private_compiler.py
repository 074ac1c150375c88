"""Compiling a graph of operators with Inductor. Importing this takes seconds."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._inductor import cpp_builder, exc, standalone_compile
from torch.utils._python_dispatch import _disable_current_modes

_OPTIONS = {
    "cpp_wrapper": True,  # The kernels are called from C++, and not one by one from Python.
    "fallback_random": True,  # Random numbers come from the generator that each step seeds.
    "emulate_precision_casts": True,  # Else fp16 would never overflow, nor its scale stop rising.
    "compile_threads": 1,  # The graph is one file, so worker processes would be idle.
}


def has_cpp_compiler() -> bool:
    try:
        cpp_builder.get_cpp_compiler()
    except (exc.InvalidCxxCompiler, RuntimeError):
        return False
    return True


def compiled(graph: fx.GraphModule, inputs: list[Tensor]) -> Callable[..., Sequence[Tensor]]:
    """Compile a graph for inputs like these, to be called without gradients.

    Inductor keeps the result on disk, under `TORCHINDUCTOR_CACHE_DIR`.
    """
    with _disable_current_modes(), torch.no_grad(), torch.autocast("cpu", enabled=False):
        return standalone_compile(
            graph,
            list(inputs),
            dynamic_shapes="from_example_inputs",
            options={"config_patches": _OPTIONS},
        )


def layout_check(tensors: list[Tensor]) -> Callable[[], bool]:
    """Return a fast test of whether the tensors still have their shapes, strides and dtypes."""
    kind: Any = torch._C._dynamo.guards.TensorGuards
    guards = kind(
        *tensors,
        dynamic_dims_sizes=[list(each.shape) for each in tensors],
        dynamic_dims_strides=[list(each.stride()) for each in tensors],
    )
    return functools.partial(guards.check, *tensors)
