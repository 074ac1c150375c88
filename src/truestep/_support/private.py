"""The uses of names that PyTorch keeps private, so that an upgrade has few files to check.

The others are in the `private_*.py` files beside this one, and a test keeps it so.
"""

import contextlib
import datetime
import functools
import itertools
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
from torch.utils.hooks import RemovableHandle

foreach_abs, foreach_div = torch._foreach_abs, torch._foreach_div
foreach_add, foreach_add_ = torch._foreach_add, torch._foreach_add_
foreach_addcdiv_, foreach_addcmul_ = torch._foreach_addcdiv_, torch._foreach_addcmul_
foreach_clamp_max_, foreach_clamp_min_ = torch._foreach_clamp_max_, torch._foreach_clamp_min_
foreach_copy_, foreach_div_ = torch._foreach_copy_, torch._foreach_div_
foreach_lerp_, foreach_maximum_ = torch._foreach_lerp_, torch._foreach_maximum_
foreach_mul_, foreach_neg = torch._foreach_mul_, torch._foreach_neg
foreach_mul = torch._foreach_mul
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

TO_COPY, UNSAFE_VIEW = torch.ops.aten._to_copy, torch.ops.aten._unsafe_view
"""The ATen operators behind `Tensor.to`, and behind a view that autograd doesn't track as one."""

MODULE_CACHES = {"_compiled_call_impl", "_flat_weights", "_flat_weight_refs"}
"""The attributes in which `Module.compile` and the RNNs keep values derived from the module."""

COMPILER_PREFIX = "_dynamo"
"""The start of the names of the attributes that the compiler puts on modules and tensors."""

COMPILING_MODULES = ("torch._dynamo.convert_frame", "torch._inductor.compile_fx")
"""The modules that are on the stack while `torch.compile` compiles, and not while its code runs."""

DISPATCHING_MODULES = ("torch._ops", "torch._tensor")
"""The modules whose functions only pass a call on to an operator."""

LAST_RATES = "_last_lr"
"""The key of a scheduler's `state_dict` that has the rate of each parameter group."""

SCHEDULER_PROGRESS = ("last_epoch", LAST_RATES, "_step_count")
"""The keys of a scheduler's `state_dict` that change as it steps."""

NESTED_SCHEDULERS = "_schedulers"
"""The key under which `SequentialLR` and `ChainedScheduler` keep their schedulers."""

without_function_modes = torch._C.DisableTorchFunction
without_autocast = torch._C._DisableAutocast


def without_innermost_mode(kind: type) -> contextlib.AbstractContextManager[Any]:
    """Return a context that suspends the innermost torch function mode, if that is a `kind`."""
    is_on = not torch.compiler.is_compiling() and isinstance(
        torch.overrides._get_current_function_mode(), kind
    )
    return torch.overrides._pop_mode_temporarily() if is_on else contextlib.nullcontext()


def is_compiled(module: nn.Module) -> bool:
    """Return whether a module came from `torch.compile`, or its `compile` method was called."""
    return module._compiled_call_impl is not None or "_orig_mod" in module._modules


def replace_call(module: nn.Module, function: Any) -> None:
    """Make calling the module call `function`, and neither its `forward` nor any hook."""
    module._compiled_call_impl = function


never_compiled = torch._disable_dynamo
"""A decorator like `torch.compiler.disable`, which doesn't import the compiler."""

compiled_only_within = functools.partial(torch._disable_dynamo, recursive=False)
"""A decorator that keeps the compiler out of a function, but not out of the functions it calls."""

assume = torch._check
"""Raises if a condition on sizes is false, and lets the compiler rely on it."""


def is_compiler_imported() -> bool:
    """Return whether the compiler has been imported. Until then, no code can be compiled."""
    return "torch._dynamo" in sys.modules


def compiler_error() -> type[Exception]:
    """Return what a function from `torch.compile` raises if it can't be compiled."""
    from torch._dynamo import exc

    return exc.TorchDynamoException


def operator_namespace(func: Any) -> str:
    """Return the library of a `torch.ops` operator, or "aten" for any other function."""
    return getattr(func, "_qualified_op_name", "aten").partition("::")[0]


def version(tensor: Tensor) -> int:
    """Return the tensor's version counter, which rises with each in-place operation on it."""
    return tensor._version


def mark_copy_on_write(tensor: Tensor) -> bool:
    """Mark the tensor's storage as copy-on-write, and return whether that was possible.

    The lazy clone that sets the mark is dropped at once, so a later write copies nothing.
    """
    try:
        torch._lazy_clone(tensor.detach())
    except RuntimeError:
        return False
    return True


is_copy_on_write = torch._C._is_cow_tensor  # type: ignore[attr-defined]


def versions(tensors: Iterable[Tensor]) -> list[int]:
    return list(map(operator.attrgetter("_version"), tensors))


def view_base(tensor: Tensor) -> Tensor:
    """Return the tensor that `tensor` is a view of, or `tensor` itself if it is not a view."""
    return tensor if tensor._base is None else tensor._base


def is_sharded(tensor: Tensor) -> bool:
    """Return whether a tensor is a DTensor, without importing that class, which takes 0.5 s."""
    return hasattr(tensor, "_local_tensor")


def is_fake(tensor: Tensor) -> bool:
    """Return whether a tensor has a shape but no values, as in a trace."""
    return tensor.is_meta or isinstance(tensor, torch._subclasses.FakeTensor)


def local(tensor: Tensor) -> Tensor:
    """Return this rank's shard of a DTensor, sharing its memory, or any other tensor unchanged."""
    return getattr(tensor, "_local_tensor", tensor)


def sparse_indices(tensor: Tensor) -> Tensor:
    """Return the indices of a sparse tensor, which need not be coalesced."""
    return tensor._indices()


