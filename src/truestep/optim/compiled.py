"""The update of each large weight as one compiled kernel, for `compile=True` on a GPU.

PyTorch's fused kernels read a weight three times: for the optimizer, for the EMA, and for its copy
in half precision. Inductor can't look into them, so each is written here as its formula.

The compiled function takes one weight, flattened. So it is compiled once in seconds, whatever the
network's size, and a weight's bits don't depend on which other weights have a gradient.

Inductor's code for it has run on a CPU, and not yet on a GPU.
"""

import functools
import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from truestep._support import private
from truestep._support.compiling import first_line, with_own_code
from truestep._support.stateful import Write
from truestep._support.tensors import all_local
from truestep.optim.gradients import Gradients
from truestep.optim.update import Update

logger = logging.getLogger("truestep")

LARGE = 2**21
"""Smaller weights stay with the fused kernels, since each compiled call takes the host 0.1 ms."""

_MULTIPLE = 16
"""Triton loads several elements at once only if it knows their number to be a multiple of this."""


class _Row(NamedTuple):
    """One weight's part of a kernel call, whose positional arguments are lists over the weights."""

    kernel: functools.partial[Any]
    position: int
    keywords: dict[str, Any]


class CompiledUpdate(Update):
    """An `Update` that takes each large weight out of the fused kernels, into one compiled call.

    A weight's average and its copy are then written early, with the weight itself. So this can't
    serve a strategy that changes the weights after the optimizers.
    """

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        # The autotuner would copy all that a kernel writes, to time its variants.
        options: dict[str, Any] = {"triton.autotune_pointwise": False}
        # With the compiler turned off, `fullgraph=True` would raise after the writes were made.
        self._compiled: Callable[..., None] | None = torch.compile(
            with_own_code(_apply), dynamic=True, options=options
        )

    def merged(self, writes: list[Write], gradients: Gradients) -> list[Write]:
        large = set(filter(_is_large, all_local(gradients.parameters)))
        if not large:
            return writes
        result: list[Write] = []
        rows: dict[Tensor, list[_Row]] = {}
        for write in writes:
            if not (isinstance(write, functools.partial) and write.func in _FORMULAS):
                result.append(write)
                continue
            others, keywords = [], functools.cache(functools.partial(self._keywords, write))
            for position, (target, source) in enumerate(zip(*write.args[:2], strict=True)):
                if not (target in large or source in rows) or source.stride() != target.stride():
                    others.append(position)
                elif source in rows:
                    rows[source].append(_Row(write, position, keywords()))
                else:
                    rows[target] = [_Row(write, position, keywords())]
                    result.append(functools.partial(self._run, rows[target]))
            result += [_only(write, others)] if others else []
        return result

    def _keywords(self, kernel: functools.partial[Any]) -> dict[str, Any]:
        """Put hyperparameters into tensors, so that changing one compiles nothing again."""
        given, device = kernel.keywords, self._device.location
        return given | {
            name: torch.full((), given[name], dtype=torch.float64, device=device)
            for name in ("weight_decay", "momentum", "beta1", "beta2", "eps")
            if name in given
        }

    def _run(self, rows: list[_Row]) -> None:
        if self._compiled is not None:
            flat = functools.cache(_flat)  # The compiler must see that the rows share a weight.
            calls = [
                (_FORMULAS[kernel.func], [flat(c[i]) if c else None for c in kernel.args], keywords)
                for kernel, i, keywords in rows
            ]
            try:
                return self._compiled(calls)
            except private.compiler_error() as error:  # Nothing has been written yet.
                self._compiled = None
                logger.warning("compile=True: the update can't be compiled: %s", first_line(error))
        for row in rows:
            _only(row.kernel, [row.position])()


def _is_large(weight: Tensor) -> bool:
    """Return whether a weight is large, and of a size and layout that the compiled code takes."""
    if weight.numel() < LARGE or weight.numel() % _MULTIPLE:
        return False
    return weight.is_contiguous() or weight.is_contiguous(memory_format=torch.channels_last)


def _only(kernel: functools.partial[Any], positions: list[int]) -> Write:
    """Return the kernel call for only some of its weights."""
    lists = ([tensors[i] for i in positions] if tensors else [] for tensors in kernel.args)
    return functools.partial(kernel.func, *lists, **kernel.keywords)


def _flat(tensor: Tensor) -> Tensor:
    return tensor.as_strided((tensor.numel(),), (1,)).detach()


def _apply(calls: list[tuple[Callable[..., None], list[Any], dict[str, Any]]]) -> None:
    _, (weight, *_), _ = calls[0]
    private.assume(weight.numel() % _MULTIPLE == 0)
    for formula, tensors, keywords in calls:
        formula(*tensors, **keywords)


def _write(tensor: Tensor, value: Tensor, skip: Tensor) -> None:
    tensor.copy_(torch.where(skip == 1, tensor, value))


def _direction(gradient: Tensor, given: dict[str, Any]) -> Tensor:
    """Divide the gradient in place, as the fused kernels do, and return what to descend along."""
    if given.get("grad_scale") is not None:
        _write(gradient, gradient / given["grad_scale"], given["found_inf"])
    return -gradient if given["maximize"] else gradient


def _sgd(weight: Tensor, gradient: Tensor, velocity: Tensor | None, **given: Any) -> None:
    skip, momentum = given["found_inf"], given["momentum"].float()
    change = _direction(gradient, given) + given["weight_decay"].float() * weight
    if velocity is not None:
        _write(velocity, momentum * velocity + change, skip)
        change = change + momentum * velocity if given["nesterov"] else velocity
    _write(weight, weight - given["lr"].float() * change, skip)


def _adam(
    weight: Tensor,
    gradient: Tensor,
    mean: Tensor,
    square: Tensor,
    largest_square: Tensor | None,
    steps: Tensor,
    *,
    is_decoupled: bool,
    **given: Any,
) -> None:
    skip, decay = given["found_inf"], given["weight_decay"].float() * weight
    direction = _direction(gradient, given) if is_decoupled else _direction(gradient, given) + decay
    shares = (1 - given["beta1"]).float(), (1 - given["beta2"]).float()
    _write(mean, mean + shares[0] * (direction - mean), skip)
    _write(square, square + shares[1] * (direction.square() - square), skip)
    if largest_square is not None:
        _write(largest_square, largest_square.maximum(square), skip)
        square = largest_square
    # This is 1 - beta ** steps, which in float32 would lose three digits.
    first, second = (-(steps * (-share).log1p()).expm1() for share in shares)
    change = mean / first / ((square / second).sqrt() + given["eps"].float())
    _write(
        weight, weight - given["lr"].float() * (change + decay if is_decoupled else change), skip
    )


def _copy(target: Tensor, source: Tensor) -> None:
    target.copy_(source)


_FORMULAS: dict[Any, Callable[..., None]] = {
    private.fused_sgd_: _sgd,  # The EMA is a call of this kernel too.
    private.fused_adam_: functools.partial(_adam, is_decoupled=False),
    private.fused_adamw_: functools.partial(_adam, is_decoupled=True),
    private.foreach_copy_: _copy,
}
