"""What CUDA refuses, and where it makes the host wait."""

import os

import torch
from torch import Tensor

from support.simulated.arguments import tensors_in
from support.simulated.state import STATE

PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "convolution", "convolution_backward"}

_COPIES = {"copy_", "_to_copy"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_TAKE_HOST_TENSORS = {*_COPIES, *_INDEXING, "_ctc_loss", "_ctc_loss_backward"}
_TAKE_HOST_SCALARS = {
    *("fill_", "masked_fill_", "index_fill_", "_foreach_add", "_foreach_add_"),
    *("_foreach_mul", "_foreach_mul_", "_foreach_div", "_foreach_div_"),
}
_READ_ON_THE_HOST = {
    *("_local_scalar_dense", "nonzero", "equal", "masked_select", "bincount"),
    *("_unique", "_unique2", "unique_dim", "unique_consecutive"),
}
_NOT_DETERMINISTIC = {
    *("_adaptive_avg_pool2d_backward", "adaptive_max_pool2d_backward", "avg_pool3d_backward"),
    *("upsample_bilinear2d_backward", "upsample_bicubic2d_backward", "upsample_linear1d_backward"),
    *("grid_sampler_2d_backward", "_ctc_loss_backward", "histc", "reflection_pad2d_backward"),
}


def wait(cause):
    """The host waits until the device has done all that is queued."""
    if STATE.capture is not None:
        STATE.capture.has_failed = True
        raise RuntimeError(
            f"CUDA error: operation not permitted when stream is capturing ({cause})"
        )
    if STATE.sync_debug_mode == "error":
        raise RuntimeError(f"called a synchronizing CUDA operation ({cause})")
    STATE.waits += 1


def check_call(operator, name, arguments):
    """`arguments` is a dict, by the names in the operator's schema."""
    if os.getpid() != STATE.pid:
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess.")
    if STATE.has_asserted:
        raise RuntimeError("CUDA error: device-side assert triggered")
    tensors = tensors_in(arguments)
    if name in _INDEXING:
        _check_indexing(arguments)
    elif name in _COPIES:
        _check_copy(name, arguments)
    elif name not in _TAKE_HOST_TENSORS:
        _check_one_device(operator, name, tensors)
    if name.startswith(("_fused_adam", "_fused_sgd")):
        _check_fused_optimizer(arguments)
    if name in PRODUCTS and not (tensors[0].is_floating_point() or tensors[0].is_complex()):
        raise RuntimeError(f'"{name}_cuda" not implemented for {tensors[0].dtype}')
    has_one_dtype = name in PRODUCTS or name in ("native_layer_norm", "native_group_norm")
    if has_one_dtype and len({tensor.dtype for tensor in tensors}) > 1:
        raise RuntimeError(f"expected scalar type {tensors[0].dtype} but found another ({name})")
    sums_pixels = name == "nll_loss2d_forward" and arguments["reduction"]
    if (name in _NOT_DETERMINISTIC or sums_pixels) and torch.get_deterministic_debug_mode() == 2:
        raise RuntimeError(f"{name}_cuda does not have a deterministic implementation")
    STATE.products += name in PRODUCTS
    if name in _READ_ON_THE_HOST:
        wait(name)


def check_dtype(dtype):
    if not STATE.has_float64 and dtype in (torch.float64, torch.complex128):
        raise TypeError(f"The {STATE.device.type} device doesn't support float64. Use float32.")


def _check_one_device(operator, name, tensors):
    """A CPU tensor without dimensions may be read by an elementwise kernel, and no other may."""
    takes_scalars = name in _TAKE_HOST_SCALARS or torch.Tag.pointwise in operator.tags
    for tensor in (each for each in tensors if each.is_cpu):
        is_written = name.endswith("_") and tensor is tensors[0]
        if tensor.ndim or is_written or not takes_scalars:
            raise _two_devices(name)


def _two_devices(name):
    return RuntimeError(
        "Expected all tensors to be on the same device, but found at least two devices, "
        f"{STATE.device} and cpu! (in {name})"
    )


def _check_indexing(arguments):
    values = arguments.get("values")
    if arguments["self"].is_cpu:
        raise RuntimeError("indices should be either on cpu or on the indexed tensor's device")
    if values is not None and values.is_cpu and values.ndim:
        raise _two_devices("index_put")
    for index in tensors_in(arguments["indices"]):
        if index.is_cpu or (index.dtype == torch.bool and (values is None or values.ndim)):
            wait("an index that is a mask or a CPU tensor")


def _check_copy(name, arguments):
    own = arguments["self"]
    if name == "copy_":
        source, target, dtype = arguments["src"], own.device, own.dtype
    else:
        source, target, dtype = own, arguments.get("device") or own.device, arguments.get("dtype")
    if not isinstance(source, Tensor):
        return
    if not source.is_cpu:
        check_dtype(dtype)  # The device makes the cast, even in a copy to the host.
    may_overlap = arguments.get("non_blocking") and STATE.capture is None
    if source.device.type != target.type and not may_overlap:
        wait(f"a copy to {target.type}")


def _check_fused_optimizer(arguments):
    steps = arguments.get("state_steps", [])
    scalars = [arguments.get(name) for name in ("lr", "grad_scale", "found_inf")]
    if any(tensor.dtype != torch.float32 for tensor in tensors_in([steps, scalars])):
        raise RuntimeError("expected scalar type Float in a fused optimizer's scalars")
    lists = [v for v in arguments.values() if isinstance(v, list) and v and v is not steps]
    for row in zip(*lists, strict=True):
        is_dense = all(map(torch.ops.aten.is_non_overlapping_and_dense, row))
        if len(set(map(_layout, row))) > 1 or not is_dense or row[0].dtype != lists[0][0].dtype:
            raise RuntimeError("params, grads and state must have same dtype, device, and layout")


def _layout(tensor):
    strides = (step for step, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1)
    return tensor.dtype, tensor.shape, *strides
