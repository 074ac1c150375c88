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
class TensorSummary:
    """A tensor's dtype, shape and extremes, with a sample of up to 4,096 of its elements.

    The sample's positions depend only on the tensor's size, so two passes can be compared.
    """

    dtype: torch.dtype
    shape: torch.Size
    low: float
    high: float
    sample: Tensor

    @classmethod
    def of(cls, tensor: Tensor, scale: float = 1) -> "TensorSummary":
        """Summarise a tensor, or a gradient that carries the loss scale `scale`.

        The sample is divided by `scale`. The extremes are not, since they must show overflow.
        """
        tensor = tensor.detach()
        if tensor.layout != torch.strided:
            tensor = tensor.to_dense()
        count = tensor.numel()
        indices = torch.arange(min(count, _SAMPLE_SIZE), device=tensor.device) * _PRIME % count
        sample = tensor.take(indices).cpu().double() / scale
        return cls(tensor.dtype, tensor.shape, tensor.amin().item(), tensor.amax().item(), sample)

    @property
    def peak(self) -> float:
        return max(-self.low, self.high)

    @property
    def finite(self) -> bool:
        return math.isfinite(self.low) and math.isfinite(self.high)

    @property
    def kind(self) -> str:
        """For a tensor that is not finite, what it holds: "NaN", "inf" or "-inf"."""
        return "NaN" if math.isnan(self.high) else "inf" if self.high == math.inf else "-inf"

    def error(self, exact: "TensorSummary") -> float:
        """Return the relative error by norm against `exact`, over its finite elements."""
        usable = exact.sample.isfinite()
        difference = (self.sample - exact.sample)[usable].norm()
        return float(difference / exact.sample[usable].norm().clamp(min=1e-300))

    def vanished_share(self, exact: "TensorSummary") -> float:
        """Return the share of the non-zero elements of `exact` that are zero in this tensor."""
        present = exact.sample != 0
        return float((present & (self.sample == 0)).sum() / present.sum().clamp(min=1))

    def vanished_energy(self, exact: "TensorSummary") -> float:
        """Return the share of `exact`'s squared norm that lies where this tensor is zero."""
        energy = exact.sample.nan_to_num(0, 0, 0).square()
        return float(energy[self.sample == 0].sum() / energy.sum().clamp(min=1e-300))


class CallSite(NamedTuple):
    """Identifies one call of an operation in every pass: the n-th of its name in its module."""

    module: str | None  # a path, or None in the loss
    operation: str
    call: int


@dataclass(eq=False)
class Event:
    """One tensor that a pass recorded: an operation's result, or the gradient for an operand.

    Attributes:
        index: The tensor's number among the results, or among the gradients, of the call at `site`.
        backward: Whether the tensor is a gradient.
    """

    site: CallSite
    index: int
    values: TensorSummary
    backward: bool = False
    # Marks the gradient of a bias or another 1-D parameter. Its true value may be zero, so its
    # relative error means nothing.
    is_vector_gradient: bool = False

    @property
    def key(self) -> tuple[CallSite, int, bool] | None:
        """The key that pairs this event with the same event of another pass.

        It is None for a cast, which the other pass may lack.
        """
        return None if self.site.operation in _CASTS else (self.site, self.index, self.backward)


@dataclass
class Trace:
    """The record of one pass: summaries of each operation's results and gradients, in order.

    It also has the loss, the network's outputs and the parameters' gradients.

    Attributes:
        scale: The loss scale of the backward pass.
        loss_source: The event at which the loss's NaN or inf first appeared, if the loss has one.
        gradients: Each parameter's gradient, by the parameter's name.
        non_finite_buffers: The buffers that were finite before the pass, and are not after it.
    """

    scale: float
    events: list[Event] = field(default_factory=list)
    loss: float = math.nan
    loss_source: Event | None = None
    outputs: list[TensorSummary] = field(default_factory=list)
    gradients: dict[str, TensorSummary] = field(default_factory=dict)
    non_finite_buffers: list[str] = field(default_factory=list)

    @property
    def finite(self) -> bool:
        gradients = all(values.finite for values in self.gradients.values())
        return math.isfinite(self.loss) and gradients and not self.non_finite_buffers


