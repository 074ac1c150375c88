"""The device's memory. Each block is the host's, and can be seen as a tensor on either side.

A tensor on the device is made from a DLPack capsule whose device field has been overwritten.
"""

import ctypes
import weakref

import torch
from torch._C import DispatchKey, DispatchKeySet

from support.simulated.state import STATE

CPU_KEY = DispatchKeySet(DispatchKey.CPU)

_DEVICE_TYPE_OFFSET = 8
_DLPACK_CUDA, _DLPACK_EXTENSION = 2, 12

_set_storage = torch.ops.aten.set_.source_Storage_storage_offset
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_host_storages = weakref.WeakValueDictionary()
_freed_storages = weakref.WeakSet()


def geometry(tensor):
    return tensor.storage_offset(), tensor.shape, tensor.stride()


def to_device(tensor):
    """The same memory as a tensor on the device."""
    storage = tensor.untyped_storage()
    if not storage.nbytes():
        storage = torch.UntypedStorage(16)  # Storages are known by their address.
    if _host_storages.get(storage.data_ptr()) is not storage:
        _allocate(storage)
    capsule = torch._C._to_dlpack(torch.empty(0, dtype=tensor.dtype, device="cpu").set_(storage))
    field = ctypes.c_int32.from_address(
        _capsule_pointer(capsule, b"dltensor") + _DEVICE_TYPE_OFFSET
    )
    field.value = _DLPACK_CUDA if STATE.device.type == "cuda" else _DLPACK_EXTENSION
    made = torch._C._from_dlpack(capsule)
    _set_storage.redispatch(CPU_KEY, made, made.untyped_storage(), *geometry(tensor))
    return made


def to_host(tensor):
    """The same memory as a CPU tensor."""
    storage = tensor.untyped_storage()
    if tensor.numel() and storage in _freed_storages:
        raise RuntimeError("CUDA error: an illegal memory access was encountered (a freed storage)")
    host = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return host.set_(_host_storages[storage.data_ptr()], *geometry(tensor))


def follow_resize(tensor, host):
    """Give a tensor on the device the memory and the shape that a kernel gave its host twin."""
    _set_storage.redispatch(CPU_KEY, tensor, to_device(host).untyped_storage(), *geometry(host))


def pinned(tensor, device=None):
    """As PyTorch's `pin_memory`, it copies with the same strides, which fails if one is 0."""
    copy = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cpu")
    return copy.copy_(tensor)


def _allocate(storage):
    size = storage.nbytes()
    if STATE.used_bytes + size > STATE.memory_bytes:
        raise torch.OutOfMemoryError("CUDA out of memory.")
    _host_storages[storage.data_ptr()] = storage
    STATE.used_bytes += size
    STATE.peak_bytes = max(STATE.peak_bytes, STATE.used_bytes)
    weakref.finalize(storage, _release, size)


def _release(size):
    STATE.used_bytes -= size


def patch_storages():
    """Let the device's storages be cloned, and be freed by `resize_(0)` as `fully_shard` does."""
    base, plain_clone = torch._C.StorageBase, torch.UntypedStorage.clone

    def resize(storage, size):
        if storage.device != STATE.device:
            return base.resize_(storage, size)
        if size:
            _freed_storages.discard(storage)
        else:
            _host_storages[storage.data_ptr()].fill_(255)  # NaN in every floating dtype.
            _freed_storages.add(storage)
        return storage

    def size(storage):
        return 0 if storage in _freed_storages else base.nbytes(storage)

    def clone(storage):
        if storage.device != STATE.device:
            return plain_clone(storage)
        values = torch.empty(0, dtype=torch.uint8).set_(_host_storages[storage.data_ptr()])
        return to_device(values.clone()).untyped_storage()

    torch.UntypedStorage.resize_, torch.UntypedStorage.clone = resize, clone
    torch.UntypedStorage.size = torch.UntypedStorage.nbytes = size
