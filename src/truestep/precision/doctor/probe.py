"""Runs one batch again and again, each time from the same state and the same random numbers."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from truestep._support import private
from truestep._support.tensors import to_device
from truestep._support.tree import map_tensors, tensors_in
from truestep.devices import device_for
from truestep.devices.randomness import preserved
from truestep.model.objective import Objective
from truestep.precision.doctor.trace import Recorder, Trace, Values
from truestep.precision.floats import HALVES, floats_in, map_floats, to_fp32
from truestep.precision.levels import Precision

_DRAWS = (
    *("native_dropout", "bernoulli", "bernoulli_", "normal_", "uniform_", "exponential_"),
    *("rand_like", "randn_like"),
)


class Probe:
    """One batch on a network, to be traced at any precision without changing either."""

    def __init__(self, network: nn.Module, loss: Callable[..., Tensor] | None, batch: Any) -> None:
        self.network = network
        self.device = next((p.device for p in network.parameters()), torch.device("cpu"))
        self.batch = to_device(batch, self.device)
        self._objective = Objective(network, loss)
        self._owners = [network, loss] if isinstance(loss, nn.Module) else [network]

    def run(self, precision: Precision, scale: float = 1) -> Trace:
        trace = Trace(scale)
        recorder = Recorder(trace)
        # A network may write to its inputs.
        batch = map_tensors(
            lambda t: t.detach().clone().requires_grad_(t.requires_grad), self.batch
        )
        args, kwargs, target = self._objective.split(batch)
        finite_before = self._finite_buffers()

        def recorded() -> Any:
            with recorder.following(self.network), recorder:
                return self.network(*args, **kwargs)

        with self._restoring(), torch.enable_grad(), _DrawingInFp32(), sdpa_kernel(SDPBackend.MATH):
            output = precision.forward(recorded)
            trace.outputs = [Values.of(tensor) for tensor in floats_in(output) if tensor.numel()]
            with recorder:
                loss, _ = self._objective.score(output, target)
            trace.loss, trace.loss_source = loss.item(), recorder.source_of([loss])
            if loss.requires_grad and loss.isfinite():
                precision.backward(loss, torch.full_like(loss, scale))
            recorder.release()
            for name, parameter in self.network.named_parameters():
                if parameter.grad is not None and parameter.numel():
                    trace.gradients[name] = Values.of(parameter.grad, scale)
            trace.spoiled_buffers = sorted(finite_before - self._finite_buffers())
        return trace

    def non_finite_input(self) -> str | None:
        """Which tensor of the batch holds NaN or +inf. Masks hold -inf on purpose."""
        items = self.batch if isinstance(self.batch, dict | list | tuple) else [self.batch]
        for key, item in items.items() if isinstance(items, dict) else enumerate(items):
            for tensor in tensors_in(item):
                if tensor.is_floating_point() and (bad := ~(tensor < torch.inf)).any():
                    kind = "NaN" if tensor.isnan().any() else "inf"
                    return f"batch[{key!r}] holds {kind} at index {bad.nonzero()[0].tolist()}"
        return None

    def non_finite_parameter(self) -> str | None:
        parameters = self.network.named_parameters()
        return next((name for name, value in parameters if not value.isfinite().all()), None)

    def _finite_buffers(self) -> set[str]:
        buffers = self.network.named_buffers()
        return {name for name, value in buffers if _is_dense(value) and value.isfinite().all()}

    @contextlib.contextmanager
    def _restoring(self) -> Iterator[None]:
        modules = [module for owner in self._owners for module in owner.modules()]
        tables = [table for m in modules for table in (vars(m), private.buffer_table(m))]
        # A scripted module's table of buffers is no dict.
        attributes = [(table, dict(table)) for table in tables if isinstance(table, dict)]
        tensors = {
            t for m in modules for t in (*m.parameters(False), *m.buffers(False)) if _is_dense(t)
        }
        saved = [(tensor, tensor.detach().to("cpu", copy=True), tensor.grad) for tensor in tensors]
        for tensor in tensors:
            tensor.grad = None
        try:
            with preserved(device_for(self.device)):
                yield
        finally:
            for current, earlier in attributes:
                current.clear()
                current.update(earlier)
            for tensor, value, gradient in saved:
                if not torch.equal(tensor.cpu(), value):
                    tensor.data.copy_(value)
                tensor.grad = gradient


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided


class _DrawingInFp32(private.TorchDispatchMode):
    """One generator state gives other numbers in half than in fp32, so draw them all in fp32."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        if name not in _DRAWS or args[0].dtype not in HALVES or kwargs.get("dtype") is not None:
            return func(*args, **kwargs)
        drawn = func(*to_fp32(args), **kwargs)
        if name.endswith("_"):
            return args[0].copy_(drawn)
        return map_floats(lambda tensor: tensor.to(args[0].dtype), drawn)
