"""Records the operators that a block runs on real tensors, as a graph that can be run again."""

import contextlib
import contextvars
import hashlib
import operator
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import FunctionType
from typing import Any, NoReturn

import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from truestep._support import private
from truestep._support.function_modes import BACKWARD, without_dispatch
from truestep._support.tensors import bytes_of, host_bytes
from truestep._support.tree import leaves_in, map_tensors, tensors_in

aten = torch.ops.aten

_IS_RECORDING = contextvars.ContextVar("is_recording", default=False)

_ARGUMENTS = (
    *(Tensor, int, float, complex, str, type(None)),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)
_PASS_CALLS_ON = (
    "torch._",
    "torch.overrides",
    "torch.utils._",
    "torch.nn.functional",
    "truestep._",
)
_READS_MEMORY = ("tolist", "numpy", "__array__", "__dlpack__", "_pad_packed_sequence")
_MAKES_TENSOR = ("tensor", "as_tensor", "asarray", "new_tensor")


def is_recording() -> bool:
    """Return whether this thread's operators are being recorded in a `Trace`."""
    return _IS_RECORDING.get()


def is_readable(tensor: Tensor) -> bool:
    """Return whether Python can read the tensor's values without waiting or spoiling a graph."""
    return tensor.is_cpu and not torch.compiler.is_compiling() and not _IS_RECORDING.get()


class Untraceable(RuntimeError):
    """Raised where code does what a graph would not repeat. The message says what that is."""


def forbid_in_traces(what: str) -> None:
    """Raise inside a trace, which would keep the present value of `what` for good."""
    if not torch.compiler.is_compiling() and _IS_RECORDING.get():
        raise Untraceable(f"it reads {what}, which a replay would not read again")


