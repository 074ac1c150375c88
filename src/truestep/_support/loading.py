"""Loading a large `state_dict`, and one that has quantised layers."""

import contextlib
import copy
import gc
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from truestep._support.quantised import load_quantised


@contextlib.contextmanager
def without_garbage_collection() -> Iterator[None]:
    """Pause the garbage collector, which is slow while many objects are made.

    Its timing also varies, which would change when a trace sees a tensor being freed.
    """
    with contextlib.ExitStack() as stack:
        if gc.isenabled():
            stack.callback(gc.enable)
            gc.disable()
        yield


def load_state_dict(network: nn.Module, state: dict[str, Any], *, strict: bool = True) -> None:
    """Call `network.load_state_dict(state)`, also for a network with quantised layers.

    Such layers save some entries that they refuse to load. Those entries are accepted if the
    network has the same values after loading.
    """
    load_quantised(network, state := copy.copy(state))
    if getattr(network.load_state_dict, "__func__", None) is not nn.Module.load_state_dict:
        network.load_state_dict(state, **({} if strict else {"strict": False}))
        return
    missing, unexpected = network.load_state_dict(state, strict=False)
    live = network.state_dict() if unexpected else {}
    unexpected = [key for key in unexpected if not _is_same(live.get(key), state.get(key))]
    if strict and (missing or unexpected):
        raise RuntimeError(
            f"Can't load the {type(network).__name__}: the keys {missing} are missing, and "
            f"{unexpected} are unexpected."
        )


def _is_same(live: Any, saved: Any) -> bool:
    are_tensors = isinstance(live, Tensor) and isinstance(saved, Tensor)
    return are_tensors and torch.equal(live.cpu(), saved.cpu())