class Recorder(TorchFunctionMode):
    """A function mode that adds each operation's results and gradients to a `Trace`.

    Enter it inside the context that casts to half, so that it sees operations as the network calls
    them, before their operands are cast.
    """

    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self._trace = trace
        self._modules: list[str] = []
        self._calls: collections.Counter[tuple[str | None, str]] = collections.Counter()
        self._watched: set[Node] = set()
        # Maps the id of each tensor with NaN or inf to the tensor, and to the event at which that
        # value first appeared. Holding the tensor keeps Python from reusing its id.
        self._non_finite: dict[int, tuple[Tensor, Event]] = {}

    @contextlib.contextmanager
    def following(self, network: nn.Module) -> Iterator[None]:
        """Hook the network's modules, so that each operation is recorded with its module's path."""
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
        site = self._next_site(name)
        self._watch(results, site)
        for index, tensor in enumerate(results):
            # A view of an operand has no new values to record.
            if view_base(tensor) is not tensor and any(
                view_base(tensor) is view_base(t) for t in operands if t is not tensor
            ):
                continue
            event = Event(site, index, TensorSummary.of(tensor))
            self._trace.events.append(event)
            if not event.values.finite:
                self._non_finite[id(view_base(tensor))] = (view_base(tensor), source or event)
        return result

    def source_of(self, tensors: list[Tensor]) -> Event | None:
        """Return the event at which a NaN or inf in these tensors first appeared, or None.

        A source of NaN or +inf is preferred to a source of -inf, which masks hold on purpose.
        """
        bases = [id(view_base(tensor)) for tensor in tensors]
        sources = [self._non_finite[base][1] for base in bases if base in self._non_finite]
        return min(sources, key=lambda event: event.values.kind == "-inf", default=None)

    def release(self) -> None:
        """Drop the references to the autograd graph, whose hooks refer back to this recorder."""
        self._watched.clear()
        self._non_finite.clear()

    def _next_site(self, operation: str) -> CallSite:
        module = self._modules[-1] if self._modules else None
        self._calls[module, operation] += 1
        return CallSite(module, operation, self._calls[module, operation])

    def _watch_unseen_nodes(self, value: Any) -> None:
        """Record the gradients of autograd nodes behind `value` that this mode did not see made.

        Those of a custom `autograd.Function` are an example.
        """
        for tensor in floats_in(value):
            node = tensor.grad_fn
            if node is not None and node not in self._watched:
                self._watch([tensor], self._next_site(node.name().removesuffix("Backward")))

    def _watch(self, results: list[Tensor], site: CallSite) -> None:
        """Hook the autograd nodes that made `results`, to record the gradients for the operands.

        The gradients are numbered depth first, an order that casts among those nodes don't change.
        """
        added: set[Node] = set()
        pending: list[tuple[Node, int]] = []

        def visit(node: Node | None) -> None:
            if node is not None and node not in self._watched:
                added.add(node)
                self._watched.add(node)
                pending.extend((node, slot) for slot in reversed(range(len(node.next_functions))))

        for tensor in results:
            visit(tensor.grad_fn)
        index = itertools.count()
        while pending:
            node, slot = pending.pop()
            target = node.next_functions[slot][0]
            leaf = getattr(target, "variable", None)
            if leaf is not None or (target in self._watched and target not in added):
                is_vector_gradient = leaf is not None and leaf.ndim < 2
                node.register_hook(self._hook(site, next(index), slot, is_vector_gradient))
            else:
                visit(target)

    def _hook(
        self, site: CallSite, index: int, slot: int, is_vector_gradient: bool
    ) -> Callable[..., None]:
        def record(gradients: tuple[Tensor | None, ...], _: Any) -> None:
            gradient = gradients[slot]
            inside_forward = bool(self._modules)  # The network's forward calls autograd itself.
            if inside_forward or gradient is None or not gradient.numel() or gradient.is_complex():
                return
            values = TensorSummary.of(gradient, self._trace.scale)
            self._trace.events.append(Event(site, index, values, True, is_vector_gradient))

        return record
