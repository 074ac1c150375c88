"""`Engine`, the interface through which the training step uses any strategy."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from truestep._support import shards
from truestep.counting.parts import Weight
from truestep.model.network import NetworkWithLoss
from truestep.optim.gradients import Gradients
from truestep.parallel.half_gathering import HalfGathering
from truestep.parallel.ranks import Ranks
from truestep.parallel.split_layers import SplitLayers
from truestep.state.buffers import Buffers


class Engine:
    """The work that a strategy adds to a step, as methods that the step calls at fixed points.

    This base class is the engine of a single process, which adds nothing.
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
        """Return an engine for a further phase, which trains other parameters of the network."""
        return self

    def watch_trainable(self) -> None:
        """Note which parameters are trainable, before the first step and after each change."""

    def one_pass(
        self, *, last: bool, weightless: bool = False
    ) -> contextlib.AbstractContextManager[Any]:
        """Return a context manager to surround one batch's forward and backward pass.

        Args:
            last: Whether this is the step's last pass, in which gradients are reduced.
            weightless: Whether the batch is a filler, which is run only to join the collectives.
        """
        return contextlib.nullcontext()

    def forward(self, run: Callable[[], Tensor]) -> Tensor:
        """Call `run`, and return the loss that it computes, ready for the backward pass."""
        return run()

    def without_gradient(self, loss: Tensor) -> Tensor:
        """Return a tensor to call `backward` on, in place of a loss that must add no gradient.

        Such a loss counts no items, and may be NaN.
        """
        return torch.zeros_like(loss, requires_grad=True)

    def in_place_of(self, terms: list[Tensor], loss: Tensor) -> Tensor:
        """Return the tensor to call `backward` on, for a loss that was rebuilt from its parts.

        `loss` was computed from intermediate results, so its graph bypasses `terms`, which are the
        tensors that the forward pass returned.
        """
        return loss

    def abandon_pass(self) -> None:
        """Clean up after a forward pass that has raised an exception."""

    def gathered(self) -> contextlib.AbstractContextManager[Any]:
        """Return a context manager inside which all sharded weights are gathered, if they fit."""
        return contextlib.nullcontext()

    def apart(self) -> contextlib.AbstractContextManager[Any]:
        """Return a context manager inside which data ranks may run the network unequally often.

        It is for passes without gradients. Ranks that share split layers must still run them
        together. Every rank must enter it, and the trainer must start no collective inside.
        """
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def whole(self) -> Iterator[None]:
        """Let each rank run the network alone inside, without gradients. Every rank must enter.

        Unlike `apart`, this also puts split layers together.
        """
        split = self.split_layers
        with self.gathered(), self.apart(), split.whole() if split else contextlib.nullcontext():
            yield

    @property
    def has_copies(self) -> bool:
        """Whether the network holds gathered copies at present, in place of its sharded weights."""
        return self.split_layers is not None and self.split_layers.are_whole

    def gradient_factor(self, total_over_local: Weight) -> Weight:
        """Return the factor on a rank's share of the loss that gives the strategy's gradient.

        An engine that averages gradients over the ranks returns their number, to get the sum.

        Args:
            total_over_local: The step's items on all ranks, divided by the items on this rank.
        """
        return 1.0

    def reduce(
        self, sums: Tensor, buffers: Buffers, gradients: Gradients, leader: int
    ) -> tuple[Tensor, list[Tensor]]:
        """Finish reducing the step's gradients, and sum its figures over the ranks.

        Args:
            sums: This rank's figures, such as its share of the loss.
            leader: The data rank whose small buffers all ranks take on.

        Returns:
            `sums` over all ranks, and scalars that are finite only if every rank's buffers are.
        """
        return sums, buffers.finite_checks()

    def share_large_buffers(self, buffers: Buffers, changed: Sequence[int], leader: int) -> None:
        """Broadcast, from data rank `leader`, the large buffers whose indices are in `changed`."""
        if changed and not self.ranks_differ:
            self.ranks.broadcast_(buffers.large_to_share(changed), leader * self.ranks.peers.size)

    def items_in_update(self, total: Weight, local: Weight) -> Weight:
        """Return how many items this rank's gradient averages: all ranks' items, or its own."""
        return total

    def after_update(self, applied: Tensor, updates: int, parameters: list[Tensor]) -> None:
        """Do the strategy's work after the optimizers have run, such as averaging the weights.

        Args:
            applied: A scalar that is false if the step was skipped.
            updates: The number of updates that were applied before this step.
        """

    def sum_observations(self, tensor: Tensor) -> None:
        """Sum an optimizer's statistics in place, over the ranks whose batches make one update."""
        self.ranks.data.sum_(tensor)

    def agreed(self, tensors: Mapping[str, Any]) -> Mapping[str, Any]:
        """Return values that are the same on all ranks, for tensors that may differ between them.

        Only `LocalSGD` has such tensors. It averages floats, and takes the rest from rank 0.
        """
        return tensors

    def place(self, value: Any, like: Tensor | None) -> Any:
        """Return a saved tensor, whole or in shards, distributed as the live tensor `like` is."""
        return shards.whole(value)
