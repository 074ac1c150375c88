"""The interface between the training step and an objective, and the parsing of a returned loss."""

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from truestep._support.stateful import Stateful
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
    """Raised when a forward pass returns no loss. An evaluation then scores only its metrics."""


class PassResult(NamedTuple):
    """The result of one batch's forward pass.

    Attributes:
        terms: The scalars whose sum is the loss, by name.
        outputs: What the network returned, apart from the loss.
        late_count: The number of items that the loss is the mean of, if the pass returned a `Loss`.
        parts: By term, the means and sums that make up the term, if the pass was asked to read
            them.
    """

    terms: dict[str, Tensor]
    outputs: Any = None
    late_count: Any = None
    parts: dict[str, list[Part]] | None = None


class Watched(NamedTuple):
    """Whether to record the loss's means and sums in the network's call, and in the loss's call."""

    network: bool
    loss: bool


class Runner(Protocol):
    """Calls the user's code for an objective, at the AMP level and under the strategy."""

    def call_network(self, args: Any, kwargs: Any, target: Any = None) -> Any:
        """Call the network, and return its output, which may be in half precision.

        The tensors of `target` are among the arguments, but are not cast to half.
        """

    def call(self, function: Callable[..., Any], batch: Any) -> tuple[Any, list[Any]]:
        """Return `function(network, batch)` in fp32, and the output of each call of the network."""

    def call_uncast(self, function: Callable[..., Any], *args: Any) -> Any:
        """Return `function(network, *args)`, with nothing in it cast to half."""


class TrainingRunner(Runner, Protocol):
    """A `Runner` that can also compile the network and loss together, and drop unused outputs."""

    def call_and_score(
        self, call: tuple[Any, Any, Any], score: Callable[[Any], PassResult], watched: Watched
    ) -> PassResult:
        """Return `score(call_network(*call))`. The compiler gets both calls as one function."""

    def call(
        self,
        function: Callable[..., Any],
        batch: Any,
        *,
        keep_outputs: bool = True,
        reads: bool = False,
    ) -> tuple[Any, list[Any]]:
        """Call `function` like `Runner.call`, keeping the network's outputs only if asked to.

        With `reads`, the first value returned is a pair: the function's result, and the means and
        sums that each of its terms was computed from.
        """


TrialPasses = Callable[[], contextlib.AbstractContextManager[tuple[Runner, float]]]
"""Opens a block whose passes change no state, and yields a runner and a tolerance.

The tolerance is the machine epsilon of the network's half-precision weights, or 0 without any.
"""


class BaseObjective:
    """The base class of objectives, which turn a batch into a loss. Each trainer makes a copy.

    A forward pass is `forward`, which runs the network at the AMP level, and then `score`.
    """

    count: Count | Mapping[str, Count] = "auto"
    """The items that a batch's loss is the mean of, as the user declared them."""

    has_own_terms = False
    """Whether a pass is likely to give named losses, or figures from `truestep.log`."""

    functions: tuple[Any, ...] = ()
    """The user's callables. Any that is a module has parameters and buffers to train and save."""

    loss_is_in_network = True
    """Whether `forward` computes the loss, and `score` only picks it out."""

    has_collectives = False
    """Whether `forward` has further collectives, so that all ranks must call it equally often."""

    weight_copies = 0
    """How many copies of the trainable weights the objective keeps, for estimates of memory."""

    state: Stateful = Stateful()
    """What checkpoints hold for the objective. `prepare` may set it."""

    def prepare(self, network: nn.Module, trial: TrialPasses, *, scores_outputs: bool) -> None:
        """Do any one-time set-up that needs the network on its device. By default there is none.

        `trial()` opens a block for test passes that leave no trace. `scores_outputs` says whether
        the metrics will read the network's outputs.
        """

    def before_step(self) -> None:
        """Note the weights before a step changes them, on every rank. By default, do nothing."""

    def around_passes(self) -> contextlib.AbstractContextManager[Any]:
        """Return a context that must surround the backward passes as well as the forward passes."""
        return contextlib.nullcontext()

    def training_pass(
        self, runner: TrainingRunner, batch: Any, keep_outputs: bool, reads: bool = False
    ) -> PassResult:
        """Run `forward` and `score` on one training batch.

        The result may leave out the network's `outputs` unless `keep_outputs`. With `reads`, it
        must have `parts`: the means and sums that each loss term was computed from.
        """
        return self.score(runner, self.forward(runner, batch), batch)

    def forward(self, runner: Runner, batch: Any) -> Any:
        """Run the network on a batch, and return what `score` and `prediction` need."""
        raise NotImplementedError

    def score(self, runner: Runner, output: Any, batch: Any) -> PassResult:
        """Return the loss for the `output` of `forward`, or raise `NoLoss` if there is none."""
        raise NotImplementedError

    def prediction(self, output: Any) -> Any:
        """Return the part of the `output` of `forward` that the metrics get, in fp32."""
        return output

    def inputs_of(self, batch: Any) -> tuple[Sequence[Any], Mapping[str, Any]]:
        """Return the network's positional and keyword arguments. The batch may lack a target."""
        if is_sequence(batch):
            return batch[:-1] or batch, {}
        if isinstance(batch, Mapping):
            return (), {key: value for key, value in batch.items() if key != "labels"}
        return (batch,), {}

    def modules(self) -> list[nn.Module]:
        """Return the user's callables that are modules, and the modules of any that are methods.

        Their parameters and buffers are trained and saved along with the network's.
        """
        owners = (f.__self__ if inspect.ismethod(f) else f for f in self.functions)
        return list(dict.fromkeys(owner for owner in owners if isinstance(owner, nn.Module)))


def is_sequence(batch: Any) -> bool:
    """Return whether a batch is a list or tuple of arguments, which a packed sequence is not."""
    return isinstance(batch, (list, tuple)) and not isinstance(batch, PackedSequence)


def target_of(batch: Any) -> Any:
    """Return a mapping's "labels" or the last of several items, or None if there is neither."""
    if is_sequence(batch):
        return batch[-1] if len(batch) > 1 else None
    return batch.get("labels") if isinstance(batch, Mapping) else None


def read_loss(returned: Any, source: str, outputs: Any = None) -> PassResult:
    """Turn a returned scalar, dict of named scalars or `Loss` into a `PassResult`.

    Raises `NoLoss` for anything else. `source` names, for that error, the function that returned
    it.
    """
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
    """Return a short description of a value for an error message, such as "shape (2, 3)"."""
    if isinstance(value, Tensor):
        return f"shape {tuple(value.shape)}"
    if value is None or isinstance(value, int | float):
        return repr(value)
    return (
        f"{'an empty' if isinstance(value, Mapping) and not value else 'a'} {type(value).__name__}"
    )
