"""Channels-last: when it is used, on what, and how it is given up."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from truestep._support import private
from truestep._support.interrupts import DelayedInterrupt
from truestep._support.stateful import SavedState, Stateful
from truestep._support.tensors import laid_out_like
from truestep._support.tree import map_tensors
from truestep.devices import Device

T = TypeVar("T")
Companions = Callable[[Tensor], Iterable[Any]]
"""Gives the tensors that must have a weight's strides: its optimizer state and its average."""


class MemoryFormat(Stateful):
    """The order in memory of a pass's images, and of the convolutions' weights.

    Convolutions follow the format of their input, so converting the images is enough. Converting
    the weights too saves a tenth of a ResNet's step. That is done only from one step to the next
    inside `train`: anywhere else they stay fit for `.view` and safetensors.

    Args:
        option: `channels_last` of `create_trainer`. "auto" follows a rule, since a choice made by
            timing would differ between a run and its resumption.
        can_retry: Whether a pass that failed half-way can be run again in the usual format.

    Attributes:
        tuned: Whether channels-last is in use. Once given up, it stays so.
        is_guess: Whether the rule chose it. It is then used only once it `is_checked`.
    """

    def __init__(
        self,
        network: nn.Module,
        option: bool | str,
        device: Device,
        dtype: torch.dtype,
        *,
        can_retry: bool,
    ) -> None:
        self._layers = [m for m in network.modules() if isinstance(m, nn.Conv2d)]
        self.is_guess, self.is_checked = option == "auto", False
        if self.is_guess:
            option = can_retry and bool(self._layers) and device.prefers_channels_last(dtype)
        self.tuned = bool(option)
        self._converts: bool | None = None
        self._converted: list[Tensor] | None = None
        self._companions: Companions = lambda weight: ()

    @property
    def needs_check(self) -> bool:
        return self.tuned and self.is_guess and not self.is_checked

    @property
    def is_in_use(self) -> bool:
        """Whether a pass that begins now is in channels-last."""
        return self.tuned and (not self.needs_check if self._converts is None else self._converts)

    @contextlib.contextmanager
    def converting(self, converts: bool) -> Iterator[None]:
        """Inside, passes are in the usual format, or in the tuned one whether checked or not."""
        before, self._converts = self._converts, converts
        try:
            yield
        finally:
            self._converts = before

    @property
    def signature(self) -> tuple[bool, bool]:
        """Changes whenever the strides of a step's tensors do."""
        return self.tuned, self._converted is not None

    def agree(self, tuned_on_each_rank: Iterable[Any]) -> None:
        """What one rank had to give up, all do."""
        self.tuned = self.tuned and all(tuned_on_each_rank)

    def of_inputs(self, args: Any, kwargs: Any) -> tuple[Any, Any]:
        if not self.is_in_use:
            return args, kwargs
        return tuple(map(_as_channels_last, args)), {
            name: _as_channels_last(value) for name, value in kwargs.items()
        }

    def convert_weights(self, companions: Companions) -> None:
        if not self.tuned:
            self.restore_weights()
        elif self._converted is None:
            tables = map(private.parameter_table, self._layers)
            self._companions = companions
            self._converted = [
                weight
                for weight in dict.fromkeys(table.get("weight") for table in tables)
                if type(weight) is nn.Parameter
                and weight.is_contiguous()
                and not weight.is_contiguous(memory_format=torch.channels_last)
            ]
            self._rearrange(torch.channels_last)

    def restore_weights(self) -> None:
        if self._converted is not None:
            with DelayedInterrupt():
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

    @contextlib.contextmanager
    def matching_gradient_strides(self, parameters: Iterable[Tensor]) -> Iterator[None]:
        """Give gradients their weights' strides in dimensions of size 1, about which DDP warns."""
        with contextlib.ExitStack() as hooks:
            for parameter in parameters if self.tuned else ():
                if parameter.ndim == 4 and 1 in parameter.shape:
                    relabel = functools.partial(laid_out_like, model=parameter)
                    hooks.enter_context(parameter.register_hook(relabel))
            yield

    def explains(self, error: Exception) -> bool:
        """Whether this is how a network fails that relies on the usual format."""
        names_strides = any(word in str(error) for word in ("stride", "contiguous"))
        return isinstance(error, AssertionError) or (
            isinstance(error, RuntimeError) and names_strides
        )

    def with_fallback(self, attempt: Callable[[], T], undo: Callable[[], Any] = lambda: None) -> T:
        """`attempt()`. If it fails in channels-last, as a `.view` does, give that up and retry."""
        if not self.tuned:
            return attempt()
        try:
            return attempt()
        except Exception as error:
            if not self.explains(error):
                raise
        self.tuned = False
        self.restore_weights()
        undo()
        return attempt()

    def shared_state(self) -> dict[str, Any]:
        return {"channels_last": self.tuned, "channels_last_is_checked": self.is_checked}

    def restore(self, saved: SavedState) -> None:
        self.restore_weights()
        if not {"channels_last", "amp_level"} & saved.changed_options.keys():
            self.tuned &= saved.entries["channels_last"]
            self.is_checked = saved.entries.get("channels_last_is_checked", False)


def in_usual_format(outputs: Any) -> Any:
    """Channels-last images made contiguous, for users' code that calls `.view` on them."""
    return map_tensors(lambda t: t.contiguous() if t.ndim == 4 else t, outputs)


def _as_channels_last(value: Any) -> Any:
    if isinstance(value, Tensor) and value.ndim == 4 and value.is_floating_point():
        # Not `.contiguous(...)`, which leaves an image of one channel as it is.
        return value.to(memory_format=torch.channels_last)
    return value
