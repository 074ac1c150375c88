"""Runs one batch repeatedly, each time from the same state and with the same random numbers."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from truestep._support import private
from truestep._support.floats import HALVES, floats_in, map_floats, to_fp32
from truestep._support.tensors import to_device
from truestep._support.tree import items_of, map_tensors, tensors_in
from truestep.devices import device_for
from truestep.devices.randomness import preserved
from truestep.model.objectives.base import target_of
from truestep.model.objectives.choice import as_objective
from truestep.precision.doctor.trace import Recorder, TensorSummary, Trace
from truestep.precision.levels import Precision
from truestep.state.user_state import UserState

_RANDOM_OPERATIONS = (
    *("native_dropout", "bernoulli", "bernoulli_", "normal_", "uniform_", "exponential_"),
    *("rand_like", "randn_like"),
)


class Probe:
    """Runs one batch forward and backward at any precision, and records every operation's values.

    The network, its gradients, the batch and the random generators are left as they were, so that
    runs at different precisions can be compared.
    """

    def __init__(self, network: nn.Module, loss: Any, batch: Any) -> None:
        self.network = network
        self.device = next((p.device for p in network.parameters()), torch.device("cpu"))
        self.batch = to_device(batch, self.device)
        self._objective = as_objective(loss)
        self._owners = [network, *self._objective.modules()]
        roots = [("network", network), *(("loss", each) for each in self._objective.functions)]
        self._state = UserState(roots, logs=False)
        self._state.leave_to_optimizers(p for p in network.parameters() if p.requires_grad)

    def run(self, precision: Precision, scale: float = 1) -> Trace:
        """Run the batch forward and backward at this precision and loss scale.

        Returns a `Trace`, with a summary of each operation's results and gradients.
        """
        trace = Trace(scale)
        recorder = Recorder(trace)
        # A network may write to its inputs.
        batch = map_tensors(
            lambda t: t.detach().clone().requires_grad_(t.requires_grad), self.batch
        )
        finite_before = self._finite_buffers()
        runner = _RecordedRunner(self.network, precision, recorder)
        with (
            self._restoring(),
            torch.enable_grad(),
            _RandomNumbersInFp32(),
            sdpa_kernel(SDPBackend.MATH),
        ):
            output = self._objective.forward(runner, batch)
            trace.outputs = [
                TensorSummary.of(tensor) for tensor in floats_in(output) if tensor.numel()
            ]
            with recorder:
                terms = self._objective.score(runner, output, batch).terms
                loss = functools.reduce(torch.add, terms.values())
            trace.loss, trace.loss_source = loss.item(), recorder.source_of([loss])
            if loss.requires_grad and loss.isfinite():
                precision.backward(loss, torch.full_like(loss, scale))
            recorder.release()
            for name, parameter in self.network.named_parameters():
                if parameter.grad is not None and parameter.numel():
                    trace.gradients[name] = TensorSummary.of(parameter.grad, scale)
            trace.non_finite_buffers = sorted(finite_before - self._finite_buffers())
        return trace

    def non_finite_input(self) -> str | None:
        """Return text that locates the batch's first NaN or +inf, or None if it has none.

        -inf is allowed, because masks hold it on purpose.
        """
        for key, item in items_of(self.batch) or [(0, self.batch)]:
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
        """Clear the gradients for the block, and restore them on exit.

        The random generators, and the buffers and attributes of the network and loss, are restored
        too.
        """
        modules = [module for owner in self._owners for module in owner.modules()]
        tensors = {t for m in modules for t in (*m.parameters(False), *m.buffers(False))}
        gradients = {tensor: tensor.grad for tensor in tensors}
        for tensor in tensors:
            tensor.grad = None
        try:
            with preserved(device_for(self.device)), self._state.undone():
                yield
        finally:
            for tensor, gradient in gradients.items():
                tensor.grad = gradient


class _RecordedRunner:
    """The runner through which an objective calls the network, with each operation recorded."""

    def __init__(self, network: nn.Module, precision: Precision, recorder: Recorder) -> None:
        self._network, self._precision, self._recorder = network, precision, recorder

    def _recorded(self, target: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        recorder = self._recorder
        with (
            self._precision.applied(floats_in(target)),
            recorder.following(self._network),
            recorder,
        ):
            output = function(*args, **kwargs)
        return to_fp32(output)

    def call_network(self, args: Any, kwargs: Any, target: Any = None) -> Any:
        return self._recorded(target, self._network, *args, **kwargs)

    def call(self, function: Callable[..., Any], batch: Any) -> tuple[Any, list[Any]]:
        with self._network.register_forward_hook(lambda _, args, output: to_fp32(output)):
            return self._recorded(target_of(batch), function, self._network, batch), []

    def call_uncast(self, function: Callable[..., Any], *args: Any) -> Any:
        return function(self._network, *args)


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided


class _RandomNumbersInFp32(private.TorchDispatchMode):
    """A dispatch mode that draws random numbers in fp32, and casts them for a half tensor.

    The same generator state gives other numbers in half than in fp32, so without this mode the two
    passes would have different dropout masks.
    """

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        if (
            name not in _RANDOM_OPERATIONS
            or args[0].dtype not in HALVES
            or kwargs.get("dtype") is not None
        ):
            return func(*args, **kwargs)
        drawn = func(*to_fp32(args), **kwargs)
        if name.endswith("_"):
            return args[0].copy_(drawn)
        return map_floats(lambda tensor: tensor.to(args[0].dtype), drawn)