class Undoable(private.TorchDispatchMode):
    """Copies each tensor from outside as an operator first uses it, to undo the block's writes.

    It copies tensors that are only read too, since BatchNorm doesn't declare that it writes.
    """

    def __init__(self) -> None:
        super().__init__()
        self._known: Any = WeakTensorKeyDictionary()
        self._originals: list[tuple[Tensor, Tensor]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for tensor in filter(_is_plain, tensors_in((args, kwargs))):
            if tensor not in self._known and func is not aten.lift_fresh.default:
                self._known[tensor] = True
                self._originals.append((tensor, tensor.clone()))
        result = func(*args, **(kwargs or {}))
        self._known.update((tensor, True) for tensor in tensors_in(result))
        return result

    def undo(self) -> None:
        for tensor, original in reversed(self._originals):
            if not bytes_of(tensor).equal(bytes_of(original)):
                tensor.detach().copy_(original)


class Trace(private.TorchDispatchMode):
    """A graph of the operators that really run inside `recording`, the backward pass's included.

    Unlike `make_fx`, it makes an input of each tensor that the block finds, and never a constant.
    """

    def __init__(self) -> None:
        super().__init__()
        self._graph = fx.Graph()
        self._nodes: Any = WeakTensorKeyDictionary()
        self._inputs: dict[fx.Node, Tensor] = {}
        self._objection: Untraceable | None = None
        self._generator = torch.get_rng_state()

    @contextlib.contextmanager
    def recording(self, arguments: Sequence[Tensor]) -> Iterator[None]:
        """Record the block. `arguments` become the graph's first inputs, used or not."""
        self._arguments = list(map(self._node_of, arguments))
        token = _IS_RECORDING.set(True)
        try:
            with torch.compiler.set_stance("force_eager"), _HiddenReads(self.refuse), self:
                yield
        except Exception:
            if self._objection is None:
                raise
        finally:
            _IS_RECORDING.reset(token)
        if self._objection is not None:  # The block may have caught it, or raised another for it.
            raise self._objection

    def refuse(self, reason: str) -> NoReturn:
        self._objection = self._objection or Untraceable(reason)
        raise Untraceable(reason)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace == "profiler":
            return func(*args, **kwargs)
        if not all(map(_is_plain, tensors_in((args, kwargs)))):
            self.refuse("it has a sparse tensor, or a subclass of Tensor")
        if func is aten.mkldnn_rnn_layer.default:
            self.refuse("an LSTM's kernel has no backward pass outside of autograd")
        if _depends_on_values(func, args):
            self.refuse(_hands_over(func.__name__.partition(".")[0]))
        if not all(isinstance(leaf, _ARGUMENTS) for leaf in leaves_in((args, kwargs))):
            self.refuse(f"{_caller()} gives {func.__name__} an object such as a generator")
        draws = torch.Tag.nondeterministic_seeded in func.tags
        if draws and not self._generator.equal(torch.get_rng_state()):
            self.refuse("it sets the generator back, as for dropout in a recomputed block")
        if func is aten.lift_fresh.default:  # `torch.tensor` has just made its argument.
            node = self._graph.call_function(aten.clone.default, (self._node_of(args[0].clone()),))
            node.meta["values"] = hashlib.sha256(host_bytes(args[0]).data).hexdigest()
        else:
            node = self._graph.call_function(func, *map_tensors(self._node_of, (args, kwargs)))
        result = func(*args, **kwargs)
        self._note(result, node)
        if draws:
            self._generator = torch.get_rng_state()
        return result

    def _node_of(self, tensor: Tensor) -> fx.Node:
        """Return the node that made a tensor. One from before the block becomes an input."""
        if tensor not in self._nodes:
            node = self._nodes[tensor] = self._graph.placeholder(f"input_{len(self._inputs)}")
            node.meta["values"] = tensor.shape, tensor.stride(), tensor.dtype
            self._inputs[node] = tensor
        return self._nodes[tensor]

    def _note(self, result: Any, node: fx.Node) -> None:
        if isinstance(result, Tensor):
            self._nodes[result] = node
        elif isinstance(result, list | tuple):
            for index, each in enumerate(result):
                self._note(each, self._graph.call_function(operator.getitem, (node, index)))

    def finish(self, outputs: Sequence[Tensor]) -> tuple[fx.GraphModule, list[Tensor]]:
        """Return the graph as a module that returns `outputs`, and the tensors to call it with."""
        graph = self._graph
        graph.output([self._node_of(each) for each in outputs])
        graph.eliminate_dead_code(lambda node: node.is_impure() or _updates_statistics(node))
        for node in reversed(list(self._inputs)):
            if not (node.users or node in self._arguments):
                del self._inputs[node]
                graph.erase_node(node)
            elif node is not (first := next(iter(graph.nodes))):
                first.prepend(node)
        return fx.GraphModule(torch.nn.Module(), graph), list(self._inputs.values())

    def digest(self) -> str:
        """Return a checksum of the finished graph's operators and constants, in any order.

        It leaves out how the operators are connected, so it only shows that two graphs differ.
        """
        calls = (
            (node.target if node.op == "call_function" else "", node.args, node.kwargs, node.meta)
            for node in self._graph.nodes
        )
        lines = sorted(repr(fx.node.map_arg(call, lambda _: None)) for call in calls)
        return hashlib.sha256("\n".join(lines).encode()).hexdigest()


def _hands_over(name: str) -> str:
    name = "item" if name == "_local_scalar_dense" else name
    return f"{_caller()} calls {name}, which gives Python a number or shape that the data decides"


def _caller() -> str:
    """Return the file and line of the innermost call that is not one of PyTorch's dispatch."""
    frame, line = next(
        (frame, line)
        for frame, line in traceback.walk_stack(None)
        if not frame.f_globals.get("__name__", "").startswith(_PASS_CALLS_ON)
        and frame.f_code.co_name != "__torch_function__"
    )
    return f"line {line} of {Path(frame.f_code.co_filename).name}"


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided


def _depends_on_values(func: Any, args: Any) -> bool:
    """Return whether an operator gives Python a number, or a shape, that depends on values."""
    if func is aten.index.Tensor:
        return any(index.dtype in (torch.bool, torch.uint8) for index in tensors_in(args[1]))
    tags = torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape
    return any(tag in func.tags for tag in tags) or "pack_padded" in func.__name__


def _updates_statistics(node: fx.Node) -> bool:
    """Return whether a node is BatchNorm, whose schema doesn't admit that it writes to buffers."""
    return node.target is aten.native_batch_norm.default


class _HiddenReads(TorchFunctionMode):
    """Calls `refuse` at calls that read or replace a tensor without any operator."""

    def __init__(self, refuse: Callable[[str], NoReturn]) -> None:
        super().__init__()
        self._refuse = refuse

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name in _READS_MEMORY or _takes_numbers(name, [*args, *kwargs.values()]):
            self._refuse(_hands_over(name))
        if func == Tensor.data.__set__:  # type: ignore[attr-defined]
            self._refuse(f"{_caller()} assigns to a tensor's .data")
        if name in BACKWARD and isinstance(func, FunctionType):
            with self:  # For gradient hooks, and the backward pass of autograd Functions.
                return without_dispatch(func)(*args, **kwargs)
        return func(*args, **kwargs)


def _takes_numbers(name: str, arguments: list[Any]) -> bool:
    """Return whether a call turns tensors into numbers, as `torch.tensor([a, b])` does."""
    if name in ("__getitem__", "__setitem__"):
        indices = arguments[1] if type(arguments[1]) is tuple else arguments[1:2]
        return any(type(index) is list and tensors_in(index) for index in indices)
    if name == "tensor_split":
        return len(tensors_in(arguments)) > 1
    containers = [each for each in arguments if not isinstance(each, Tensor)]
    return name in _MAKES_TENSOR and bool(tensors_in(containers))
