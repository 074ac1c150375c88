"""Channels-last, where it pays and for as long as the network can bear it."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from truestep._support import private


def channels_last_pays(network: nn.Module, device: torch.device, dtype: torch.dtype) -> bool:
    """By rule, since a choice made by timing would differ between a run and its resumption."""
    convolves = any(isinstance(module, nn.Conv2d) for module in network.modules())
    # Tensor cores want it; cuDNN's fp32 kernels are faster without.
    return convolves and (device.type != "cuda" or dtype != torch.float32)


class Layout:
    """Convolutions follow the layout of their input, so converting the images is enough.

    Converting the weights too saves a tenth of a ResNet's step. That is done only from one step
    to the next inside `train`: anywhere else they stay fit for `.view` and safetensors.
    """

    def __init__(self, network: nn.Module, channels_last: bool) -> None:
        self.channels_last = channels_last
        self._network = network
        self._converted: list[Tensor] | None = None
        self._companions: Callable[[Tensor], Iterable[Any]] = lambda weight: ()

    def of_input(self, value: Any) -> Any:
        if isinstance(value, Tensor) and value.ndim == 4 and value.is_floating_point():
            # Not `.contiguous(...)`, which leaves an image of one channel as it is.
            return value.to(memory_format=torch.channels_last)
        return value

    def convert_weights(self, companions: Callable[[Tensor], Iterable[Any]]) -> None:
        """`companions(weight)` are those that must have its strides: its state and average."""
        if self._converted is None:
            layers = [m for m in self._network.modules() if isinstance(m, nn.Conv2d)]
            weights = dict.fromkeys(
                private.parameter_table(layer).get("weight") for layer in layers
            )
            self._companions = companions
            self._converted = [
                weight
                for weight in weights
                if type(weight) is nn.Parameter
                and weight.is_contiguous()
                and not weight.is_contiguous(memory_format=torch.channels_last)
            ]
            self._rearrange(torch.channels_last)

    def restore_weights(self) -> None:
        self._rearrange(torch.contiguous_format)
        self._converted = None

    def _rearrange(self, memory_format: torch.memory_format) -> None:
        """In the same memory, so that aliases of the weights and captured graphs stay valid."""
        for weight in self._converted or ():
            for tensor in (weight, *self._companions(weight)):
                if isinstance(tensor, Tensor) and tensor.shape == weight.shape:
                    values = tensor.data.clone(memory_format=memory_format)
                    tensor.data = tensor.data.as_strided(values.shape, values.stride()).copy_(
                        values
                    )
            if weight.grad is not None:
                weight.grad = weight.grad.contiguous(memory_format=memory_format)

    def give_up(self) -> None:
        self.channels_last = False
        self.restore_weights()

    def in_any(self, attempt: Callable[[], Any], undo: Callable[[], Any] = lambda: None) -> Any:
        """`attempt()`. If it fails in channels-last, as a `.view` does, give that layout up."""
        if not self.channels_last:
            return attempt()
        try:
            return attempt()
        except AssertionError:
            pass
        except RuntimeError as error:
            if not any(word in str(error) for word in ("stride", "contiguous")):
                raise
        self.give_up()
        undo()
        return attempt()
