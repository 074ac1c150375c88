"""Putting a simulated device into a process."""

import ctypes
import importlib
import os
import platform
import types
import warnings
from pathlib import Path

import torch
from torch.utils._pytree import tree_map_only

from support import ranks as processes
from support.simulated import collectives, device_module, kernels, memory, streams
from support.simulated.state import STATE

TORCH_RELEASE = "2.14"
"""It depends on the layout of C++ objects. Try each new release before changing this."""

_kept_alive = []


def reason_to_skip():
    """Why this build of PyTorch can't have the simulated device, or None if it can."""
    is_x86_linux = (platform.system(), platform.machine()) == ("Linux", "x86_64")
    if torch.__version__.startswith(f"{TORCH_RELEASE}.") and torch.version.cuda and is_x86_linux:
        return None
    return (
        f"the simulated device is made for the CUDA build of torch {TORCH_RELEASE} on x86-64 "
        f"Linux, and this is torch {torch.__version__} on {platform.machine()} {platform.system()}"
    )


def install(backend, *, float64=True):
    """Give this process the backend "cuda" or "sim", for good. It must see no real GPU."""
    assert backend in ("cuda", "sim") and STATE.device is None and not torch.cuda.is_available()
    # The compiler looks at the real functions of `torch.cuda`, and torchvision has operators.
    for name in ("torch._dynamo", "torchvision"):
        importlib.import_module(name)
    module = torch.cuda
    if backend == "sim":
        module = types.ModuleType(backend)
        torch.utils.backend_registration._setup_privateuseone_for_python_backend(backend, module)
    STATE.device, STATE.has_float64, STATE.pid = torch.device(backend, 0), float64, os.getpid()
    STATE.stream = streams.Stream()
    vars(module).update(device_module.module_functions())
    if backend == "cuda":
        torch._C._ensureCUDADeviceGuardSet()
        torch.backends.cudnn.enabled = False
        _pretend_a_cuda_context()
    key = "CUDA" if backend == "cuda" else "PrivateUse1"
    with warnings.catch_warnings(action="ignore"):  # PyTorch warns of each kernel that is replaced.
        _kept_alive.extend([*kernels.register(key), *collectives.register(key)])
    memory.patch_storages()
    vars(torch.accelerator).update(device_module.accelerator_functions())
    torch.Stream = streams.Stream
    torch.Tensor.pin_memory = memory.pinned
    torch.Tensor.record_stream = lambda tensor, stream: None


def run(backend, function, *args, ranks=1, float64=True):
    """What `function(*args)` returns on each rank, in new processes that have that backend.

    `function` is defined at the top of a test module or of one in `support`. Tensors in its
    result come back on the CPU. Every rank's device is number 0, such as "sim:0".
    """
    return processes.run(ranks, _install_and_call, backend, float64, function, args)


def _install_and_call(backend, float64, function, args):
    install(backend, float64=float64)
    return tree_map_only(torch.Tensor, torch.Tensor.cpu, function(*args))


def _pretend_a_cuda_context():
    """Backward asks `CUDAHooks::hasPrimaryContext`, so that object gets a vtable that says yes."""
    entries, header, has_primary_context = 128, 2, 4
    library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"))
    get_hooks = library._ZN2at6detail12getCUDAHooksEv
    get_hooks.restype = ctypes.c_void_p
    pointer = ctypes.c_void_p.from_address(get_hooks())
    original = ctypes.string_at(pointer.value - 8 * header, 8 * entries)
    vtable = (ctypes.c_void_p * entries).from_buffer_copy(original)
    yes = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_void_p, ctypes.c_int8)(lambda *_: True)
    vtable[header + has_primary_context] = ctypes.cast(yes, ctypes.c_void_p)
    pointer.value = ctypes.addressof(vtable) + 8 * header
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((vtable, yes)))  # They must outlive Python.
