"""A record of one forward and backward pass, operation by operation."""

import collections
import contextlib
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.overrides import TorchFunctionMode

from truestep._support.floats import floats_in
from truestep._support.private import view_base
from truestep.precision.operations import usual_name

_SAMPLE_SIZE = 4096
# The stride of the sample. A prime shares no factor with a tensor's dimensions, so the sample
# spreads over all rows and columns.
_PRIME = 2_654_435_761
_CASTS = ("to", "float")


@dataclass
class Values:
    """A summary of a tensor: its extremes, and a sample from the same positions in every pass."""

    dtype: torch.dtype
    shape: torch.Size
    low: float
    high: float
    sample: Tensor

    @classmethod
    def of(cls, tensor: Tensor, scale: float = 1) -> "Values":
        """The sample is divided by the loss `scale`. The extremes are not: they show overflow."""
        tensor = tensor.detach()
        if tensor.layout != torch.strided:
            tensor = tensor.to_dense()
        count = tensor.numel()
        places = torch.arange(min(count, _SAMPLE_SIZE), device=tensor.device) * _PRIME % count
        sample = tensor.take(places).cpu().double() / scale
        return cls(tensor.dtype, tensor.shape, tensor.amin().item(), tensor.amax().item(), sample)

    @property
    def peak(self) -> float:
        return max(-self.low, self.high)

    @property
    def finite(self) -> bool:
        return math.isfinite(self.low) and math.isfinite(self.high)

    @property
    def kind(self) -> str:
        return "NaN" if math.isnan(self.high) else "inf" if self.high == math.inf else "-inf"

    def error(self, exact: "Values") -> float:
        """The norm of the difference over the norm of `exact`, where that is finite."""
        usable = exact.sample.isfinite()
        difference = (self.sample - exact.sample)[usable].norm()
        return float(difference / exact.sample[usable].norm().clamp(min=1e-300))

    def vanished_share(self, exact: "Values") -> float:
        """The share of the elements of `exact`, other than zeros, that are zero here."""
        present = exact.sample != 0
        return float((present & (self.sample == 0)).sum() / present.sum().clamp(min=1))

    def vanished_energy(self, exact: "Values") -> float:
        """The same share by squared size, in which negligible elements count for nothing."""
        energy = exact.sample.nan_to_num(0, 0, 0).square()
        return float(energy[self.sample == 0].sum() / energy.sum().clamp(min=1e-300))


class Place(NamedTuple):
    """Identifies one call of an operation across passes: the n-th of its name in its module."""

    module: str | None  # a path, or None in the loss
    operation: str
    call: int


@dataclass(eq=False)
class Event:
    """An operation's result, or the gradient that it gave one of its operands.

    `index` numbers the results, or the gradients, of the call at `place`.
    """

    place: Place
    index: int
    values: Values
    backward: bool = False
    # A gradient of a bias or the like. Its true value may be zero, so relative errors mean nothing.
    of_vector: bool = False

    @property
    def key(self) -> tuple[Place, int, bool] | None:
        """Pairs this event with one of another pass. None for a cast, which that pass may lack."""
        return None if self.place.operation in _CASTS else (self.place, self.index, self.backward)


@dataclass
class Trace:
    """The record of one pass: its events in order, and its loss, outputs and gradients.

    Attributes:
        scale: The loss scale of the backward pass.
        loss_source: Where the loss's NaN or inf began, if it has one.
        spoiled_buffers: The buffers that were finite before the pass, and are not after it.
    """

    scale: float
    events: list[Event] = field(default_factory=list)
    loss: float = math.nan
    loss_source: Event | None = None
    outputs: list[Values] = field(default_factory=list)
    gradients: dict[str, Values] = field(default_factory=dict)
    spoiled_buffers: list[str] = field(default_factory=list)

    @property
    def finite(self) -> bool:
        gradients = all(values.finite for values in self.gradients.values())
        return math.isfinite(self.loss) and gradients and not self.spoiled_buffers


