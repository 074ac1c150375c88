"""Running one module's `forward` on `meta` tensors, to see which linear layers can be split.

In `down(f(gate(x)) * up(x))`, with `f` elementwise, each hidden feature depends on one output of
`gate` and one of `up`. So ranks can divide the hidden features, and add up their results of `down`
(Shoeybi et al., 2019, Megatron-LM, section 3).

Layers are split before the trainer has seen a batch, so the inputs of the trace are made up. They
need not fit: only the operations between the layers matter, and any other may fail.
"""

import contextlib
import functools
import inspect
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from truestep._support import private
from truestep._support.stand_ins import is_plain, stand_ins
from truestep._support.tree import map_tensors, tensors_in

_MOST_CONDITIONS, _MOST_UNPACKINGS, _MOST_OPERATIONS = 4, 8, 2000

# An input's dimensions before the last. The extremes are for code that branches on a size. With
# None even shapes and dtypes are unknown, for code that insists on an exact shape.
_USUAL_SHAPES = [(2, 2), (2,), (2, 2, 2), None]
_EXTREME_SHAPES = [(1, 1), (5000, 2), (2, 5000)]
_QUERIES = {"shape", "size", "numel", "dim", "ndim", "dtype", "device", "is_cuda"}

_ELEMENTWISE = {
    getattr(home, spelling.format(name))
    for name in (
        *("add", "sub", "mul", "div", "truediv", "neg", "pow", "square", "sqrt", "abs", "exp"),
        *("erf", "sin", "cos", "clamp", "clip", "float", "contiguous", "dropout", "alpha_dropout"),
        *("relu", "relu6", "leaky_relu", "elu", "celu", "selu", "gelu", "silu", "mish", "tanh"),
        *("sigmoid", "logsigmoid", "softplus", "softsign", "hardtanh", "hardsigmoid", "hardswish"),
        *("tanhshrink", "threshold"),
    )
    for spelling in ("{}", "{}_", "__{}__", "__r{}__", "__i{}__")
    for home in (torch, F, Tensor)
    if callable(getattr(home, spelling.format(name), None))
}
_SAME_FOR_A_SLICE = {"__len__", "dim", "ndim", "dtype", "device"}


class Group(NamedTuple):
    """Linear layers that tensor parallelism splits together, such as those of one MLP.

    The layers in `columns` are split by their output features, and feed those in `rows`, which are
    split by their input features.
    """

    columns: frozenset[nn.Linear]
    rows: frozenset[nn.Linear]

    @property
    def layers(self) -> frozenset[nn.Linear]:
        return self.columns | self.rows


def is_plain_linear(module: nn.Module) -> bool:
    """Return whether the module is exactly an `nn.Linear`, without hooks or further parameters."""
    is_linear = type(module) is nn.Linear and is_plain(module)
    return is_linear and dict(module.named_parameters()).keys() <= {"weight", "bias"}


def find_groups(module: nn.Module, whole: dict[nn.Module, str]) -> set[Group]:
    """Return the groups of linear layers in `module.forward` that tensor parallelism can split.

    `forward` is traced on `meta` tensors: in train and in eval mode, with its optional arguments
    and without, and on inputs of several shapes. A layer that any run shows to be unsafe to split
    is added to `whole`, with the reason. If `forward` raises on every input, the first error is
    raised.
    """
    parameters = inspect.signature(module.forward).parameters.values()
    optional = tuple(each.name for each in parameters if each.default is None)
    groups = set[Group]()
    for training, absent in itertools.product((True, False), dict.fromkeys([optional, ()])):
        errors, has_worked = [], False
        for leading in (*_USUAL_SHAPES, *_EXTREME_SHAPES):
            if groups or (not has_worked and leading in _USUAL_SHAPES):
                try:
                    groups |= _on_each_path(module, whole, training, absent, leading)
                    has_worked = True
                except Exception as error:
                    errors.append(error)
        if not has_worked:
            raise errors[0]
    return groups


def _on_each_path(module: nn.Module, whole: dict[nn.Module, str], *case: Any) -> set[Group]:
    """Return the splittable groups of layers, over all branches of `module.forward`.

    `meta` tensors have no values, so each condition on a tensor is traced once as True and once as
    False. `case` is the arguments of `_Trace.run`.
    """
    groups = set[Group]()
    pending: list[tuple[list[bool], dict[int, int]]] = [([], {})]
    while pending:
        given, lengths = pending.pop()
        trace = _Trace(module, given, lengths, whole)
        try:
            groups.update(trace.run(*case))
        except (AssertionError, ValueError) as error:
            if unpacked := re.search(r"to unpack \(expected (\d+)", str(error)):
                if trace.operations in lengths or len(lengths) == _MOST_UNPACKINGS:
                    raise
                pending.append((given, lengths | {trace.operations: int(unpacked[1])}))
                continue
            if not trace.answers:  # After a condition, the code has only refused an argument.
                raise
        pending += [
            ([*trace.answers[:n], False], {}) for n in range(len(given), len(trace.answers))
        ]
    return groups


