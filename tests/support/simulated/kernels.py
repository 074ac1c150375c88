"""The device's kernels: each checks the rules, and then runs the CPU's on the same memory."""

import contextlib
import functools
import re

import torch
from torch import Tensor

from support.simulated import memory, rules
from support.simulated.arguments import mapped, tensors_in
from support.simulated.composites import COMPOSITES
from support.simulated.state import STATE

_CPU = torch.device("cpu")
_VIEWS = {
    *("as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex"),
    *("set_", "is_set_to"),
}
# These have one kernel for all devices, which would choose a way that needs the driver.
_GENERIC = {"convolution", "convolution_backward", "copy_", "_to_copy", "native_group_norm"}
_BAD_INDEX = re.compile(r"(Target|index) -?\d+ is out of bounds|out of range in self")


def register(key):
    """Give every operator a kernel under a dispatch key. They last as long as the result does."""
    libraries = {space: torch.library.Library(space, "IMPL") for space in ("aten", "torchvision")}
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for full_name in torch._C._dispatch_get_all_op_names():
        space, _, rest = full_name.partition("::")
        name, _, overload = rest.partition(".")
        if space in libraries and (
            has_kernel(full_name, "CUDA") or has_kernel(full_name, "CPU") or name in _GENERIC
        ):
            operator = getattr(getattr(getattr(torch.ops, space), name), overload or "default")
            if kernel := _kernel_for(operator, name, key):
                libraries[space].impl(operator, kernel, key)
    aten = libraries["aten"]
    for name, function in COMPOSITES.items():
        aten.impl(name, function, key)
        aten.impl(name, function, f"Autograd{key}")
    if key != "CUDA":
        # So that `module.to` keeps its parameters, as it does on CUDA.
        aten.impl("_has_compatible_shallow_copy_type", lambda *_: True, "CompositeImplicitAutograd")
        libraries["_"] = torch.library.Library("_", "IMPL")
        libraries["_"].fallback(torch.library.fallthrough_kernel, f"Autocast{key}")
    return list(libraries.values())


def _kernel_for(operator, name, key):
    """None where PyTorch's own kernel needs no driver."""
    if name.startswith(("_use_cudnn", "_use_miopen")):
        return lambda *_: False
    if name in _VIEWS:
        return None if key == "CUDA" else functools.partial(operator.redispatch, memory.CPU_KEY)
    return None if name in ("is_pinned", "record_stream") else _Kernel(operator, name)


class _Kernel:
    def __init__(self, operator, name):
        self._operator, self._name = operator, name
        parameters = operator._schema.arguments
        self._parameters = [each.name for each in parameters]
        self._written = [p.name for p in parameters if p.alias_info and p.alias_info.is_write]
        if name == "native_batch_norm":  # Its schema doesn't say so.
            self._written += ["running_mean", "running_var"]
        takes_numbers = torch._C._should_allow_numbers_as_tensors(name)
        self._only_tensors = [
            each.name for each in parameters if str(each.type) == "Tensor" and not takes_numbers
        ]
        self._returns_several = len(operator._schema.returns) > 1

    def __call__(self, *args, **kwargs):
        with (
            torch._C._AutoDispatchBelowADInplaceOrView(),
            torch._C.DisableTorchFunction(),
            torch._C._DisableAutocast(),
        ):
            return self._run(args, kwargs)

    def _run(self, args, kwargs):
        arguments = dict(zip(self._parameters, args, strict=False)) | kwargs
        rules.check_call(self._operator, self._name, arguments)
        twins = _Twins()
        args, kwargs = mapped(twins.on_host, args), mapped(twins.on_host, kwargs)
        kwargs.pop("pin_memory", None)
        # A number that was given for a tensor arrives as a number, which needs another overload.
        has_number = any(
            isinstance(arguments.get(name), int | float | complex) for name in self._only_tensors
        )
        compute = functools.partial(self._compute, has_number, args, kwargs)
        if STATE.capture is not None:
            written = mapped(twins.on_host, [arguments.get(name) for name in self._written])
            STATE.capture.before_writing(tensors_in(written))
        with _asserting_on_the_device():
            result = compute()
        if self._written:
            twins.follow_resizes()
        if STATE.capture is not None and not self._name.startswith("empty"):
            STATE.capture.add(compute, [] if self._name.endswith("_") else tensors_in(result))
        target = arguments.get("device")
        if self._name == "_to_copy" and target is not None and target.type in ("cpu", "meta"):
            return result.to(target)
        result = mapped(twins.on_device, result)
        return tuple(result) if self._returns_several else result

    def _compute(self, has_number, args, kwargs):
        name = self._name
        operator = self._operator.overloadpacket if has_number else self._operator
        if name in ("_softmax", "_log_softmax") and args[2]:  # Only CUDA has `half_to_float`.
            return operator(args[0].float(), args[1], False, **kwargs)
        if name in ("_softmax_backward_data", "_log_softmax_backward_data") and not kwargs:
            return operator(*args[:3], args[0].dtype).to(args[3])
        sums_in_fp32 = (name in rules.PRODUCTS or "_aa" in name) and "out" not in kwargs
        if sums_in_fp32 and args[0].dtype in (torch.float16, torch.bfloat16):
            wide = mapped(lambda value: value.float() if isinstance(value, Tensor) else value, args)
            return mapped(
                lambda t: t if t is None else t.to(args[0].dtype), operator(*wide, **kwargs)
            )
        if torch.Tag.nondeterministic_seeded in self._operator.tags:
            with _device_generator():
                return operator(*args, **kwargs)
        return operator(*args, **kwargs)


class _Twins:
    """The tensors of one call, each with the CPU tensor on the same memory."""

    def __init__(self):
        self._hosts, self._originals, self._places = {}, {}, []

    def on_host(self, value):
        if isinstance(value, torch.device):
            return _CPU
        if not isinstance(value, Tensor):
            return value
        if id(value) not in self._hosts:
            host = value if value.is_cpu else memory.to_host(value)
            self._hosts[id(value)], self._originals[id(host)] = host, value
            if host is not value:
                self._places.append((value, host, (host.data_ptr(), memory.geometry(host))))
        return self._hosts[id(value)]

    def on_device(self, value):
        if not isinstance(value, Tensor):
            return value
        if id(value) in self._originals:
            return self._originals[id(value)]
        rules.check_dtype(value.dtype)
        return memory.to_device(value)

    def follow_resizes(self):
        for tensor, host, before in self._places:
            if (host.data_ptr(), memory.geometry(host)) != before:
                memory.follow_resize(tensor, host)


@contextlib.contextmanager
def _asserting_on_the_device():
    try:
        yield
    except (IndexError, RuntimeError) as error:
        if not _BAD_INDEX.search(str(error)):
            raise
        STATE.has_asserted = True
        raise RuntimeError("CUDA error: device-side assert triggered") from error


@contextlib.contextmanager
def _device_generator():
    """Inside, the CPU's kernels draw from the device's generator."""
    if STATE.generator_is_capturing and STATE.capture is None:
        raise RuntimeError("Offset increment outside graph capture encountered unexpectedly.")
    hosts = torch.get_rng_state()
    torch.set_rng_state(STATE.generator.get_state())
    try:
        yield
    finally:
        STATE.generator.set_state(torch.get_rng_state())
        torch.set_rng_state(hosts)
