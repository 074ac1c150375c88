"""The hooks through which THOR sees a layer's input together with the gradient at its output."""

import functools
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from truestep._support import private
from truestep.optim.thor.factors import Sums
from truestep.optim.thor.layers import Layer


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Step outside autocast and any function mode, which would cast products to half."""
    with private.without_function_modes(), torch.autocast(device.type, enabled=False):
        yield


class Recorder:
    """Sums up the backward passes of the layers named in `watched`, while it is attached.

    Attributes:
        gradient_scale: The factor between the gradients that flow and those of the summed loss.
            `None` takes the loss for a plain mean over the first dimension of each layer's input.
    """

    def __init__(self, layers: dict[str, Layer]) -> None:
        self.layers = layers
        self.watched: set[str] = set()
        self.gradient_scale: Tensor | float | None = None
        self.sums: dict[str, Sums] = {}
        self._handles: list[RemovableHandle] = []
        weakref.finalize(self, _remove, self._handles)

    def attach(self) -> None:
        for name, layer in self.layers.items():
            hook = _Hook(self, name)
            self._handles += [
                module.register_forward_hook(hook, prepend=True, with_kwargs=True)
                for module in layer.modules
            ]

    def detach(self) -> None:
        _remove(self._handles)

    def sums_of(self, name: str) -> Sums:
        if name not in self.sums:
            layer = self.layers[name]
            self.sums[name] = Sums.zeros(*layer.factor_shapes(), layer.weight.device)
        return self.sums[name]

    @private.never_compiled
    def tap(self, name: str, module: nn.Module, x: object, output: object) -> Tensor | None:
        """The output, with a node behind it that records this call during the backward pass."""
        if not (isinstance(x, Tensor) and isinstance(output, Tensor) and output.numel()):
            return None
        layer = self.layers[name]
        if not (output.requires_grad and layer.weight.requires_grad and layer.fits(x, output)):
            return None
        with full_precision(output.device):
            return _Tap.apply(output, x.detach(), functools.partial(self._add, name, module))

    def _add(self, name: str, module: nn.Module, x: Tensor, gradient: Tensor) -> None:
        examples = len(gradient) if gradient.ndim > 1 else 1
        scale = 1 / examples if self.gradient_scale is None else self.gradient_scale
        with full_precision(gradient.device):
            sums = self.sums_of(name)
            sums.examples.add_(examples)
            self.layers[name].add(sums, module, x, gradient.float() / scale)


class _Hook:
    """A forward hook that doesn't keep its recorder alive, and does nothing in a network's copy."""

    def __init__(self, recorder: Recorder | None = None, name: str = "") -> None:
        self.recorder = None if recorder is None else weakref.ref(recorder)
        self.name = name

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Hook, ()

    def __call__(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: object
    ) -> Tensor | None:
        recorder = None if self.recorder is None else self.recorder()
        if recorder is None or self.name not in recorder.watched:
            return None
        return recorder.tap(self.name, module, args[0] if args else kwargs.get("input"), output)


class _Tap(torch.autograd.Function):
    """The identity, which reports the layer's input and its own gradient.

    A tensor hook would not do. It is lost when an in-place activation changes a view, which is
    what a dense layer may return, and it would hold on to inputs that checkpointing frees.
    """

    @staticmethod
    def forward(
        ctx: Any, output: Tensor, x: Tensor, record: Callable[[Tensor, Tensor], None]
    ) -> Tensor:
        ctx.save_for_backward(x)
        ctx.record = record
        return output.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        # A pass that builds a graph belongs to a penalty or an inner loop, not to the loss.
        if not torch.is_grad_enabled():
            ctx.record(*ctx.saved_tensors, gradient)
        return gradient, None, None


def _remove(handles: list[RemovableHandle]) -> None:
    while handles:
        handles.pop().remove()
