"""Gathering blocks for ranks that don't run them equally often, as in generating text."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import nn

from truestep._support import private
from truestep._support.gathering import gather
from truestep.parallel.ranks import Ranks

_FINISHED = -1


class OnDemand:
    """Before each block, the ranks tell each other which they need, and all help to gather those.

    A rank that has finished goes on helping until all have. It is for passes without gradients.

    Args:
        blocks: Modules under `fully_shard` of which none holds another.
        after_block: Called when one has been freed.
    """

    def __init__(self, ranks: Ranks, blocks: Sequence[Any], after_block: Callable[[], Any]) -> None:
        self._ranks, self._blocks, self._after_block = ranks, blocks, after_block

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """The hooks of `fully_shard` must be off, and the ranks must exchange nothing else."""
        self._caller: nn.Module | None = None
        with contextlib.ExitStack() as hooks:
            for number, block in enumerate(self._blocks):
                enter = functools.partial(self._enter, number)
                for part in block.modules():  # Code may call a part without the block.
                    if next(part.parameters(), None) is not None:
                        hooks.enter_context(part.register_forward_pre_hook(enter, prepend=True))
                        hooks.enter_context(
                            part.register_forward_hook(self._leave, always_call=True)
                        )
            yield
        while self._blocks and self._help(_FINISHED):
            pass

    @private.never_compiled
    def _enter(self, number: int, module: nn.Module, args: Any) -> None:
        if self._caller is None:
            self._help(number)
            self._caller, self._running = module, self._blocks[number]

    @private.never_compiled
    def _leave(self, module: nn.Module, *_: Any) -> None:
        if module is self._caller:
            self._caller = None
            self._running.reshard()
            self._after_block()

    def _help(self, own: int) -> bool:
        """Whether any rank needed a block."""
        rows = self._ranks.start_gather([own])()
        needed = sorted({int(number) for (number,) in rows} - {_FINISHED})
        for number in needed:
            gather(self._blocks[number])
            if number != own:
                self._blocks[number].reshard()
        return bool(needed)
