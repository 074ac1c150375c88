"""Running a network's forward pass without leaving a trace in it."""

import contextlib
import copy
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from truestep._support.private import local


@contextlib.contextmanager
def left_unchanged(modules: Iterable[nn.Module], tensors: Iterable[Tensor]) -> Iterator[None]:
    """On leaving, put back the modules' attributes, and the values of these tensors.

    The contents of lists, dicts and sets among the attributes are put back too. The tensors'
    copies are kept in the host's memory.
    """
    attributes = [vars(module) for module in modules]
    containers = attributes + [
        value
        for own in attributes
        for value in own.values()
        if isinstance(value, list | dict | set | deque)
    ]
    contents = [
        (each, dict(each) if isinstance(each, dict) else copy.copy(each)) for each in containers
    ]
    dense = {tensor for tensor in tensors if tensor.layout == torch.strided}
    values = [(tensor, local(tensor).detach().to("cpu", copy=True)) for tensor in dense]
    try:
        yield
    finally:
        for container, before in contents:
            _refill(container, before)
        for tensor, value in values:
            data = local(tensor).data
            if data.shape != value.shape:  # Resized in place, as quantisation observers are.
                tensor.data = value.to(data.device)
            elif not torch.equal(data.cpu(), value):
                data.copy_(value)


def _refill(container: Any, before: Any) -> None:
    def identities(each: Any) -> list[int]:
        return list(map(id, [*each, *each.values()] if isinstance(each, dict) else each))

    if identities(container) != identities(before):
        container.clear()
        (container.update if isinstance(container, dict | set) else container.extend)(before)
