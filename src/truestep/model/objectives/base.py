"""The interface between the training step and an objective, and the parsing of a returned loss."""

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from truestep.counting.parts import Part, Weight
from truestep.errors import InputError

UNNAMED = "loss"
"""The name of the one term of a loss that has no named terms."""

Count = str | Callable[[Any], Weight]


@dataclasses.dataclass(frozen=True)
class Loss:
    """A batch's loss together with its count, for a count that is known only after the pass.

    Return it from a loss or from an `Objective`, for example when the pass itself draws a random
    mask. The count is the batch's weight in its step, and a batch with a count of 0 is left out.

    Args:
        value: The batch's mean loss as a scalar tensor, or a dict of named means that are added up.
        count: The number of items that `value` is the mean of, as a number or a one-element tensor.
    """

    value: Tensor | Mapping[str, Tensor]
    count: Tensor | float


class NoLoss(InputError):
    """A pass gave something other than a loss. Evaluation can do without one."""


class PassResult(NamedTuple):
    """What one batch's forward pass gave.

    Attributes:
        terms: The scalars whose sum is the loss, by name.
        outputs: What else the network returned.
        late_count: The count of a `Loss`.
        parts: Those of each term, where the pass was asked to read them.
    """

    terms: dict[str, Tensor]
    outputs: Any = None
    late_count: Any = None
    parts: dict[str, list[Part]] | None = None


class Watched(NamedTuple):
    """In which of a pass's two stages the parts of the loss are read."""

    network: bool
    loss: bool


class Runner(Protocol):
    """Runs the user's code for an objective, at the right precision and under the strategy."""

    def call_network(self, args: Any, kwargs: Any, target: Any = None) -> Any:
        """The network's output, which may be half. Tensors in `target` are not cast to half."""

    def call(self, function: Callable[..., Any], batch: Any) -> tuple[Any, list[Any]]:
        """`function(network, batch)` in fp32, and what each call of the network in it returned."""

    def call_uncast(self, function: Callable[..., Any], *args: Any) -> Any:
        """`function(network, *args)`, with nothing in it cast to half."""


class TrainingRunner(Runner, Protocol):
    """A runner that can keep from the compiler, and from memory, what nobody will read."""

    def call_and_score(
        self, call: tuple[Any, Any, Any], score: Callable[[Any], PassResult], watched: Watched
    ) -> PassResult:
        """`score(call_network(*call))`, which the compiler gets as one function."""

    def call(
        self,
        function: Callable[..., Any],
        batch: Any,
        *,
        keep_outputs: bool = True,
        reads: bool = False,
    ) -> tuple[Any, list[Any]]:
        """With `reads`, the function's result comes in a pair with the parts of its terms."""


TrialPasses = Callable[[], contextlib.AbstractContextManager[tuple[Runner, float]]]
"""Gives a runner whose passes leave no trace, and the relative size of a rounding in them."""


class BaseObjective:
    """One way to turn a batch into a loss. Each trainer has a copy of its own.

    A pass is `forward`, which runs the network at its precision, and then `score`.
    """

    count: Count | Mapping[str, Count] = "auto"
    """What a batch's mean covers, as the user declared it."""

    has_own_terms = False
    """Whether its passes are likely to bring names: named terms, or figures for `log`."""

    functions: tuple[Any, ...] = ()
    """The user's callables. Those that are modules have parameters and buffers to look after."""

    loss_is_in_network = True
    """Whether `forward` computes the loss, and `score` only picks it out."""

    def prepare(self, network: nn.Module, trial: TrialPasses, *, scores_outputs: bool) -> None:
        """Called once the network is on its device. `scores_outputs`: metrics will read them."""

    def training_pass(
        self, runner: TrainingRunner, batch: Any, keep_outputs: bool, reads: bool = False
    ) -> PassResult:
        """`forward` and `score`. The result may lack the outputs and parts not asked for."""
        return self.score(runner, self.forward(runner, batch), batch)

    def forward(self, runner: Runner, batch: Any) -> Any:
        raise NotImplementedError

    def score(self, runner: Runner, output: Any, batch: Any) -> PassResult:
        """Raises `NoLoss`."""
        raise NotImplementedError

    def prediction(self, output: Any) -> Any:
        """What metrics get, in fp32, of what `forward` returned."""
        return output

    def inputs_of(self, batch: Any) -> tuple[Sequence[Any], Mapping[str, Any]]:
        """The network's arguments in a batch, which may lack a target."""
        if is_sequence(batch):
            return batch[:-1] or batch, {}
        if isinstance(batch, Mapping):
            return (), {key: value for key, value in batch.items() if key != "labels"}
        return (batch,), {}

    def modules(self) -> list[nn.Module]:
        owners = (f.__self__ if inspect.ismethod(f) else f for f in self.functions)
        return list(dict.fromkeys(owner for owner in owners if isinstance(owner, nn.Module)))


def is_sequence(batch: Any) -> bool:
    """Whether a batch is a list of arguments. A packed sequence is a tuple, but one argument."""
    return isinstance(batch, (list, tuple)) and not isinstance(batch, PackedSequence)


def target_of(batch: Any) -> Any:
    """A mapping's "labels", or the last of several items. None if there is no such thing."""
    if is_sequence(batch):
        return batch[-1] if len(batch) > 1 else None
    return batch.get("labels") if isinstance(batch, Mapping) else None


def read_loss(returned: Any, source: str, outputs: Any = None) -> PassResult:
    """The terms of a scalar, a dict of named scalars or a `Loss`. `source` returned it."""
    if isinstance(returned, Tensor) and returned.numel() == 1:
        return PassResult({UNNAMED: returned.reshape(()) if returned.ndim else returned}, outputs)
    if isinstance(returned, Loss) and not isinstance(returned.value, Loss):
        count = returned.count
        if not (count.numel() == 1 if isinstance(count, Tensor) else hasattr(count, "__float__")):
            raise InputError(f"The count of a Loss must be one number, got {describe(count)}.")
        return read_loss(returned.value, source, outputs)._replace(late_count=count)
    if not isinstance(returned, Mapping) or not returned:
        raise NoLoss(
            f"{source} must return the loss as a tensor of one value, a dict of named ones or a "
            f"truestep.Loss, got {describe(returned)}."
        )
    if UNNAMED in returned:
        return read_loss(returned[UNNAMED], source, outputs)
    for name, term in returned.items():
        if not (isinstance(name, str) and isinstance(term, Tensor) and term.numel() == 1):
            raise NoLoss(
                f"{source} returned a dict, whose entries are added up to the loss. Each must be "
                f"a tensor of one value under a name, but {name!r} is {describe(term)}."
            )
    return PassResult({name: term.reshape(()) for name, term in returned.items()}, outputs)


def describe(value: Any) -> str:
    """A few words on a value, for an error."""
    if isinstance(value, Tensor):
        return f"shape {tuple(value.shape)}"
    if value is None or isinstance(value, int | float):
        return repr(value)
    return (
        f"{'an empty' if isinstance(value, Mapping) and not value else 'a'} {type(value).__name__}"
    )
