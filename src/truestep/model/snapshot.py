"""Running a network's forward pass without leaving a trace in it."""

import contextlib
import copy
import math
import warnings
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from truestep._support.interrupts import run_to_its_end
from truestep._support.private import local


@contextlib.contextmanager
def left_unchanged(modules: Iterable[nn.Module], most_bytes: float = math.inf) -> Iterator[None]:
    """On leaving, put back the modules' attributes, parameters, buffers and generators.

    The contents of lists, dicts and sets among the attributes are put back too. Tensors are copied
    to the host, the smallest first, up to `most_bytes`. A change to any other gets a warning.
    """
    modules = list(modules)
    attributes = [value for module in modules for value in vars(module).values()]
    containers = [
        *map(vars, modules),
        *(v for v in attributes if isinstance(v, list | dict | set | deque)),
    ]
    contents = [
        (each, dict(each) if isinstance(each, dict) else copy.copy(each)) for each in containers
    ]
    generators = [(g, g.get_state()) for g in attributes if isinstance(g, torch.Generator)]
    held = [*attributes, *(t for m in modules for t in (*m.parameters(False), *m.buffers(False)))]
    tensors = dict.fromkeys(t for t in held if isinstance(t, Tensor) and t.layout == torch.strided)
    copies, norms = {}, {}
    for tensor in sorted(tensors, key=lambda tensor: local(tensor).nbytes):
        most_bytes -= local(tensor).nbytes
        if most_bytes >= 0:
            copies[tensor] = local(tensor).detach().to("cpu", copy=True)
        else:
            norms[tensor] = _norm(tensor)

    def put_back() -> None:
        for container, before in contents:
            _refill(container, before)
        for generator, state in generators:
            generator.set_state(state)
        for tensor, value in copies.items():
            data = local(tensor).data
            if data.shape != value.shape:  # Resized in place, as quantisation observers are.
                tensor.data = value.to(data.device)
            elif not torch.equal(data.cpu(), value) and 0 not in data.stride():
                data.copy_(value)

    try:
        yield
    finally:
        run_to_its_end(put_back)
        if any(_norm(tensor) != norm for tensor, norm in norms.items()):
            warnings.warn(
                "The forward pass changes weights that are too large to put back after a trial "
                "pass. Pass loss_weight, or the count of a truestep.Objective, to have no trials.",
                stacklevel=2,
            )


def _norm(tensor: Tensor) -> float:
    values = local(tensor).detach()
    return float(values.norm().nan_to_num() if values.is_floating_point() else values.sum())


def _refill(container: Any, before: Any) -> None:
    def identities(each: Any) -> list[int]:
        return list(map(id, [*each, *each.values()] if isinstance(each, dict) else each))

    if identities(container) != identities(before):
        container.clear()
        (container.update if isinstance(container, dict | set) else container.extend)(before)
