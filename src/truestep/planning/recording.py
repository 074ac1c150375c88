"""A record of a pass: its operations, and when each piece of memory is taken and freed."""

import contextlib
import dataclasses
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.flop_counter import flop_registry

from truestep._support import private
from truestep._support.fake_tensors import FakeTensors, python_body
from truestep._support.tree import tensors_in

aten = torch.ops.aten
_COPIES = (aten._to_copy, aten.clone)


@dataclasses.dataclass(eq=False)
class Allocation:
    """One tensor's memory, which its views share. Times are places in the list of operations.

    Attributes:
        born: The operation that made it, or None if it was there before the pass.
        died: The first operation that no longer needs it, or None if it outlives the pass.
        grows_with_batch: Whether its size is in proportion to the batch's.
        weight: The parameter that it is, or is a copy of.
        gradient_of: The parameter whose gradient it is, or a part of that.
        parts: What it is a copy or the sum of.
    """

    nbytes: int
    dtype: torch.dtype
    born: int | None = None
    died: int | None = None
    grows_with_batch: bool = False
    weight: Tensor | None = None
    gradient_of: Tensor | None = None
    parts: tuple["Allocation", ...] = ()


class Operation(NamedTuple):
    """One kernel. `flops` is 0 for all but products and convolutions."""

    inputs: list[Allocation]
    outputs: list[Allocation]
    flops: int


class Recorder(private.TorchDispatchMode):
    """Runs operators on fake tensors, and notes what they would compute and allocate.

    Attributes:
        gradient_times: For each parameter that got a gradient, when that was complete.
    """

    def __init__(self, fakes: FakeTensors) -> None:
        super().__init__()
        self.allocations: list[Allocation] = []
        self.operations: list[Operation] = []
        self.gradient_times: dict[Tensor, int] = {}
        self._fakes, self._is_fixed = fakes, False
        self._live: dict[int, tuple[Allocation, Any]] = {}

    def allocation_of(self, tensor: Tensor) -> Allocation:
        storage = tensor.untyped_storage()
        if (key := id(storage)) not in self._live:
            self.allocations.append(allocation := Allocation(storage.nbytes(), tensor.dtype))
            self._live[key] = allocation, weakref.ref(storage, lambda _: self._note_freed(key))
        return self._live[key][0]

    def _note_freed(self, key: int) -> None:
        allocation, _ = self._live.pop(key)
        allocation.died = len(self.operations)

    def stop(self) -> None:
        """What is freed from now on has outlived the pass."""
        self._live.clear()

    def take_gradient(self, parameter: Tensor) -> None:
        """Note that `.grad` is complete, and free it. The layout decides how it is kept."""
        assert parameter.grad is not None
        pending = list(map(self.allocation_of, _dense_parts([parameter.grad])))
        while pending:
            allocation = pending.pop()
            allocation.gradient_of, allocation.grows_with_batch = parameter, False
            pending += allocation.parts
        self.gradient_times[parameter], parameter.grad = len(self.operations), None

    @contextlib.contextmanager
    def of_fixed_size(self) -> Iterator[None]:
        """What is allocated inside would be as large for a smaller batch."""
        before, self._is_fixed = self._is_fixed, True
        try:
            yield
        finally:
            self._is_fixed = before

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace == "prim":  # Such as asking a fake tensor for its device.
            return func(*args, **kwargs)
        if body := python_body(func):
            with self, self.of_fixed_size():  # The chunked loss, whose chunks have one size.
                return body(*args, **kwargs)

        tensors = tensors_in((args, kwargs))
        inputs = list(map(self.allocation_of, _dense_parts(tensors)))
        result = self._fakes.run(func, args, kwargs, tensors)
        known = len(self.allocations)
        outputs = list(map(self.allocation_of, _dense_parts(tensors_in(result))))
        for made in self.allocations[known:]:
            self._describe(made, func.overloadpacket, inputs)
        if not func.is_view and func.overloadpacket is not aten._unsafe_view:
            count = flop_registry.get(func.overloadpacket)
            flops = count(*args, **kwargs, out_val=result) if count else 0
            self.operations.append(Operation(inputs, outputs, flops))
        return result

    def _describe(self, made: Allocation, operator: Any, inputs: list[Allocation]) -> None:
        made.born = len(self.operations)
        made.grows_with_batch = not self._is_fixed and any(i.grows_with_batch for i in inputs)
        if operator in _COPIES and _elements(made) == _elements(inputs[0]):
            made.weight, made.parts = inputs[0].weight, (inputs[0],)
        elif operator is aten.add and {each.nbytes for each in inputs} == {made.nbytes}:
            made.parts = tuple(inputs)


def _elements(allocation: Allocation) -> int:
    return allocation.nbytes // allocation.dtype.itemsize


def _dense_parts(tensors: list[Tensor]) -> list[Tensor]:
    return [private.sparse_values(tensor) if tensor.is_sparse else tensor for tensor in tensors]
