"""Gathering sharded blocks for ranks that run them unequally often, as in generating text."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import nn

from truestep._support import private
from truestep._support.private_fsdp import gather
from truestep.parallel.ranks import Ranks

_FINISHED = -1


class OnDemandGathering:
    """Gathers a sharded block whenever any rank is about to run it, in passes without gradients.

    Before each block the ranks exchange the index of the block that each needs, and all take part
    in gathering those blocks. A rank that has finished goes on taking part until all have.

    Args:
        blocks: Modules under `fully_shard`, of which none contains another.
        after_block: Called when a block has run and been resharded.
    """

    def __init__(self, ranks: Ranks, blocks: Sequence[Any], after_block: Callable[[], Any]) -> None:
        self._ranks, self._blocks, self._after_block = ranks, blocks, after_block

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Gather each block just before it runs, within the context.

        On exit, this rank keeps joining the other ranks' all-gathers until all have finished. The
        hooks of `fully_shard` must be off, and the ranks must start no other collective.
        """
        self._caller: nn.Module | None = None
        with contextlib.ExitStack() as hooks:
            for index, block in enumerate(self._blocks):
                enter = functools.partial(self._enter, index)
                for part in block.modules():  # Code may call a part without the block.
                    if next(part.parameters(), None) is not None:
                        hooks.enter_context(part.register_forward_pre_hook(enter, prepend=True))
                        hooks.enter_context(
                            part.register_forward_hook(self._leave, always_call=True)
                        )
            yield
        while self._blocks and self._gather_needed(_FINISHED):
            pass

    @private.never_compiled
    def _enter(self, index: int, module: nn.Module, args: Any) -> None:
        if self._caller is None:
            self._gather_needed(index)
            self._caller, self._running = module, self._blocks[index]

    @private.never_compiled
    def _leave(self, module: nn.Module, *_: Any) -> None:
        if module is self._caller:
            self._caller = None
            self._running.reshard()
            self._after_block()

    def _gather_needed(self, wanted: int) -> bool:
        """Join the all-gather of each block that some rank needs, and return whether there was any.

        `wanted` is the index of the block that this rank needs, or `_FINISHED` for none. Only that
        block stays gathered here.
        """
        rows = self._ranks.start_gather([wanted])()
        needed = sorted({int(index) for (index,) in rows} - {_FINISHED})
        for index in needed:
            gather(self._blocks[index])
            if index != wanted:
                self._blocks[index].reshard()
        return bool(needed)
