"""What a strategy adds to the step. The base class is one process, which adds nothing."""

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
    """A strategy at work. The step calls it at fixed points, whichever it is."""

    needs_a_pass = False
    """Whether every rank needs at least one pass a step, since backward holds a collective."""

    needs_equal_passes = False
    """Whether every rank needs the same number of passes, since each holds collectives."""

    gathers_in_forward = False
    """Whether a forward pass holds collectives even in evaluation."""

    ranks_differ = False
    """Whether each rank has weights of its own."""

    needs_host = False
    """Whether it decides on the host, and so must know of every skip at once."""

    split_layers: SplitLayers | None = None
    """The layers of which each rank computes only a part, if there are any."""

    half_gathering: HalfGathering | None = None
    """What can gather weights in half precision, if the engine gathers them under AMP."""

    def __init__(self, ranks: Ranks, model: NetworkWithLoss) -> None:
        self.ranks, self.model = ranks, model

    def for_another_phase(self) -> "Engine":
        """The engine of a step that trains other parameters of the same network."""
        return self

    def watch_trainable(self) -> None:
        """Called before the first step, and whenever a parameter was frozen or unfrozen."""

    def one_pass(
        self, *, last: bool, weightless: bool = False
    ) -> contextlib.AbstractContextManager[Any]:
        """Surrounds a batch's forward and backward pass."""
        return contextlib.nullcontext()

    def forward(self, run: Callable[[], Tensor]) -> Tensor:
        """The loss that `run` computes, ready for this strategy's backward pass."""
        return run()

    def without_gradient(self, loss: Tensor) -> Tensor:
        """What to go backward from, in place of a loss that counts for nothing and may be NaN."""
        return torch.zeros_like(loss, requires_grad=True)

    def in_place_of(self, terms: list[Tensor], loss: Tensor) -> Tensor:
        """What to go backward from, for a loss that was made of what lies behind a pass's terms."""
        return loss

    def abandon_pass(self) -> None:
        """Called after a forward pass has raised."""

    def gathered(self) -> contextlib.AbstractContextManager[Any]:
        """Inside, no weight is sharded, if there is room for that."""
        return contextlib.nullcontext()

    def apart(self) -> contextlib.AbstractContextManager[Any]:
        """Inside, each group of peers may run the network as often as it likes, without gradients.

        Every rank must enter it, and the trainer must exchange nothing in it.
        """
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def whole(self) -> Iterator[None]:
        """Inside, each rank may run the network as it likes, without gradients."""
        split = self.split_layers
        with self.gathered(), self.apart(), split.whole() if split else contextlib.nullcontext():
            yield

    @property
    def has_copies(self) -> bool:
        """Whether the network now has gathered copies in the places of its weights."""
        return self.split_layers is not None and self.split_layers.are_whole

    def gradient_factor(self, total_over_own: Weight) -> Weight:
        """What the gradients are multiplied by, to undo an average over ranks."""
        return 1.0

    def reduce(
        self, sums: Tensor, buffers: Buffers, gradients: Gradients, leader: int
    ) -> tuple[Tensor, list[Tensor]]:
        """`sums` over all ranks, and scalars that are finite only if every rank's buffers are.

        `leader` is the data rank whose buffers all take on.
        """
        return sums, buffers.finite_checks()

    def share_large_buffers(self, buffers: Buffers, changed: Sequence[int], leader: int) -> None:
        """Give every rank the leader's values of those that some rank's passes have changed."""
        if changed and not self.ranks_differ:
            self.ranks.broadcast_(buffers.large_to_share(changed), leader * self.ranks.peers.size)

    def items_in_update(self, total: Weight, own: Weight) -> Weight:
        """How many items the gradient that this rank applies is the mean of."""
        return total

    def after_update(self, applied: Tensor, updates: int, parameters: list[Tensor]) -> None:
        """Called once the optimizers have run. `updates` were made before this step."""

    def sum_observations(self, tensor: Tensor) -> None:
        """Sum, over the ranks that share an update, what an optimizer saw in their passes."""
        self.ranks.data.sum_(tensor)

    def agreed(self, tensors: Mapping[str, Any]) -> Mapping[str, Any]:
        """The value that stands for all ranks, of tensors that they may hold differently."""
        return tensors

    def place(self, value: Any, like: Tensor | None) -> Any:
        """A saved tensor, whole or in shards, in the form in which this strategy holds `like`."""
        return shards.whole(value)
