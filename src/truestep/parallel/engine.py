"""`Engine`, the interface through which the training step uses any strategy."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from truestep._support import shards
from truestep._support.attempts import Applied
from truestep.counting.parts import Weight
from truestep.devices.randomness import Seeds
from truestep.model.network import NetworkWithLoss
from truestep.optim.gradients import Gradients
from truestep.parallel.half_gathering import HalfGathering
from truestep.parallel.ranks import Ranks
from truestep.parallel.split_layers import SplitLayers
from truestep.state.buffers import Buffers
from truestep.state.snapshot import Snapshot

_NOTHING = contextlib.nullcontext()


class Engine:
    """The implementation of a parallel strategy, as methods that a step calls at fixed points.

    This base class is for a single process, and does no communication.
    """

    needs_a_pass = False
    """Whether every rank needs at least one pass a step, since backward holds a collective."""

    needs_equal_passes = False
    """Whether every rank needs the same number of passes, since each holds collectives."""

    gathers_in_forward = False
    """Whether a forward pass holds collectives even in evaluation."""

    ranks_differ = False
    """Whether the ranks' weights may differ from each other."""

    needs_host = False
    """Whether the engine makes decisions on the host, and so must learn of every skip at once."""

    split_layers: SplitLayers | None = None
    """The layers of which each rank computes only a part, if there are any."""

    half_gathering: HalfGathering | None = None
    """The object that gathers weights in half precision, for a sharded network under AMP."""

    def __init__(self, ranks: Ranks, model: NetworkWithLoss) -> None:
        self.ranks, self.model = ranks, model

    def for_another_phase(self) -> "Engine":
        """Return the engine for a further phase: a loss and optimizers that a step also runs.

        A GAN has two phases, for example. Each trains other parameters, so DDP needs an engine for
        each. Other strategies return `self`.
        """
        return self

    def watch_trainable(self) -> None:
        """Set the strategy up for the parameters that now require gradients.

        It is called before the first step, and whenever that set changes. DDP is rebuilt here.
        """

    def begin_passes(self, batches_by_rank: Sequence[int], before: Snapshot) -> None:
        """Prepare for a step's passes. `before` is the snapshot of the user's state before them."""

    def end_passes(self) -> None:
        """Put the step's gradients into `.grad`, if the strategy has kept them elsewhere."""

    def for_batch(self, place: int) -> contextlib.AbstractContextManager[Any]:
        """Return a context manager to surround any pass over the step's batch at index `place`."""
        return _NOTHING

    def begin_evaluation(self, seeds: Seeds) -> Callable[[int], None]:
        """Return a function to call before each evaluated batch, with its index in the data."""
        return lambda place: None

    def one_pass(
        self, *, last: bool, weightless: bool = False
    ) -> contextlib.AbstractContextManager[Any]:
        """Return a context manager to surround one batch's forward and backward pass.

        Args:
            last: Whether this is the step's last pass, in which gradients are reduced.
            weightless: Whether the batch must not affect training, because this rank runs it only
                to join the other ranks' collectives.
        """
        return contextlib.nullcontext()

    def forward(self, run: Callable[[], Tensor]) -> Tensor:
        """Call `run`, and return the loss that it computes, ready for the backward pass."""
        return run()

    def without_gradient(self, loss: Tensor) -> Tensor:
        """Return a tensor to call `backward` on, in place of a loss that must add no gradient.

        That is the loss of a batch with no items to count, such as one of only padding. It may be
        NaN.
        """
        return torch.zeros_like(loss, requires_grad=True)

    def in_place_of(self, terms: list[Tensor], loss: Tensor) -> Tensor:
        """Return the tensor to call `backward` on, when `loss` replaces the forward pass's losses.

        `terms` are the losses that the forward pass returned. `loss` was computed from their
        intermediate results, so its graph bypasses them. A strategy that has backward hooks on
        `terms` links them to the result. Others return `loss`.
        """
        return loss

    def abandon_pass(self) -> None:
        """Clean up after a forward pass that has raised an exception."""

    def remedy(self, error: Exception) -> Applied | None:
        """If the strategy can avoid `error` in a retry of the step, prepare that retry."""
        return None

    def gathered(self) -> contextlib.AbstractContextManager[Any]:
        """Return a context manager that keeps all sharded weights gathered on every rank.

        It does nothing if the network is not sharded, or is too large for that.
        """
        return contextlib.nullcontext()

    def apart(self) -> contextlib.AbstractContextManager[Any]:
        """Return a context manager in which ranks may run different numbers of forward passes.

        It is for passes without gradients, as in generating text. The ranks of a tensor-parallel
        group must still run together. Every rank must enter it, and the trainer must start no
        collective inside.
        """
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def whole(self) -> Iterator[None]:
        """Return a context manager in which each rank can run the network alone, without gradients.

        Every rank must enter it. Unlike `apart`, it also gathers tensor-parallel layers.
        """
        split = self.split_layers
        with self.gathered(), self.apart(), split.whole() if split else contextlib.nullcontext():
            yield

    @property
    def has_copies(self) -> bool:
        """Whether the network holds gathered copies at present, in place of its sharded weights."""
        return self.split_layers is not None and self.split_layers.are_whole

    def gradient_factor(self, total_over_local: Weight) -> Weight:
        """Return the factor by which this rank multiplies its share of the loss before backward.

        The ranks' shares add up to the step's mean loss. So an engine that averages gradients
        returns the number of ranks, which turns that average into a sum.

        Args:
            total_over_local: The number of items (samples or tokens) in the step on all ranks,
                divided by the number on this rank.
        """
        return 1.0

    def reduce(
        self, sums: Tensor, buffers: Buffers, gradients: Gradients, leader: int
    ) -> tuple[Tensor, list[Tensor]]:
        """Finish reducing the step's gradients over the ranks, and all-reduce `sums` with them.

        Args:
            sums: This rank's numbers to be summed, such as its share of the loss.
            leader: The data-parallel rank whose small buffers, such as BatchNorm's statistics, are
                copied to all ranks.

        Returns:
            `sums` over all ranks, and scalars that are finite only if every rank's buffers are.
        """
        return sums, buffers.finite_checks()

    def share_state(self, buffers: Buffers, changed: Sequence[int], leader: int) -> None:
        """Broadcast the large buffers at the indices `changed` from data-parallel rank `leader`.

        Small buffers travel in `reduce`. Nothing is sent if the ranks' weights may differ.
        """
        if changed and not self.ranks_differ:
            self.ranks.broadcast_(buffers.large_to_share(changed), leader * self.ranks.peers.size)

    def checksum(self, gradients: Gradients, zero: Tensor) -> Tensor:
        """Return a checksum of the step's gradients for the log, or `zero` if none is taken."""
        return zero

    def items_in_update(self, total: Weight, local: Weight) -> Weight:
        """Return the number of samples or tokens over which this rank's gradient is a mean.

        That is `total`, the count on all ranks, except under `LocalSGD`, where it is `local`.
        """
        return total

    def after_update(self, applied: Tensor, updates: int, parameters: list[Tensor]) -> None:
        """Do the strategy's work after the optimizers have run, such as averaging the weights.

        Args:
            applied: A scalar that is false if the step was skipped.
            updates: The number of updates that were applied before this step.
        """

    def sum_observations(self, tensor: Tensor) -> None:
        """Sum an optimizer's statistics of a batch in place, over the data-parallel ranks."""
        self.ranks.data.sum_(tensor)

    def agreed(self, tensors: Mapping[str, Any]) -> Mapping[str, Any]:
        """Return values that are the same on all ranks, for tensors that may differ between them.

        Only `LocalSGD` has such tensors. It averages floats, and takes the rest from rank 0.
        """
        return tensors

    def place(self, value: Any, like: Tensor | None) -> Any:
        """Return the checkpoint's tensor `value`, sharded over the ranks as the tensor `like` is.

        If `like` is None or not sharded, the whole tensor is returned.
        """
        return shards.whole(value)
