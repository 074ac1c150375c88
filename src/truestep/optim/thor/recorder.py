"""The hooks that record, for THOR, each layer's input and the gradient at its output."""

import functools
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from truestep._support import private, shards
from truestep._support.stand_ins import Observer
from truestep.optim.thor.factors import FactorSums
from truestep.optim.thor.layers import Layer


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Turn off autocast and torch function modes inside the block, so that products stay fp32."""
    with private.without_function_modes(), torch.autocast(device.type, enabled=False):
        yield


class FactorRecorder:
    """The owner of THOR's hooks on a network's layers, and of the `FactorSums` that they fill.

    Attributes:
        watched: The names of the layers to record. The other layers' hooks do nothing.
        sums: By layer name, what was recorded since the optimizer last cleared this dict.
        gradient_scale: The ratio of the backward pass's gradients to the gradients of the summed
            loss. None assumes that the loss is a mean over the first dimension of each layer's
            input.
    """

    def __init__(self, layers: dict[str, Layer]) -> None:
        self.layers = layers
        self.watched: set[str] = set()
        self.gradient_scale: Tensor | float | None = None
        self.sums: dict[str, FactorSums] = {}
        self._handles: list[RemovableHandle] = []
        weakref.finalize(self, _remove_hooks, self._handles)

    def attach(self) -> None:
        for name, layer in self.layers.items():
            hook = _ForwardHook(self, name)
            self._handles += [
                module.register_forward_hook(hook, prepend=True, with_kwargs=True)
                for module in layer.modules
            ]

    def detach(self) -> None:
        _remove_hooks(self._handles)

    def sums_of(self, name: str) -> FactorSums:
        """Return the named layer's running sums, starting them at zero if there are none."""
        if name not in self.sums:
            layer = self.layers[name]
            self.sums[name] = FactorSums.zeros(*layer.factor_shapes(), layer.weight.device)
        return self.sums[name]

    @private.never_compiled
    def record_call(self, name: str, module: nn.Module, x: object, output: object) -> Tensor | None:
        """Return a copy of a layer's `output` whose backward pass adds this call to the sums.

        The result is None if the call needs no gradient or its shapes don't match the weight.
        """
        if not (isinstance(x, Tensor) and isinstance(output, Tensor) and output.numel()):
            return None
        layer = self.layers[name]
        if not (
            output.requires_grad
            and layer.weight.requires_grad
            and layer.has_usual_shapes(x, output)
        ):
            return None
        with full_precision(output.device):
            return _RecordInBackward.apply(
                output, x.detach(), functools.partial(self._add, name, module)
            )

    def _add(self, name: str, module: nn.Module, x: Tensor, gradient: Tensor) -> None:
        """Add one call's input `x` and output gradient to the named layer's sums."""
        x, gradient = shards.whole(x), shards.whole(gradient)  # The layer may be split.
        examples = len(gradient) if gradient.ndim > 1 else 1
        scale = 1 / examples if self.gradient_scale is None else self.gradient_scale
        with full_precision(gradient.device):
            sums = self.sums_of(name)
            sums.examples.add_(examples)
            self.layers[name].add(sums, module, x, gradient.float() / scale)


class _ForwardHook(Observer):
    """The forward hook that passes a layer's input and output to the `FactorRecorder`.

    It holds the recorder weakly, and does nothing in a pickled or deep-copied network.
    """

    def __init__(self, recorder: FactorRecorder | None = None, name: str = "") -> None:
        self.recorder = None if recorder is None else weakref.ref(recorder)
        self.name = name

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _ForwardHook, ()

    def __call__(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: object
    ) -> Tensor | None:
        recorder = None if self.recorder is None else self.recorder()
        if recorder is None or self.name not in recorder.watched:
            return None
        return recorder.record_call(
            self.name, module, args[0] if args else kwargs.get("input"), output
        )


class _RecordInBackward(torch.autograd.Function):
    """An identity function whose backward calls `record(layer input, output gradient)`.

    A tensor hook would not do. It is lost when an in-place activation changes a view, which a dense
    layer may return, and it would hold on to inputs that activation checkpointing frees.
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


def _remove_hooks(handles: list[RemovableHandle]) -> None:
    while handles:
        handles.pop().remove()
