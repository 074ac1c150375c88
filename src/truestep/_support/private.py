"""Every use of a name that PyTorch keeps private, so that an upgrade has one file to check."""

import contextlib
import operator
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer, _muon
from torch.optim import optimizer as optimizer_module
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

foreach_abs, foreach_div = torch._foreach_abs, torch._foreach_div
foreach_add, foreach_add_ = torch._foreach_add, torch._foreach_add_
foreach_addcdiv_, foreach_addcmul_ = torch._foreach_addcdiv_, torch._foreach_addcmul_
foreach_clamp_max_, foreach_clamp_min_ = torch._foreach_clamp_max_, torch._foreach_clamp_min_
foreach_copy_, foreach_div_ = torch._foreach_copy_, torch._foreach_div_
foreach_lerp_, foreach_maximum_ = torch._foreach_lerp_, torch._foreach_maximum_
foreach_mul_, foreach_neg = torch._foreach_mul_, torch._foreach_neg
foreach_norm, foreach_sqrt = torch._foreach_norm, torch._foreach_sqrt
flatten_dense_tensors = torch._C._nn.flatten_dense_tensors
unflatten_dense_tensors = torch._C._nn.unflatten_dense_tensors
fused_adam_, fused_adamw_, fused_sgd_ = torch._fused_adam_, torch._fused_adamw_, torch._fused_sgd_
newton_schulz, muon_rate = _muon._zeropower_via_newtonschulz, _muon._adjust_lr

BatchNorm = nn.modules.batchnorm._BatchNorm
NormBase = nn.modules.batchnorm._NormBase
Convolution = nn.modules.conv._ConvNd
DropoutLayer = nn.modules.dropout._DropoutNd
LossModule = nn.modules.loss._Loss

FFT_FUNCTIONS = torch._C._fft  # type: ignore[attr-defined]
LINALG_FUNCTIONS = torch._C._linalg  # type: ignore[attr-defined]
TORCH_FUNCTIONS = torch._C._VariableFunctions

without_function_modes = torch._C.DisableTorchFunction


def without_innermost_mode(kind: type) -> contextlib.AbstractContextManager[Any]:
    """Inside, the innermost function mode is off, if it is of that class."""
    is_on = not torch.compiler.is_compiling() and isinstance(
        torch.overrides._get_current_function_mode(), kind
    )
    return torch.overrides._pop_mode_temporarily() if is_on else contextlib.nullcontext()


def is_compiled(module: nn.Module) -> bool:
    """Whether it came from `torch.compile`, or its own `compile` was called."""
    return module._compiled_call_impl is not None or "_orig_mod" in module._modules


never_compiled = torch._disable_dynamo
"""`torch.compiler.disable`, without importing the compiler."""


def version(tensor: Tensor) -> int:
    """A number that rises with each write to the tensor."""
    return tensor._version


def mark_copy_on_write(tensor: Tensor) -> bool:
    """Mark its memory, if that can be. The lazy copy is dropped, so a write will move nothing."""
    try:
        torch._lazy_clone(tensor.detach())
    except RuntimeError:
        return False
    return True


is_copy_on_write = torch._C._is_cow_tensor  # type: ignore[attr-defined]


def versions(tensors: Iterable[Tensor]) -> list[int]:
    return list(map(operator.attrgetter("_version"), tensors))


def view_base(tensor: Tensor) -> Tensor:
    """The tensor of which this one is a view, or else itself."""
    return tensor if tensor._base is None else tensor._base


def is_sharded(tensor: Tensor) -> bool:
    """Whether this is a DTensor, without the half second that importing that class takes."""
    return hasattr(tensor, "_local_tensor")


def local(tensor: Tensor) -> Tensor:
    """This rank's shard of a DTensor, sharing its memory; any other tensor itself."""
    return getattr(tensor, "_local_tensor", tensor)


def sparse_indices(tensor: Tensor) -> Tensor:
    """The indices of a sparse tensor, which need not be coalesced."""
    return tensor._indices()


def sparse_values(tensor: Tensor) -> Tensor:
    """The values of a sparse tensor, sharing its memory."""
    return tensor._values()


