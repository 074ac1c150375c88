"""Loading a `state_dict` in a time that grows with its size, not with the square of it."""

import contextlib
import gc
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn
from torch.nn.modules.module import _IncompatibleKeys


@contextlib.contextmanager
def without_garbage_collection() -> Iterator[None]:
    """Making many objects at once sets off repeated searches of all that the process holds."""
    with contextlib.ExitStack() as stack:
        if gc.isenabled():
            stack.callback(gc.enable)
            gc.disable()
        yield


def load_state_dict(network: nn.Module, state: Mapping[str, Any], *, strict: bool = True) -> None:
    """`network.load_state_dict(state)`, where each child would search all keys of its parent."""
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
    if errors or (strict and any(unmatched)):
        raise RuntimeError(f"Can't load the {type(network).__name__}: {errors or unmatched}")
