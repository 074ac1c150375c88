"""Draws the dropout between an RNN's layers from the device's generator, instead of cuDNN's.

cuDNN keeps a random state that no checkpoint holds. PyTorch rebuilds that state, and makes the host
wait, whenever the generator was seeded, which happens before every step. A single layer needs no
such state, so the RNN is run one layer at a time.
"""

import warnings
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from truestep._support import private
from truestep._support.forwards import WrappedForwards

_KERNELS = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)


def layer_by_layer(model: nn.Module) -> WrappedForwards:
    """Return wrappers that make the model's multi-layer RNNs with dropout run a layer at a time."""
    rnns = [m for m in model.modules() if isinstance(m, nn.RNNBase)]
    return WrappedForwards({m: [_forward] for m in rnns if m.dropout and m.num_layers > 1})


@private.never_compiled
def _forward(forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    with _SplitKernel(), warnings.catch_warnings():
        # cuDNN warns as it copies one layer's weights out of the flat buffer of all layers.
        warnings.filterwarnings("ignore", "RNN module weights are not part of single")
        return forward(*args, **kwargs)


class _SplitKernel(TorchFunctionMode):
    """A function mode that replaces one call of an RNN kernel by a call for each layer."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _KERNELS or kwargs:
            return func(*args, **(kwargs or {}))
        # A packed sequence brings its batch sizes after the data, and has no `batch_first`.
        x, *rest = args
        sizes = [] if isinstance(rest[2], bool) else [rest.pop(0)]
        first, weights, has_biases, layers, dropout, training, bidirectional, *batch_first = rest
        if not training:
            return func(*args)

        directions, per_layer, finals = 1 + bidirectional, len(weights) // layers, []
        for layer in range(layers):
            rows = slice(layer * directions, (layer + 1) * directions)
            x, *final = func(
                F.dropout(x, dropout) if layer else x,
                *sizes,
                first[rows] if isinstance(first, torch.Tensor) else [each[rows] for each in first],
                weights[layer * per_layer : (layer + 1) * per_layer],
                *(has_biases, 1, 0.0, True, bidirectional, *batch_first),
            )
            finals.append(final)
        return x, *map(torch.cat, zip(*finals, strict=True))
