"""Loading a `state_dict` in a time that grows with its size, not with the square of it."""

import contextlib
import copy
import gc
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import _IncompatibleKeys

from truestep._support.quantised import load_quantised


@contextlib.contextmanager
def without_garbage_collection() -> Iterator[None]:
    """Making many objects at once sets off repeated searches of all that the process holds."""
    with contextlib.ExitStack() as stack:
        if gc.isenabled():
            stack.callback(gc.enable)
            gc.disable()
        yield


def load_state_dict(network: nn.Module, state: dict[str, Any], *, strict: bool = True) -> None:
    """`network.load_state_dict(state)`, where each child would search all keys of its parent.

    It also takes the entries that a module saves and doesn't load, as quantised layers do.
    """
    load_quantised(network, state := copy.copy(state))
    if getattr(network.load_state_dict, "__func__", None) is not nn.Module.load_state_dict:
        network.load_state_dict(state, **({} if strict else {"strict": False}))
        return
    metadata, errors = getattr(state, "_metadata", {}), list[str]()
    unmatched = _IncompatibleKeys([], [])

    def load(module: nn.Module, own: dict[str, Any], prefix: str) -> None:
        module._load_from_state_dict(
            own, prefix, metadata.get(prefix[:-1], {}), True, *unmatched, errors
        )
        by_child: dict[str, dict[str, Any]] = defaultdict(dict)
        for key, value in own.items() if module._modules else ():
            if key.startswith(prefix):
                by_child[key[len(prefix) :].partition(".")[0]][key] = value
        for name, child in module._modules.items():
            if child is not None:
                load(child, by_child[name], f"{prefix}{name}.")
        for hook in module._load_state_dict_post_hooks.values():
            hook(module, unmatched)

    load(network, dict(state), "")
    if unexpected := unmatched.unexpected_keys:
        live = network.state_dict()
        unexpected[:] = [key for key in unexpected if not _is_same(live.get(key), state.get(key))]
    if errors or (strict and any(unmatched)):
        raise RuntimeError(f"Can't load the {type(network).__name__}: {errors or unmatched}")


def _is_same(live: Any, saved: Any) -> bool:
    are_tensors = isinstance(live, Tensor) and isinstance(saved, Tensor)
    return are_tensors and torch.equal(live.cpu(), saved.cpu())
