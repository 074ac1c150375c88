"""Half-precision weights of a sharded network, which are kept only while their block runs."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from truestep._support import private
from truestep._support.private_fsdp import gather, gathered_parameters
from truestep._support.tree import tensors_in
from truestep.model.network import NetworkWithLoss


class HalfGathering:
    """Has `fully_shard` gather chosen fp32 parameters in half precision, which halves the traffic.

    Other parameters are gathered in fp32 and cast by AMP. Their half copies are freed when their
    block is, and made again for the backward pass. Gradients are reduced in fp32 either way.

    Args:
        blocks: The modules under `fully_shard`, the root among them.
        set_up: A function that triggers `fully_shard`'s lazy initialisation.

    Attributes:
        chosen: The names of the parameters that are gathered in half precision.
    """

    def __init__(
        self, model: NetworkWithLoss, blocks: Collection[Any], set_up: Callable[[], Any]
    ) -> None:
        self._model, self._blocks, self._set_up = model, blocks, set_up
        names = {p: name for name, p in model.named_parameters()}
        every = (each for block in blocks for each in gathered_parameters(block))
        self._parameters = {
            names[each.sharded]: each for each in every if each.sharded.dtype == torch.float32
        }
        self.chosen: list[str] = []
        for block in blocks:
            if block is not model.network:
                block.register_forward_hook(self._free_copies)

    def whole_parameters(self) -> Mapping[str, Tensor]:
        """Return, by name, the unsharded tensor that `fully_shard` uses for each fp32 parameter.

        They have memory only while their module runs. Every rank must call this.
        """
        self._set_up()
        for block in self._blocks:
            gather(block)
            block.reshard()
        return {name: each.whole for name, each in self._parameters.items()}

    def choose(self, names: Collection[str]) -> None:
        """Set the names of the parameters that `applied` has gathered in half precision.

        Every rank must call this.
        """
        self._set_up()
        self.chosen = [name for name in self._parameters if name in names]
        with self.applied():
            whole = self.whole_parameters() if self.chosen else {}
        for name in self.chosen:
            whole[name].grad_dtype = torch.float32

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Have `fully_shard` gather the `chosen` parameters in half precision, in this context."""
        for name in self.chosen:
            self._parameters[name].gather_as(self._model.precision.dtype)
        try:
            yield
        finally:
            for name in self.chosen:
                self._parameters[name].gather_as(None)

    @private.never_compiled
    def _free_copies(self, block: Any, args: Any, output: Any) -> None:
        """After a block's forward pass, free the memory of its weights' half copies.

        The autograd graph holds the copies, so their storage is resized to 0 until backward.
        """
        copies = self._model.precision.take_copies(is_freed)
        outputs = [tensor for tensor in tensors_in(output) if tensor.requires_grad]
        if copies and outputs:
            for _, copy in copies:
                private.local(copy).untyped_storage().resize_(0)
            for tensor in outputs:
                tensor.register_hook(functools.partial(self._cast_again, block, copies))

    def _cast_again(self, block: Any, copies: list[tuple[Tensor, Tensor]], _: Tensor) -> None:
        """Before a block's backward pass, gather its weights and refill the freed copies."""
        if copies:
            gather(block)
        with private.without_function_modes():
            while copies:
                weight, copy = (private.local(tensor).data for tensor in copies.pop())
                copy.untyped_storage().resize_(copy.nbytes)
                copy.copy_(weight.to(self._model.precision.dtype))


def is_freed(weight: nn.Parameter) -> bool:
    """Return whether a gathered weight has lost its memory, because its block was resharded."""
    return not private.local(weight).untyped_storage().nbytes()