class _MadeUp(Tensor):
    """A `meta` tensor that can stand in for any argument, such as a cache or a model's output.

    Calling it, or reading a public attribute that tensors lack, returns the tensor itself.
    """

    def __getattr__(self, name: str) -> Any:
        return object.__getattribute__(self, name) if name.startswith("_") else self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self

    def __iter__(self) -> Iterator[Tensor]:
        rows = self.unbind()
        return iter(rows if isinstance(rows, tuple) else [rows])


def _made_up(shape: Sequence[int]) -> Tensor:
    return torch.empty(shape, device="meta").as_subclass(_MadeUp)


class _Trace(TorchFunctionMode):
    """One run of a module's `forward`, which follows the outputs of the linear layers.

    A tensor's sources are the layers from whose outputs it was computed elementwise. A submodule
    with parameters or hooks is not entered: its output is made up.

    Args:
        lengths: How many values to return from the operations whose results are unpacked, as in
            `b, c, h, w = x.shape`, by each operation's number. Earlier runs have shown these.

    Attributes:
        answers: The result of each `bool(tensor)` in the run. They are taken from `given`, and are
            True once that is used up.
        operations: The number of operations so far.
    """

    def __init__(
        self,
        module: nn.Module,
        given: list[bool],
        lengths: dict[int, int],
        whole: dict[nn.Module, str],
    ) -> None:
        super().__init__()
        self._module, self._given, self._whole = module, iter(given), whole
        self.answers: list[bool] = []
        self._sources: Any = WeakTensorKeyDictionary()
        self._combined = set[frozenset[nn.Linear]]()
        self._inputs: dict[nn.Linear, frozenset[nn.Linear]] = {}
        self._calls, self._lengths, self.operations = Counter[nn.Module](), lengths, 0
        self._ruled_out: dict[nn.Linear, str] = {}
        self._read = set[nn.Module]()
        self._handed_on: list[Any] = []

    def run(self, training: bool, absent: Sequence[str], leading: Any) -> Iterator[Group]:
        """Run `forward` once on `meta` inputs, and yield the groups of layers that can be split.

        Args:
            absent: The names of the arguments that are passed as None.
            leading: The other arguments' dimensions before the last, or None for unknown shapes.
        """
        module, self._knows_no_shapes, args, kwargs = self._module, leading is None, [], {}
        width = next(m.in_features for m in module.modules() if isinstance(m, nn.Linear))
        self._shape = (*(leading or (2, 2)), width)
        for name, each in inspect.signature(module.forward).parameters.items():
            value = None if name in absent else _made_up(self._shape)
            if each.kind is each.KEYWORD_ONLY:
                kwargs[name] = value
            elif each.kind is not each.VAR_KEYWORD:
                args.append(value)
        with stand_ins(module.modules(), on_meta), torch.set_grad_enabled(training):
            self._holders = {id(p): m for m in module.modules() for p in m.parameters(False)}
            for child in module.modules():
                child.training = training
                if next(child.parameters(), None) is not None or not is_plain(child):
                    private.replace_call(child, functools.partial(self._call, child))
            try:
                with torch.device("meta"), self:
                    self._handed_on.append(module.forward(*args, **kwargs))
            finally:  # This much is certain even if the run has not ended.
                self._whole |= {m: why for m, why in self._ruled_out.items() if not self._inputs[m]}
                self._whole |= dict.fromkeys(self._read, "has a parameter that is read outside it")
            # What is still alive has been returned, stored, or handed to other code.
            for sources in list(self._sources.values()):
                self._rule_out(sources, "has an output that is returned or kept")
        yield from self._groups()

    def _groups(self) -> Iterator[Group]:
        """Yield a `Group` for each linear layer whose input comes elementwise from other linears.

        Those layers' outputs must be used nowhere else. For each layer that is in no group, the
        reason is recorded in `whole`.
        """
        free = {m for m in self._inputs if self._calls[m] == 1 and m not in self._read}
        for row, columns in self._inputs.items():
            group = Group(columns, frozenset([row]))
            readers = [each for each in self._inputs.values() if each & columns]
            if len(readers) > 1 or any(not c <= columns for c in self._combined if c & columns):
                self._rule_out(columns, "has an output that is used in two places")
            elif any(column.out_features != row.in_features for column in columns):
                self._rule_out(columns, "has an output that is broadcast")
            elif columns and group.layers <= free and columns.isdisjoint(self._ruled_out):
                free -= group.layers
                yield group
        for layer in self._inputs:
            if self._calls[layer] > 1:
                self._whole.setdefault(layer, "is called more than once")
            elif layer in free:
                self._whole.setdefault(
                    layer, self._ruled_out.get(layer, "has no partner to split with")
                )

    def _rule_out(self, layers: Iterable[nn.Linear], reason: str) -> None:
        """Record `reason` why `layers` can't be split by output features (columns).

        They may still be split by input features (rows).
        """
        self._ruled_out = dict.fromkeys(layers, reason) | self._ruled_out

    def _sources_of(self, tensors: list[Tensor]) -> frozenset[nn.Linear]:
        return frozenset().union(*(self._sources.get(tensor, ()) for tensor in tensors))

    def _is_unknown(self, tensor: Tensor) -> bool:
        return isinstance(tensor, _MadeUp) and tensor not in self._sources

    def _call(self, child: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
        """Replace a call of the submodule `child`, returning a `meta` tensor of a likely shape.

        For a plain linear layer, this records which layers its input came from. Any other submodule
        makes those layers unfit to be split by output features.
        """
        tensors = tensors_in((args, kwargs))
        self._calls.update(child.modules())
        with private.without_function_modes():
            shape = tensors[0].shape if tensors else self._shape
            if isinstance(child, nn.Linear) and is_plain_linear(child):
                self._inputs[child] = self._sources_of(tensors)
                self._sources[output := _made_up((*shape[:-1], child.out_features))] = {child}
                return output
            self._handed_on.append((args, kwargs))
            reason = f"has an output that goes into {type(child).__name__}"
            self._rule_out(
                self._sources_of(tensors), reason + ("" if is_plain(child) else "'s hooks")
            )
            return _made_up(shape)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        tensors = tensors_in((args, kwargs))
        self.operations += 1
        if self.operations > _MOST_OPERATIONS or len(self.answers) > _MOST_CONDITIONS:
            raise RuntimeError("there are too many operations, or conditions on tensors, to follow")
        result: Any
        if name == "__bool__":
            self.answers.append(result := next(self._given, True))
        elif length := self._lengths.get(self.operations):
            is_size = name in _QUERIES and not self._knows_no_shapes
            result = (2 if is_size else _made_up(self._shape),) * length
        elif self._knows_no_shapes and name != "__len__" and any(map(self._is_unknown, tensors)):
            result = _made_up(self._shape)
        elif func in _ELEMENTWISE and _are_alike(tensors):
            result = _made_up(tensors[0].shape)  # PyTorch's `meta` kernels for these are slow.
        else:
            result = _attempt(func, args, kwargs or {})
        if name == "__bool__" or (name not in _QUERIES and tensors_in(result)):
            self._read.update(self._holders[id(t)] for t in tensors if id(t) in self._holders)

        sources = self._sources_of(tensors)
        if func not in _ELEMENTWISE and name not in _SAME_FOR_A_SLICE:
            self._rule_out(
                sources, f"has an output that goes into `{name}`, which is not elementwise"
            )
        elif not all(tensor in self._sources for tensor in tensors):
            self._rule_out(
                sources, f"has an output that meets a tensor that is not split in `{name}`"
            )
        elif sources and isinstance(result, Tensor):
            self._sources[result] = sources
            self._combined.add(sources)
        return result


def _are_alike(tensors: list[Tensor]) -> bool:
    """Return whether the tensors all have one shape, and the default dtype."""
    dtype = torch.get_default_dtype()
    return len({t.shape for t in tensors}) == 1 and all(t.dtype == dtype for t in tensors)


def _attempt(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Call `func` on new `meta` tensors, so that it changes none. If it fails, make a result up."""
    args, kwargs = map_tensors(on_meta, (args, kwargs))
    with contextlib.suppress(Exception):
        result = func(*args, **kwargs | ({"device": "meta"} if "device" in kwargs else {}))
        if result is not NotImplemented:  # As from comparing a made-up argument with a string.
            return map_tensors(lambda tensor: tensor.as_subclass(_MadeUp), result)
    return _made_up(next((tensor.shape for tensor in tensors_in((args, kwargs))), ()))


def on_meta(tensor: Tensor) -> Tensor:
    """Return a plain `meta` tensor of the same shape and dtype."""
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
