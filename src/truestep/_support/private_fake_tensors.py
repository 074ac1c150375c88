"""Running operators on PyTorch's fake tensors, which have a shape and a device but no memory."""

import functools
import logging
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch._library.custom_ops import OPDEFS
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
)

from truestep._support.tree import map_tensors, tensors_in

_logger = logging.getLogger(FakeTensor.__module__)

_MOST_REAL_FLOATS, _MOST_REAL_INTEGERS = 2**12, 2**22
_MOST_GUESSES = 100_000


class FakeTensors:
    """Runs operators on fake CPU tensors, except for small results that depend on no weight.

    So labels, masks and lengths keep their values, and code that branches on them takes its real
    path. What is large or depends on a parameter has no values.

    Args:
        guess: The value that a fake tensor is taken to be filled with, where its values are read.

    Attributes:
        guesses: How many times a fake tensor's values were read.
    """

    def __init__(self, guess: int) -> None:
        self._mode = FakeTensorMode(allow_non_fake_inputs=True)
        self._guess, self.guesses = guess, 0
        self._gradients: dict[Tensor, Tensor | None] = {}

    def __enter__(self) -> Self:
        _logger.addFilter(_drop)  # The fake mode logs a traceback for each error that it raises.
        return self

    def __exit__(self, *error: object) -> None:
        """Restore the gradients of real tensors that the code has used, such as a teacher's."""
        _logger.removeFilter(_drop)
        for tensor, gradient in self._gradients.items():
            tensor.grad = gradient

    def stand_in(self, tensor: Tensor) -> Tensor:
        """Return a fake tensor for a parameter or a large tensor, and a CPU copy of a small one."""
        if isinstance(tensor, nn.Parameter) or tensor.is_meta or not _is_small(tensor):
            with self._mode:
                return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        return tensor.detach().to("cpu", copy=True)

    def run(self, operator: Any, args: Any, kwargs: dict[str, Any], inputs: list[Tensor]) -> Any:
        """Run an ATen operator for a dispatch mode, with real values only where they are cheap.

        The result is real if no input is fake or a parameter, and it is small or a view. Otherwise
        it is fake, unless the operator must read values: fake inputs are then filled with the
        guess. `inputs` are the tensors among the arguments.
        """
        for tensor in inputs:
            is_real_leaf = not isinstance(tensor, FakeTensor) and tensor.is_leaf
            if is_real_leaf and tensor.requires_grad and tensor not in self._gradients:
                self._gradients[tensor], tensor.grad = tensor.grad, None
        are_known = not any(isinstance(tensor, FakeTensor | nn.Parameter) for tensor in inputs)
        if are_known and inputs and (operator.is_view or operator._schema.is_mutable):
            return operator(*args, **kwargs)
        if operator is torch.ops.aten.index.Tensor:
            args = args[0], [each for index in args[1] for each in self._as_positions(index)]
        try:
            with self._mode:
                is_grouped = operator.name() == "aten::_grouped_mm"
                result = (_grouped_mm if is_grouped else operator)(*args, **kwargs)
        except (DataDependentOutputException, DynamicOutputShapeException):
            args, kwargs = map_tensors(self._with_values, (args, kwargs))
            return operator(*args, **kwargs)
        if are_known and all(map(_is_small, tensors_in(result))):
            return operator(*args, **kwargs)
        return result

    def _as_positions(self, index: Tensor | None) -> tuple[Tensor | None, ...]:
        """Turn a boolean mask into integer indices, so that the indexed tensor needs no values."""
        if index is None or index.dtype != torch.bool:
            return (index,)
        return self._with_values(index).nonzero(as_tuple=True)

    def _with_values(self, tensor: Tensor) -> Tensor:
        """Replace a fake tensor by a real one filled with `guess`. Return a real one as it is."""
        if not isinstance(tensor, FakeTensor):
            return tensor
        self.guesses += 1
        if self.guesses > _MOST_GUESSES:
            raise RuntimeError("a loop goes on until a tensor has some value")
        return torch.full((), self._guess, dtype=tensor.dtype, device="cpu").expand(tensor.shape)


def _drop(record: logging.LogRecord) -> bool:
    return False


def _grouped_mm(left: Tensor, right: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Run a mixture of experts' grouped product in bfloat16, since fake tensors refuse fp32."""
    return torch._grouped_mm(left.bfloat16(), right.bfloat16(), *args, **kwargs).to(left.dtype)


def _is_small(tensor: Tensor) -> bool:
    most = _MOST_REAL_FLOATS if tensor.is_floating_point() else _MOST_REAL_INTEGERS
    return tensor.numel() <= most


@functools.cache
def python_body(operator: Any) -> Callable[..., Any] | None:
    """Return the Python function behind a custom operator of truestep, or else None.

    On fake tensors the operator itself would compute only the shapes of its results.
    """
    return OPDEFS[operator.name()]._init_fn if operator.namespace == "truestep" else None
