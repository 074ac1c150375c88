"""Finds the layer where NaN or infinity first appears, and each layer's share of the gradient."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from truestep._support.floats import floats_in


class LayerWatch:
    """Uses forward hooks to record the order in which layers run, and the first non-finite output.

    Attributes:
        fault: The first input or output that was not finite, in words, or None.
    """

    def __init__(self, network: nn.Module) -> None:
        self._labels = {
            module: f"{path} ({type(module).__name__})" if path else type(module).__name__
            for path, module in network.named_modules()
        }
        self._finished: dict[nn.Module, None] = {}
        self._bad_inputs: set[nn.Module] = set()
        self.fault: str | None = None

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with contextlib.ExitStack() as exits:
            for module in self._labels:
                exits.enter_context(
                    module.register_forward_pre_hook(self._before, with_kwargs=True)
                )
                exits.enter_context(module.register_forward_hook(self._after))
            yield

    def _before(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        (self._bad_inputs.discard if is_finite((args, kwargs)) else self._bad_inputs.add)(module)

    def _after(self, module: nn.Module, args: Any, output: Any) -> None:
        self._finished[module] = None
        if self.fault is None and not is_finite(output):
            side = "input" if module in self._bad_inputs else "output"
            self.fault = f"the {side} of {self._labels[module]}"

    def squared_norms(self) -> dict[str, float]:
        """Return each layer's squared gradient norm, in the order of the backward pass."""
        seen: set[Tensor] = set()
        squares = {}
        for module in dict.fromkeys([*reversed(self._finished), *self._labels]):
            new = [p for p in module.parameters(False) if p.grad is not None and p not in seen]
            if new:
                seen.update(new)
                squares[self._labels[module]] = squared_norm(new)
        return squares

    def conclude(self, loss: float) -> tuple[dict[str, float], str | None]:
        """Return the layers' shares of the squared gradient norm, and where NaN first appeared.

        Call it after the backward passes. If the loss and the gradients are finite, the second
        value is None. Otherwise the shares are empty.
        """
        squares = self.squared_norms()
        total = sum(squares.values())
        if math.isfinite(loss + total):  # Infinities on the way, as in a mask, did no harm.
            largest = sorted(squares.items(), key=lambda layer: -layer[1])
            return {label: square / total for label, square in largest if total}, None
        if self.fault or not math.isfinite(loss):
            return {}, self.fault or "the loss, from outputs that are finite"
        label = next(label for label, square in squares.items() if not math.isfinite(square))
        return {}, f"the gradient of {label}"


def is_finite(value: Any) -> bool:
    return all(_values(tensor).isfinite().all() for tensor in floats_in(value))


def squared_norm(parameters: list[Tensor] | list[nn.Parameter]) -> float:
    """Return the sum of the squares of the parameters' gradients."""
    gradients = (_values(p.grad) for p in parameters if p.grad is not None)
    return sum((_norm(gradient) ** 2 for gradient in gradients), 0.0)


def largest_value(tensor: Tensor) -> float:
    """Return the largest absolute value among a tensor's finite elements, or 0 if it has none."""
    values = _values(tensor)
    return float(values.nan_to_num(0, 0, 0).abs().max()) if values.numel() else 0.0


def _norm(values: Tensor) -> float:
    """Return the L2 norm. The values are scaled first, so that their squares don't overflow."""
    scale = largest_value(values) or 1.0
    return scale * float((values.abs().float() / scale).norm())


def _values(tensor: Tensor) -> Tensor:
    return tensor.detach().coalesce().values() if tensor.is_sparse else tensor.detach()