def sparse_values(tensor: Tensor) -> Tensor:
    """Return the values of a sparse tensor, sharing its memory. It need not be coalesced."""
    return tensor._values()


def named_arguments(operation: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments of a call to an ATen operator as a dict, by their schema's names."""
    names = (each.name for each in operation._schema.arguments)
    return dict(zip(names, args, strict=False)) | kwargs


def has_hooks(module: nn.Module) -> bool:
    """Return whether a hook on this module sees the module's output, or that output's gradient."""
    return bool(module._forward_hooks or module._backward_hooks or module._backward_pre_hooks)


def hooks_of(module: nn.Module) -> list[Any]:
    """Return the forward and backward hooks and pre-hooks that are registered on this module."""
    forward = module._forward_pre_hooks, module._forward_hooks
    backward = module._backward_pre_hooks, module._backward_hooks
    return [hook for table in (*forward, *backward) for hook in table.values()]


def tables_of_layers_and_hooks(modules: Iterable[nn.Module]) -> list[dict[Any, Any]]:
    """Return the live dicts of the modules' children and hooks, and of the global hooks."""
    kinds = "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"
    tables = [getattr(nn.modules.module, f"_global{kind}") for kind in kinds]
    tables += [vars(module).get(kind) for module in modules for kind in ("_modules", *kinds)]
    return [table for table in tables if isinstance(table, dict)]


def gradient_hook_tables(tensors: Iterable[Tensor]) -> Iterator[dict[int, Any] | None]:
    """Yield the dicts of the hooks on each tensor's gradient. One that was never made is None."""
    kinds = operator.attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")
    return itertools.chain.from_iterable(map(kinds, tensors))


def parameter_table(module: nn.Module) -> dict[str, Any]:
    """Return the live dict of a module's direct parameters, which includes those set to None."""
    return _as_dict(module._parameters)


def buffer_table(module: nn.Module) -> dict[str, Any]:
    """Return the live dict of a module's direct buffers, which includes those set to None."""
    return _as_dict(module._buffers)


def add_load_hook(module: nn.Module, hook: Any) -> RemovableHandle:
    """Add a hook that runs before `load_state_dict` loads this module's tensors.

    A TorchScript module runs such hooks, but its `register_load_state_dict_pre_hook` raises.
    """
    hooks = module._load_state_dict_pre_hooks
    handle = RemovableHandle(hooks)
    hooks[handle.id] = nn.modules.module._WrappedHook(hook, module)
    return handle


def _as_dict(table: Any) -> dict[str, Any]:
    """Return a module's `_parameters` or `_buffers` as a dict.

    A TorchScript module has a wrapper there. For it, each call refreshes and returns the same copy,
    and assigning to that copy does not change the module.
    """
    if isinstance(table, dict):
        return table
    tensors = vars(table).setdefault("_truestep_tensors", {})
    tensors.update(table.items())
    return tensors


def is_saved_buffer(module: nn.Module, name: str) -> bool:
    """Return whether a buffer of this name would be in `state_dict`, that is, is persistent."""
    return name not in module._non_persistent_buffers_set


def spectral_norm_vectors(module: nn.Module) -> list[Tensor]:
    """Return a module's `u` and `v` buffers of spectral norm, as a hook or a parametrization."""
    hooks = module._forward_pre_hooks.values()
    prefixes = [hook.name for hook in hooks if type(hook).__name__ == "SpectralNorm"]  # type: ignore[attr-defined]
    prefixes += [""] if isinstance(module, nn.utils.parametrizations._SpectralNorm) else []
    names = [prefix + suffix for prefix in prefixes for suffix in ("_u", "_v")]
    return [buffer for name, buffer in module.named_buffers(recurse=False) if name in names]


def has_fused_kernels(device: torch.device) -> bool:
    """Return whether the device has the fused SGD, Adam and AdamW kernels, by calling each."""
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
    """Return whether `optimizer.step` has no hook, and no wrapper other than a scheduler's."""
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
    """Return the modules' forward hooks and pre-hooks, each as its dict and its unique key."""
    tables = (table for m in modules for table in (m._forward_pre_hooks, m._forward_hooks))
    return [(table, key) for table in tables for key in table]


@contextlib.contextmanager
def without_hooks(hooks: Iterable[tuple[dict[int, Any], int]]) -> Iterator[None]:
    """Disable the given results of `forward_hooks` inside a block, keeping the hooks' order."""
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


def set_group_timeout(timeout: datetime.timedelta, group: Any = None) -> None:
    """Set a process group's timeout. The function is private in the oldest supported release."""
    (getattr(dist, "set_timeout", None) or dist.distributed_c10d._set_pg_timeout)(timeout, group)


def group_timeout(device: torch.device) -> datetime.timedelta | None:
    """Return the default process group's timeout on `device`, if its backend tells it."""
    world: Any = dist.group.WORLD
    with contextlib.suppress(AttributeError, RuntimeError):
        return world._get_backend(device).options._timeout
    return None


def default_store() -> Any:
    """Return the key-value store of the default process group."""
    return dist.distributed_c10d._get_default_store()


@contextlib.contextmanager
def uncast_backward_graphs() -> Iterator[None]:
    """Make graphs that are compiled inside the block run their backward pass without autocast.

    By default the compiler assumes that the backward pass runs under the forward pass's autocast.
    """
    # `config.patch` would define a class at each call, which shows in a small network's step.
    config: Any = sys.modules.get("torch._functorch.config")
    if config is None:
        yield
        return
    before = config.backward_pass_autocast
    try:
        config.backward_pass_autocast = "off"
        yield
    finally:
        config.backward_pass_autocast = before
