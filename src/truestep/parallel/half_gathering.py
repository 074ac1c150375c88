"""Keeping a sharded network's half-precision weights for no longer than their block runs."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from truestep._support import private
from truestep._support.gathering import gather, gathered_parameters
from truestep._support.tree import tensors_in
from truestep.model.network import NetworkWithLoss


class HalfGathering:
    """Gathers chosen weights in half, and frees the cast copies of others along with them.

    Gradients are reduced in fp32 either way.

    Args:
        blocks: The modules under `fully_shard`, the root among them.
        set_up: Has `fully_shard` make the preparations that it leaves to its first pass.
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
        """By name, the tensors that passes get in fp32. Every rank must call it."""
        self._set_up()
        for block in self._blocks:
            gather(block)
            block.reshard()
        return {name: each.whole for name, each in self._parameters.items()}

    def choose(self, names: Collection[str]) -> None:
        """Those to gather in half inside `applied`. Every rank must call it."""
        self._set_up()
        self.chosen = [name for name in self._parameters if name in names]
        with self.applied():
            whole = self.whole_parameters() if self.chosen else {}
        for name in self.chosen:
            whole[name].grad_dtype = torch.float32

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        for name in self.chosen:
            self._parameters[name].gather_as(self._model.precision.dtype)
        try:
            yield
        finally:
            for name in self.chosen:
                self._parameters[name].gather_as(None)

    @private.never_compiled
    def _free_copies(self, block: Any, args: Any, output: Any) -> None:
        """The graph holds the copies, so their memory is taken away until backward needs it."""
        copies = self._model.precision.take_copies(is_freed)
        outputs = [tensor for tensor in tensors_in(output) if tensor.requires_grad]
        if copies and outputs:
            for _, copy in copies:
                private.local(copy).untyped_storage().resize_(0)
            for tensor in outputs:
                tensor.register_hook(functools.partial(self._cast_again, block, copies))

    def _cast_again(self, block: Any, copies: list[tuple[Tensor, Tensor]], _: Tensor) -> None:
        if copies:
            gather(block)
        with private.without_function_modes():
            while copies:
                weight, copy = (private.local(tensor).data for tensor in copies.pop())
                copy.untyped_storage().resize_(copy.nbytes)
                copy.copy_(weight.to(self._model.precision.dtype))


def is_freed(weight: nn.Parameter) -> bool:
    return not private.local(weight).untyped_storage().nbytes()
