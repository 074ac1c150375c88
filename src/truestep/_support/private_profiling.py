"""The private names of PyTorch with which a real pass is observed without being changed."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn

from truestep._support import private
from truestep._support.traces import is_recording

Observer = Callable[[Any, Any, dict[str, Any], Any], None]
"""Is called with an operator's overload, its arguments and keyword arguments, and its result."""

trace_range = torch._C._profiler._RecordFunctionFast
"""Names a block in a trace. Unlike `record_function`, it is no operator that a mode would see."""

is_profiler_on = torch.autograd._profiler_enabled
next_node_number = torch.autograd._get_sequence_nr
"""Returns the number of the next autograd node that this thread will create."""


@functools.cache
def keep_forks_unprofiled() -> None:
    """Make a process that is forked from here on, such as a loader's worker, record no operators.

    It would inherit a running profiler, and collect events for as long as it lives.
    """

    def in_child() -> None:
        if is_profiler_on():
            torch.autograd._enable_record_function(False)

    os.register_at_fork(after_in_child=in_child)


def node_number(node: Any) -> int:
    return node._sequence_nr()


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def call_after_last_node(function: Callable[[], None]) -> None:
    """Call `function` as the running backward pass ends, before DDP waits for its all-reduces."""
    torch.autograd.Variable._execution_engine.queue_callback(function)


def is_tracing() -> bool:
    """Return whether the compiler, `make_fx` or the sink is tracing the running code."""
    proxy_mode = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY)
    return torch.compiler.is_compiling() or proxy_mode is not None or is_recording()


def has_compiled_forward(module: nn.Module) -> bool:
    return hasattr(vars(module).get("forward"), "_torchdynamo_orig_callable")


_BELOW = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
_observers: list[Observer] = []
_kernels = contextlib.ExitStack()
_running = threading.local()
_retired: list[Any] = []
"""The latest kernels, which are kept alive since another thread may still be inside one."""


@contextlib.contextmanager
def observing(operators: Iterable[Any], observer: Observer) -> Iterator[None]:
    """Call `observer` after each of these ATen operators, on any thread, but not for nested calls.

    A dispatch mode would make some operators take another path, and compiled code run eagerly.
    So each operator gets a kernel at the last dispatch key above the device's, which passes the
    call on as it is. Blocks may overlap, and then all observe the operators of the first.
    """
    if not _observers:
        library = _kernels.enter_context(torch.library._scoped_library("aten", "IMPL"))
        _retired.clear()
        for overload in _overloads(operators):
            kernel: Any = functools.partial(_observed, overload)
            if private.is_compiler_imported():
                kernel = private.never_compiled(kernel)
            library.impl(overload, kernel, "BackendSelect", with_keyset=True)
            _retired.append(torch.library.get_kernel(overload, "BackendSelect"))
    _observers.append(observer)
    try:
        yield
    finally:
        _observers.remove(observer)
        if not _observers:
            _kernels.close()


def _overloads(operators: Iterable[Any]) -> Iterator[Any]:
    for packet in operators:
        if getattr(packet, "_qualified_op_name", "").startswith("aten::"):
            yield from (getattr(packet, name) for name in packet.overloads())


def _observed(overload: Any, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    is_nested, _running.is_inside = getattr(_running, "is_inside", False), True
    try:
        result = overload.redispatch(keys & _BELOW, *args, **kwargs)
        if not is_nested:
            with private.without_function_modes():
                for observer in _observers:
                    observer(overload, args, kwargs, result)
    finally:
        _running.is_inside = is_nested
    return result
