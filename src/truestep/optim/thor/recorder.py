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
from truestep.optim.thor.attention import ProjectionsApart, find_attentions
from truestep.optim.thor.factors import FactorSums, Shapes
from truestep.optim.thor.layers import Layer


@contextmanager
def full_precision() -> Iterator[None]:
    """Turn off autocast and torch function modes inside the block, so that products stay fp32."""
    with private.without_function_modes(), private.without_autocast():
        yield


class FactorRecorder:
    """The owner of THOR's hooks on a network's layers, and of the `FactorSums` that they fill.

    Attributes:
        watched: The factors' shapes of each layer to record. The other layers' hooks do nothing.
        sums: By layer name, what was recorded since the optimizer last cleared this dict.
        gradient_scale: The ratio of the backward pass's gradients to the gradients of the summed
            loss. None assumes that the loss is a mean over the first dimension of each layer's
            input.
    """

    def __init__(self, network: nn.Module, layers: dict[str, Layer]) -> None:
        self.layers = layers
        self.watched: dict[str, Shapes] = {}
        self.gradient_scale: Tensor | float | None = None
        self.sums: dict[str, FactorSums] = {}
        self._attentions = find_attentions(network, layers)
        self._modes: list[ProjectionsApart] = []
        self._handles: list[RemovableHandle] = []
        weakref.finalize(self, _remove_hooks, self._handles)

    def attach(self) -> None:
        for name, layer in self.layers.items():
            hook = _ForwardHook(self, name)
            self._handles += [
                module.register_forward_hook(hook, prepend=True, with_kwargs=True)
                for module in layer.modules
            ]
        for module in self._attentions:
            self._handles += [
                module.register_forward_pre_hook(_BeforeAttention(self)),
                module.register_forward_hook(_AfterAttention(self), prepend=True, always_call=True),
            ]

    def detach(self) -> None:
        _remove_hooks(self._handles)
        self._leave_modes()

    def clear(self) -> None:
        """Forget what was recorded."""
        self.sums.clear()
        self._leave_modes()

    def sums_of(self, name: str) -> FactorSums:
        """Return the named layer's running sums, starting them at zero if there are none."""
        if name not in self.sums:
            self.sums[name] = FactorSums.zeros(*self.watched[name], self.layers[name].weight.device)
        return self.sums[name]

    @private.never_compiled
    def record_call(
        self, name: str, module: nn.Module, x: object, output: object, batch_dim: int = 0
    ) -> Tensor | None:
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
        examples = output.shape[batch_dim] if output.ndim > 1 else 1
        with full_precision():
            return _RecordInBackward.apply(
                output, x.detach(), functools.partial(self._add, name, module, examples)
            )

    @private.never_compiled
    def enter_attention(self, module: nn.MultiheadAttention) -> None:
        """Record the projections of this attention module until `leave_attention`."""

        def record(name: str | None, x: Tensor, output: Tensor) -> Tensor:
            if name is None or name not in self.watched:
                return output
            # The module has moved the first dimension of a batch-first input to second place.
            batch_dim = int(module.batch_first and x.ndim == 3)
            copy = self.record_call(name, module, x, output, batch_dim)
            return output if copy is None else copy

        names = self._attentions.get(module, [])
        if torch.is_grad_enabled() and not self.watched.keys().isdisjoint(names):
            self._modes.append(ProjectionsApart(module, names, record).__enter__())

    @private.never_compiled
    def leave_attention(self, module: nn.Module) -> None:
        if self._modes and self._modes[-1].module is module:
            self._modes.pop().__exit__(None, None, None)

    def _leave_modes(self) -> None:
        """Leave the modes that a `KeyboardInterrupt`, after which no hook runs, has left open."""
        while self._modes:
            self._modes.pop().__exit__(None, None, None)

    def _add(
        self, name: str, module: nn.Module, examples: int, x: Tensor, gradient: Tensor
    ) -> None:
        """Add one call's input `x` and output gradient to the named layer's sums."""
        x, gradient = shards.whole(x), shards.whole(gradient)  # The layer may be split.
        scale = 1 / examples if self.gradient_scale is None else self.gradient_scale
        with full_precision():
            sums = self.sums_of(name)
            sums.examples.add_(examples)
            self.layers[name].add(sums, module, x, gradient.float() / scale)


class _Hook(Observer):
    """A hook that holds the recorder weakly, and does nothing in a pickled or copied network."""

    def __init__(self, recorder: FactorRecorder | None = None, name: str = "") -> None:
        self.recorder = None if recorder is None else weakref.ref(recorder)
        self.name = name

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()

    def _recording(self) -> FactorRecorder | None:
        """Return the recorder, if it still exists and watches any layer in this step."""
        recorder = None if self.recorder is None else self.recorder()
        return recorder if recorder is not None and recorder.watched else None


class _BeforeAttention(_Hook):
    def __call__(self, module: nn.MultiheadAttention, args: object) -> None:
        if (recorder := self._recording()) is not None:
            recorder.enter_attention(module)


class _AfterAttention(_Hook):
    def __call__(self, module: nn.Module, args: object, output: object) -> None:
        if (recorder := self._recording()) is not None:
            recorder.leave_attention(module)


class _ForwardHook(_Hook):
    """The forward hook that passes a layer's input and output to the `FactorRecorder`."""

    def __call__(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: object
    ) -> Tensor | None:
        recorder = self._recording()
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
