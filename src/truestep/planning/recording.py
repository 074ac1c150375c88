"""Recording a pass: its operations, and when each piece of memory is allocated and freed."""

import contextlib
import dataclasses
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from truestep._support import private
from truestep._support.flops import flops_of
from truestep._support.private_fake_tensors import FakeTensors, python_body
from truestep._support.tree import tensors_in

aten = torch.ops.aten
_COPIES = (private.TO_COPY, aten.clone)
_CONVOLUTIONS = {aten.convolution: (1, 1), aten.convolution_backward: (2, 2)}
"""For each convolution operator: the weight's index among the arguments, and how many temporary
tensors of the weight's size the kernel makes, to reorder the weight and its gradient."""


@dataclasses.dataclass(eq=False)
class Allocation:
    """The memory of one tensor and its views. Times are indices in the list of operations.

    Attributes:
        born: The operation that allocated it, or None if it existed before the pass.
        died: The first operation after it was freed, or None if it outlives the pass.
        grows_with_batch: Whether its size is in proportion to the batch size.
        weight: The parameter that it holds, or holds a copy of.
        gradient_of: The parameter whose gradient it holds, or holds a summand of.
        parts: The allocations that were copied, cast or added up to make it.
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
    """One kernel, with what it reads and writes. Elementwise kernels have no `flops`."""

    inputs: list[Allocation]
    outputs: list[Allocation]
    flops: int


class Recorder(private.TorchDispatchMode):
    """A dispatch mode that runs operators on fake tensors, and records their work and memory.

    Attributes:
        gradient_times: For each parameter that got a gradient, the number of operations that had
            run when the gradient was complete.
    """

    def __init__(self, fakes: FakeTensors) -> None:
        super().__init__()
        self.allocations: list[Allocation] = []
        self.operations: list[Operation] = []
        self.gradient_times: dict[Tensor, int] = {}
        self._fakes = fakes
        self._may_grow: Callable[[Tensor], bool] = lambda tensor: True
        self._live: dict[int, tuple[Allocation, Any]] = {}

    def allocation_of(self, tensor: Tensor) -> Allocation:
        """Return the record of the tensor's storage, making it if the storage is new."""
        storage = tensor.untyped_storage()
        if (key := id(storage)) not in self._live:
            self.allocations.append(allocation := Allocation(storage.nbytes(), tensor.dtype))
            self._live[key] = allocation, weakref.ref(storage, lambda _: self._note_freed(key))
        return self._live[key][0]

    def _note_freed(self, key: int) -> None:
        allocation, _ = self._live.pop(key)
        allocation.died = len(self.operations)

    def stop(self) -> None:
        """Stop recording frees, so that what is still allocated counts as outliving the pass."""
        self._live.clear()

    def take_gradient(self, parameter: Tensor) -> None:
        """Record that the parameter's `.grad` is complete, and free it.

        How long a gradient takes memory depends on the layout, so the estimates add that later.
        """
        assert parameter.grad is not None
        pending = list(map(self.allocation_of, _dense_parts([parameter.grad])))
        while pending:
            allocation = pending.pop()
            allocation.gradient_of, allocation.grows_with_batch = parameter, False
            pending += allocation.parts
        self.gradient_times[parameter], parameter.grad = len(self.operations), None

    @contextlib.contextmanager
    def growing_only(self, rows: int | None) -> Iterator[None]:
        """Limit, within the context, which new tensors are marked as growing with the batch size.

        Normally that is any tensor computed from one that grows. Here its first dimension must also
        be `rows`. With None, no new tensor is marked.
        """
        before, self._may_grow = self._may_grow, lambda tensor: tensor.shape[:1] == (rows,)
        try:
            yield
        finally:
            self._may_grow = before

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace == "prim":  # Such as asking a fake tensor for its device.
            return func(*args, **kwargs)
        if body := python_body(func):
            with self, self.growing_only(len(args[0])):  # The loss, in chunks of a fixed size.
                return body(*args, **kwargs)

        tensors = tensors_in((args, kwargs))
        inputs = list(map(self.allocation_of, _dense_parts(tensors)))
        result = self._fakes.run(func, args, kwargs, tensors)
        outputs = []
        for tensor in _dense_parts(tensors_in(result)):
            known = len(self.allocations)
            outputs.append(self.allocation_of(tensor))
            if len(self.allocations) > known:
                self._describe(tensor, func.overloadpacket, inputs)
        if func.overloadpacket in _CONVOLUTIONS:
            place, copies = _CONVOLUTIONS[func.overloadpacket]
            now, weight = len(self.operations), args[place]
            self.allocations.append(Allocation(copies * weight.nbytes, weight.dtype, now, now + 1))
        if not func.is_view and func.overloadpacket is not private.UNSAFE_VIEW:
            self.operations.append(Operation(inputs, outputs, flops_of(func, args, kwargs, result)))
        return result

    def _describe(self, tensor: Tensor, operator: Any, inputs: list[Allocation]) -> None:
        """Fill in the record of a tensor that `operator` has just allocated."""
        made = self.allocation_of(tensor)
        made.born = len(self.operations)
        made.grows_with_batch = self._may_grow(tensor) and any(i.grows_with_batch for i in inputs)
        if operator in _COPIES and _elements(made) == _elements(inputs[0]):
            made.weight, made.parts = inputs[0].weight, (inputs[0],)
        elif operator is aten.add and {each.nbytes for each in inputs} == {made.nbytes}:
            made.parts = tuple(inputs)


def _elements(allocation: Allocation) -> int:
    return allocation.nbytes // allocation.dtype.itemsize


def _dense_parts(tensors: list[Tensor]) -> list[Tensor]:
    return [private.sparse_values(tensor) if tensor.is_sparse else tensor for tensor in tensors]
