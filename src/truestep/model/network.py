"""The user's network and loss, and how their code is run."""

import contextlib
import functools
import types
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor, nn

from truestep._support.floats import HALVES, floats_in, to_fp32
from truestep.devices.base import HOST, Device
from truestep.model.memory_format import MemoryFormat
from truestep.model.objectives.base import PassResult, target_of
from truestep.model.recomputation import Recomputation

T = TypeVar("T")


class PassPrecision(Protocol):
    """The AMP level, as far as a forward pass needs it."""

    dtype: torch.dtype

    def applied(
        self, targets: Sequence[Tensor] = (), *, by_rules: bool = False
    ) -> contextlib.AbstractContextManager[Any]:
        """Inside, operations run at the level. No layer casts `targets` to half."""

    def uncast(self) -> contextlib.AbstractContextManager[Any]:
        """For use inside `applied`: nothing in here is cast to half."""

    def with_fallback(self, attempt: Callable[[], T], undo: Callable[[], Any]) -> T:
        """`attempt()`, and after `undo()` once more if it fails only when cast natively."""

    def take_copies(self, wanted: Callable[[Any], bool]) -> list[tuple[Tensor, Tensor]]:
        """Forget the wanted parameters that this pass has cast. Returns each with its copy."""


class NetworkWithLoss(nn.Module):
    """The network and its loss as one module, and the `Runner` of every objective.

    Args:
        loss: The loss's modules, whose parameters and buffers are the step's too.
        recomputed: The modules whose activations are not kept for the backward pass.

    Attributes:
        enclose: Calls a function that may use any part of the network. A strategy that must
            gather parameters for that replaces it.
    """

    def __init__(
        self,
        network: nn.Module,
        loss: nn.Module | None,
        precision: PassPrecision,
        memory_format: MemoryFormat,
        *,
        compiled: bool,
        recomputed: Sequence[nn.Module] = (),
        device: Device = HOST,
    ) -> None:
        super().__init__()
        self.network, self.loss = network, loss
        self.memory_format, self.precision = memory_format, precision
        self.enclose: Callable[[Callable[[], Any]], Any] = lambda function: function()
        self._compile = functools.cache(torch.compile) if compiled else None
        # The compiler allows a function's code only a few versions, so each trainer has its own.
        self._network_and_loss = types.FunctionType(_network_and_loss.__code__.replace(), globals())
        self._edge = _Edge(network)
        self._tuned = self._cast = True
        self._compiles = compiled
        self._recomputation = Recomputation(recomputed, device, self._runnable)

    def call_network(self, args: Any, kwargs: Any, target: Any = None) -> Any:
        args, kwargs, at_precision = self._prepared(args, kwargs, target)
        with at_precision:
            return self._runnable(self.network)(*args, **kwargs)

    def call_and_score(
        self, args: Any, kwargs: Any, target: Any, score: Callable[[Any], PassResult]
    ) -> PassResult:
        if self._compile is None:
            return score(self.call_network(args, kwargs, target))
        args, kwargs, at_precision = self._prepared(args, kwargs, target)
        with at_precision:
            run = self._runnable(self._network_and_loss)
            return run(self.network, args, kwargs, self.precision.uncast, score)

    def _prepared(self, args: Any, kwargs: Any, target: Any) -> tuple[Any, Any, Any]:
        """The arguments in their memory format, and the context in which to call the network."""
        targets = _apart_from_inputs(target, (args, kwargs))
        args, kwargs = self.memory_format.of_inputs(args, kwargs)
        return args, kwargs, self._at_precision(targets)

    def call(
        self, function: Callable[..., Any], batch: Any, *, keep_outputs: bool = True
    ) -> tuple[Any, list[Any]]:
        def run() -> Any:
            targets = _apart_from_inputs(target_of(batch), batch)
            with (
                self._at_precision(targets),
                self._edge.applied(self.memory_format.of_inputs, outputs if keep_outputs else None),
            ):
                return to_fp32(self._runnable(function)(self.network, batch))

        outputs: list[Any] = []
        return self.enclose(run), outputs

    def call_uncast(self, function: Callable[..., Any], *args: Any) -> Any:
        return self.enclose(lambda: self._runnable(function)(self.network, *args))

    def with_fallbacks(self, attempt: Callable[[], T], undo: Callable[[], Any] = lambda: None) -> T:
        """`attempt()`. If channels-last or native casting makes it fail, that is given up."""
        cast = functools.partial(self.precision.with_fallback, attempt, undo)
        return self.memory_format.with_fallback(cast, undo)

    @contextlib.contextmanager
    def called_by_user(self) -> Iterator[None]:
        """Inside, the user's own calls run at the level, and the network returns fp32."""
        returns_half = self.precision.dtype in HALVES or any(
            p.dtype in HALVES for p in self.parameters()
        )
        widened = self._edge.applied(None, None) if returns_half else contextlib.nullcontext()
        with self.precision.applied(), widened:
            yield

    @contextlib.contextmanager
    def untuned(self, *, cast: bool = True) -> Iterator[None]:
        """Inside, nothing is compiled, cast natively or converted to another memory format."""
        before, (self._tuned, self._cast) = (self._tuned, self._cast), (False, cast)
        try:
            with self.memory_format.converting(False), self.uncompiled():
                yield
        finally:
            self._tuned, self._cast = before

    @contextlib.contextmanager
    def uncompiled(self) -> Iterator[None]:
        before, self._compiles = self._compiles, False
        try:
            yield
        finally:
            self._compiles = before

    def recomputing(self) -> contextlib.AbstractContextManager[Any]:
        """Surrounds the passes of a step."""
        return self._recomputation.applied()

    def _runnable(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return self._compile(function) if self._compile and self._compiles else function

    def _at_precision(self, targets: list[Tensor]) -> contextlib.AbstractContextManager[Any]:
        if not self._cast:
            return contextlib.nullcontext()
        return self.precision.applied(targets, by_rules=not self._tuned)


def _network_and_loss(network: nn.Module, args: Any, kwargs: Any, uncast: Any, score: Any) -> Any:
    output = network(*args, **kwargs)
    with uncast():
        return score(output)


def _apart_from_inputs(target: Any, everything: Any) -> list[Tensor]:
    """The target's floats, less those that are inputs too, as an autoencoder's are."""
    if target is None or not (targets := floats_in(target)):
        return []
    uses = Counter(map(id, floats_in(everything)))
    own = Counter(map(id, targets))
    return [tensor for tensor in targets if uses[id(tensor)] == own[id(tensor)]]


class _Edge:
    """Stands in for the network's `forward` while the user's own code calls it."""

    def __init__(self, network: nn.Module) -> None:
        self._network = network
        self._inner: Any = None
        self._convert: Any = None
        self._outputs: list[Any] | None = None
        # The same object in every pass, since the compiler would compile anew for another.
        self._forward = functools.partial(_Edge._call, self)

    @contextlib.contextmanager
    def applied(self, convert: Any, outputs: list[Any] | None) -> Iterator[None]:
        """`convert` changes each call's arguments, and `outputs` gets each call's result."""
        attributes = vars(self._network)
        shadowed, before = attributes.get("forward"), (self._inner, self._convert, self._outputs)
        if shadowed is not self._forward:
            self._inner = self._network.forward
            # Hugging Face's `generate` reads the signature.
            functools.update_wrapper(self._forward, self._inner, (), ())
        self._convert, self._outputs, attributes["forward"] = convert, outputs, self._forward
        try:
            yield
        finally:
            self._inner, self._convert, self._outputs = before
            if shadowed is None:
                del attributes["forward"]
            else:
                attributes["forward"] = shadowed

    def _call(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._convert is not None:
            args, kwargs = self._convert(args, kwargs)
        output = self._inner(*args, **kwargs)
        if self._outputs is not None:
            self._outputs.append(output)
        return to_fp32(output)
