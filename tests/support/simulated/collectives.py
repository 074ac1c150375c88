"""Collectives on the device's tensors. gloo carries them out, on what NCCL would accept."""

import functools

import torch
import torch.distributed as dist
from torch import Tensor

from support.simulated import memory
from support.simulated.arguments import mapped, tensors_in
from support.simulated.state import STATE

_COLLECTIVES = (
    *("allreduce_", "allreduce_coalesced_", "broadcast_", "allgather_", "_allgather_base_"),
    *("allgather_into_tensor_coalesced_", "reduce_scatter_", "_reduce_scatter_base_"),
    "alltoall_base_",
)


def register(key):
    """Their kernels under a dispatch key, which last as long as the result does."""
    library = torch.library.Library("c10d", "IMPL")
    for name in _COLLECTIVES:
        library.impl(name, functools.partial(_run, getattr(torch.ops.c10d, name).default), key)
    dist.Backend.default_device_backend_map[STATE.device.type] = "gloo"
    dist.Backend.backend_capability["gloo"].append(STATE.device.type)
    return [library]


def _run(operator, *args, **kwargs):
    for tensor in tensors_in(args):
        if tensor.is_cpu or not torch.ops.aten.is_non_overlapping_and_dense(tensor):
            raise ValueError("Tensors must be CUDA and dense")
    on_host = mapped(lambda v: memory.to_host(v) if isinstance(v, Tensor) else v, args)
    result = operator(*on_host, **kwargs)
    *outputs, work = result if isinstance(result, tuple) else (result,)
    if work is not None:
        dist.Work.unbox(work).wait()
    return (args[0], work) if outputs else work