class Recorder(TorchFunctionMode):
    """A function mode that adds each operation's results and gradients to a `Trace`.

    Enter it inside the precision's mode, so that it sees operations as the network calls them.
    """

    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self._trace = trace
        self._modules: list[str] = []
        self._calls: collections.Counter[tuple[str | None, str]] = collections.Counter()
        self._watched: set[Node] = set()
        # By id, each tensor with NaN or inf and the event where that began. Holding the tensor
        # keeps Python from reusing its id.
        self._non_finite: dict[int, tuple[Tensor, Event]] = {}

    @contextlib.contextmanager
    def following(self, network: nn.Module) -> Iterator[None]:
        """Keep track of which module is running."""
        paths = {module: path for path, module in network.named_modules()}

        def enter(module: nn.Module, args: Any) -> None:
            self._watch_unseen_nodes(args)
            self._modules.append(paths[module])

        def leave(module: nn.Module, args: Any, output: Any) -> None:
            self._watch_unseen_nodes(output)
            self._modules.pop()

        with contextlib.ExitStack() as hooks:
            for module in paths:
                if not isinstance(module, torch.jit.ScriptModule):
                    hooks.enter_context(module.register_forward_pre_hook(enter, prepend=True))
                    hooks.enter_context(module.register_forward_hook(leave))
            yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = usual_name(getattr(func, "__name__", "operation"))
        if name == "__get__" or "empty" in name:
            return func(*args, **kwargs)
        operands = floats_in((args, kwargs))
        self._watch_unseen_nodes(operands)
        source = self.source_of(operands)
        result = func(*args, **kwargs)
        results = [tensor for tensor in floats_in(result) if tensor.numel()]
        if not results:
            return result
        place = self._place(name)
        self._watch(results, place)
        for index, tensor in enumerate(results):
            # A view of an operand has no values of its own to record.
            if view_base(tensor) is not tensor and any(
                view_base(tensor) is view_base(t) for t in operands if t is not tensor
            ):
                continue
            event = Event(place, index, Values.of(tensor))
            self._trace.events.append(event)
            if not event.values.finite:
                self._non_finite[id(view_base(tensor))] = (view_base(tensor), source or event)
        return result

    def source_of(self, tensors: list[Tensor]) -> Event | None:
        """Where these tensors' NaN or inf began. -inf comes last, as masks hold it on purpose."""
        bases = [id(view_base(tensor)) for tensor in tensors]
        sources = [self._non_finite[base][1] for base in bases if base in self._non_finite]
        return min(sources, key=lambda event: event.values.kind == "-inf", default=None)

    def release(self) -> None:
        """Let go of the graph, whose hooks refer back to the recorder."""
        self._watched.clear()
        self._non_finite.clear()

    def _place(self, operation: str) -> Place:
        module = self._modules[-1] if self._modules else None
        self._calls[module, operation] += 1
        return Place(module, operation, self._calls[module, operation])

    def _watch_unseen_nodes(self, value: Any) -> None:
        """Watch graph nodes that bypassed this mode, such as those of an `autograd.Function`."""
        for tensor in floats_in(value):
            node = tensor.grad_fn
            if node is not None and node not in self._watched:
                self._watch([tensor], self._place(node.name().removesuffix("Backward")))

    def _watch(self, results: list[Tensor], place: Place) -> None:
        """Record the gradients that leave the graph nodes which this operation added.

        They are numbered depth first, an order that the casts among those nodes don't change.
        """
        own: set[Node] = set()
        pending: list[tuple[Node, int]] = []

        def visit(node: Node | None) -> None:
            if node is not None and node not in self._watched:
                own.add(node)
                self._watched.add(node)
                pending.extend((node, slot) for slot in reversed(range(len(node.next_functions))))

        for tensor in results:
            visit(tensor.grad_fn)
        index = itertools.count()
        while pending:
            node, slot = pending.pop()
            target = node.next_functions[slot][0]
            leaf = getattr(target, "variable", None)
            if leaf is not None or (target in self._watched and target not in own):
                of_vector = leaf is not None and leaf.ndim < 2
                node.register_hook(self._hook(place, next(index), slot, of_vector))
            else:
                visit(target)

    def _hook(self, place: Place, index: int, slot: int, of_vector: bool) -> Callable[..., None]:
        def record(gradients: tuple[Tensor | None, ...], _: Any) -> None:
            gradient = gradients[slot]
            inside_forward = bool(self._modules)  # the network takes a gradient of its own
            if inside_forward or gradient is None or not gradient.numel() or gradient.is_complex():
                return
            values = Values.of(gradient, self._trace.scale)
            self._trace.events.append(Event(place, index, values, True, of_vector))

        return record
