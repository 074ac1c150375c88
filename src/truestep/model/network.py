"""The user's network and loss, and how their code is run."""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from truestep._support.attempts import Applied
from truestep._support.compiling import with_own_code
from truestep._support.floats import HALVES, floats_in, to_fp32
from truestep._support.forwards import WrappedForwards
from truestep.counting.watch import LossWatch
from truestep.model.memory_format import MemoryFormat
from truestep.model.objectives.base import PassResult, Watched, read_loss, target_of


class PassPrecision(Protocol):
    """The methods of an AMP level that a forward pass needs."""

    dtype: torch.dtype

    def applied(self, targets: Sequence[Tensor] = ()) -> contextlib.AbstractContextManager[Any]:
        """Return a context in which operations run at the AMP level, without casting `targets`."""

    def uncast(self) -> contextlib.AbstractContextManager[Any]:
        """Return a context, for use inside `applied`, in which nothing is cast to half."""

    def remedy(self, error: Exception) -> Applied | None:
        """If `error` is about dtypes, switch from autocast to truestep's own casts for a retry."""

    def take_copies(self, wanted: Callable[[Any], bool]) -> list[tuple[Tensor, Tensor]]:
        """Remove the `wanted` parameters' cached half copies; return (parameter, copy) pairs."""


class NetworkWithLoss(nn.Module):
    """The network and its loss as one module, through which objectives run the user's code.

    It applies the AMP level, the memory format and compilation around each call.

    Args:
        loss: The modules of the loss, whose parameters and buffers the step handles too.

    Attributes:
        enclose: A function that calls its argument with all the network's parameters gathered. A
            strategy that shards them sets it, since user code may use any part of the network.
    """

    def __init__(
        self,
        network: nn.Module,
        loss: nn.Module | None,
        precision: PassPrecision,
        memory_format: MemoryFormat,
        *,
        compiled: bool,
    ) -> None:
        super().__init__()
        self.network, self.loss = network, loss
        self.memory_format, self.precision = memory_format, precision
        self.enclose: Callable[[Callable[[], Any]], Any] | None = None
        self._compile = functools.cache(torch.compile) if compiled else None
        self._network_and_loss = with_own_code(_network_and_loss)
        self._compute_and_read = with_own_code(_compute_and_read)
        self._calls = _NetworkCalls(network)
        self._compiles, self._casts = compiled, True

    def call_network(self, args: Any, kwargs: Any, target: Any = None) -> Any:
        args, kwargs, at_precision = self._prepared(args, kwargs, target)
        with at_precision:
            return self.runnable(self.network)(*args, **kwargs)

    def call_and_score(
        self, call: tuple[Any, Any, Any], score: Callable[[Any], PassResult], watched: Watched
    ) -> PassResult:
        args, kwargs, at_precision = self._prepared(*call)
        if not self._compiles:
            return _network_and_loss(
                self.network, args, kwargs, at_precision, _nothing, score, watched
            )
        with at_precision:
            run = self.runnable(self._network_and_loss)
            return run(self.network, args, kwargs, None, self.precision.uncast, score, watched)

    def _prepared(self, args: Any, kwargs: Any, target: Any) -> tuple[Any, Any, Any]:
        """Return the arguments, converted to channels-last if that is on, and the AMP context.

        In that context, the tensors of `target` are not cast to half.
        """
        targets = _apart_from_inputs(target, (args, kwargs))
        args, kwargs = self.memory_format.of_inputs(args, kwargs)
        return args, kwargs, self._at_precision(targets)

    def call(
        self,
        function: Callable[..., Any],
        batch: Any,
        *,
        keep_outputs: bool = True,
        reads: bool = False,
        is_enclosed: bool = False,
    ) -> tuple[Any, list[Any]]:
        """Call `function(network, batch)` at the AMP level, and return two values.

        The first is the function's result in fp32. With `reads`, that is paired with the means and
        sums that make up each loss term. The second lists the output of each call of the network,
        and is empty without `keep_outputs`.
        """
        if self.enclose is not None and not is_enclosed:
            options = {"keep_outputs": keep_outputs, "reads": reads, "is_enclosed": True}
            return self.enclose(functools.partial(self.call, function, batch, **options))
        outputs: list[Any] = []
        with (
            self._at_precision(_apart_from_inputs(target_of(batch), batch)),
            self._calls.applied(self.memory_format.of_inputs, outputs if keep_outputs else None),
        ):
            if reads:
                returned, parts = self.runnable(self._compute_and_read)(
                    function, self.network, batch
                )
                return (to_fp32(returned), parts), outputs
            return to_fp32(self.runnable(function)(self.network, batch)), outputs

    def call_uncast(self, function: Callable[..., Any], *args: Any) -> Any:
        run = functools.partial(self.runnable(function), self.network, *args)
        return run() if self.enclose is None else self.enclose(run)

    @contextlib.contextmanager
    def called_by_user(self) -> Iterator[None]:
        """Run the user's own calls of the network in the block with AMP, and with fp32 outputs."""
        returns_half = self.precision.dtype in HALVES or any(
            p.dtype in HALVES for p in self.parameters()
        )
        widened = self._calls.applied(None, None) if returns_half else contextlib.nullcontext()
        with self.precision.applied(), widened:
            yield

    @contextlib.contextmanager
    def untuned(self, *, cast: bool = True) -> Iterator[None]:
        """Turn off compilation and channels-last inside the block, and AMP too unless `cast`."""
        before, (self._compiles, self._casts) = (self._compiles, self._casts), (False, cast)
        try:
            with self.memory_format.usual():
                yield
        finally:
            self._compiles, self._casts = before

    @contextlib.contextmanager
    def with_evaluation_format(self) -> Iterator[None]:
        """Decide on channels-last separately inside the block, without affecting training.

        Eval mode may take another path through the network, which may not work in that format.
        """
        of_training, self.memory_format = self.memory_format, self.memory_format.for_evaluation()
        try:
            yield
        finally:
            self.memory_format = of_training

    @property
    def compiles(self) -> bool:
        return self._compiles

    def runnable(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Return the function's compiled form under `compile=True`, and otherwise the function."""
        return self._compile(function) if self._compile and self._compiles else function

    def _at_precision(self, targets: list[Tensor]) -> contextlib.AbstractContextManager[Any]:
        return self.precision.applied(targets) if self._casts else _nothing()


_nothing = contextlib.nullcontext


def _network_and_loss(
    network: nn.Module, args: Any, kwargs: Any, cast: Any, uncast: Any, score: Any, watched: Watched
) -> PassResult:
    """Run the network inside the context `cast`, and return `score(output)` from inside `uncast()`.

    Compiled code can't enter the AMP context, so its caller does, and passes None for `cast`.
    `watched` says in which of the two calls to record the means and sums that make up the loss.
    """
    watch: Any = LossWatch() if watched.loss else _nothing()
    with cast or _nothing(), watch if watched.network else _nothing():
        output = network(*args, **kwargs)
    with uncast(), watch:
        result = score(output)
    if not watched.loss:
        return result
    return PassResult(result.terms, result.outputs, result.late_count, watch.parts_of(result.terms))


def _compute_and_read(compute: Any, network: nn.Module, batch: Any) -> tuple[Any, Any]:
    watch = LossWatch()
    with watch:
        returned = compute(network, batch)
        terms = read_loss(returned, "compute").terms
    return returned, watch.parts_of(terms)


def _apart_from_inputs(target: Any, everything: Any) -> list[Tensor]:
    """Return the target's float tensors, which must not be cast to half.

    `everything` holds the inputs and the target. A tensor that is an input too, as in an
    autoencoder, is left out.
    """
    if target is None or not (targets := floats_in(target)):
        return []
    uses = Counter(map(id, floats_in(everything)))
    in_target = Counter(map(id, targets))
    return [tensor for tensor in targets if uses[id(tensor)] == in_target[id(tensor)]]


class _NetworkCalls:
    """Wraps the network's `forward` while user code calls it, to convert its inputs and outputs."""

    def __init__(self, network: nn.Module) -> None:
        self._forwards = WrappedForwards({network: [self._call]})
        self._convert: Any = None
        self._outputs: list[Any] | None = None

    @contextlib.contextmanager
    def applied(self, convert: Any, outputs: list[Any] | None) -> Iterator[None]:
        """Inside the block, convert each network call's arguments, and return its output in fp32.

        `convert(args, kwargs)` returns the new arguments, and the unconverted output is appended to
        `outputs`. Either may be None.
        """
        before, (self._convert, self._outputs) = (self._convert, self._outputs), (convert, outputs)
        try:
            with self._forwards.applied():
                yield
        finally:
            self._convert, self._outputs = before

    def _call(self, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._convert is not None:
            args, kwargs = self._convert(args, kwargs)
        output = forward(*args, **kwargs)
        if self._outputs is not None:
            self._outputs.append(output)
        return to_fp32(output)