def named_arguments(operation: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a call to one of PyTorch's operators, by name."""
    names = (each.name for each in operation._schema.arguments)
    return dict(zip(names, args, strict=False)) | kwargs


def has_hooks(module: nn.Module) -> bool:
    """Whether a hook of its own sees what the module returns, or the gradient of that."""
    return bool(module._forward_hooks or module._backward_hooks or module._backward_pre_hooks)


def hooks_of(module: nn.Module) -> list[Any]:
    """Its own hooks, before and after each pass."""
    forward = module._forward_pre_hooks, module._forward_hooks
    backward = module._backward_pre_hooks, module._backward_hooks
    return [hook for table in (*forward, *backward) for hook in table.values()]


def parameter_table(module: nn.Module) -> dict[str, Any]:
    """The dict in which a module keeps its own parameters."""
    return module._parameters


def buffer_table(module: nn.Module) -> dict[str, Any]:
    """The dict in which a module keeps its own buffers."""
    return module._buffers


def is_saved_buffer(module: nn.Module, name: str) -> bool:
    """Whether `state_dict` has the module's buffer of that name, once it is set."""
    return name not in module._non_persistent_buffers_set


def spectral_norm_vectors(module: nn.Module) -> list[Tensor]:
    """The buffers of the power iteration, under either of PyTorch's two ways to apply that norm."""
    hooks = module._forward_pre_hooks.values()
    prefixes = [hook.name for hook in hooks if type(hook).__name__ == "SpectralNorm"]  # type: ignore[attr-defined]
    prefixes += [""] if isinstance(module, nn.utils.parametrizations._SpectralNorm) else []
    names = [prefix + suffix for prefix in prefixes for suffix in ("_u", "_v")]
    return [buffer for name, buffer in module.named_buffers(recurse=False) if name in names]


def has_fused_kernels(device: torch.device) -> bool:
    """Whether a backend implements the fused optimizers, which only a call can show."""
    one = torch.ones((), device=device)
    common: dict[str, Any] = {"lr": one, "found_inf": one, "weight_decay": 0.0, "maximize": False}
    sgd: dict[str, Any] = {"momentum": 0.0, "dampening": 0.0, "nesterov": False}
    adam: dict[str, Any] = {"beta1": 0.9, "beta2": 0.9, "eps": 1.0, "amsgrad": False}
    try:
        fused_sgd_([one], [one], [], is_first_step=False, **common, **sgd)
        for kernel in (fused_adam_, fused_adamw_):
            kernel([one], [one], [one], [one], [], [one], **common, **adam)
    except RuntimeError:
        return False
    return True


def has_plain_step(optimizer: Optimizer) -> bool:
    """Whether `optimizer.step()` is its class's, with no hook and no wrapper but a scheduler's."""
    step = vars(optimizer).get("step")
    return (
        (step is None or hasattr(step, "_wrapped_by_lr_sched"))
        and not optimizer._optimizer_step_pre_hooks
        and not optimizer._optimizer_step_post_hooks
        and not optimizer_module._global_optimizer_pre_hooks
        and not optimizer_module._global_optimizer_post_hooks
    )


def mark_stepped(optimizer: Optimizer) -> None:
    """Keep schedulers from warning that `optimizer.step()` was never called."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


def forward_hooks(modules: Iterable[nn.Module]) -> list[tuple[dict[int, Any], int]]:
    """Each hook before or after their `forward`, as a dict and a key that no other hook has."""
    tables = (table for m in modules for table in (m._forward_pre_hooks, m._forward_hooks))
    return [(table, key) for table in tables for key in table]


@contextlib.contextmanager
def without_hooks(hooks: Iterable[tuple[dict[int, Any], int]]) -> Iterator[None]:
    """Inside, these of `forward_hooks` do nothing. They keep their places in the order."""
    functions = [(table, key, table[key]) for table, key in hooks]
    for table, key, _ in functions:
        table[key] = lambda *_: None
    try:
        yield
    finally:
        for table, key, function in functions:
            table[key] = function


def without_sharding_hooks(modules: Iterable[nn.Module]) -> contextlib.AbstractContextManager[None]:
    """Let modules under `fully_shard` be called without gathering or freeing their parameters."""
    from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState

    return without_hooks(
        (table, key)
        for table, key in forward_hooks(modules)
        if isinstance(getattr(table[key], "__self__", None), FSDPState)
    )


def default_store() -> Any:
    """The key-value store of the default process group."""
    return dist.distributed_c10d._get_default_store()


@contextlib.contextmanager
def uncast_backward_graphs() -> Iterator[None]:
    """The compiler, if it is in use, assumes that the backward pass runs under autocast too."""
    config = sys.modules.get("torch._functorch.config")
    with config.patch(backward_pass_autocast="off") if config else contextlib.nullcontext():
        yield
