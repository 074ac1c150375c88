"""Decides when images and convolution weights use the channels-last memory format."""

import contextlib
import copy
import functools
import logging
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from truestep._support import private
from truestep._support.attempts import Applied
from truestep._support.interrupts import DelayedInterrupt
from truestep._support.stateful import SavedState, Stateful
from truestep._support.tensors import with_strides_of
from truestep._support.tree import map_tensors
from truestep.devices import Device
from truestep.model.layout_watch import LayoutWatch

logger = logging.getLogger("truestep")

Companions = Callable[[Tensor], Iterable[Any]]
"""A function from a weight to the tensors that must share its strides: optimizer state and EMA."""


class MemoryFormat(Stateful):
    """Converts a pass's images and the convolutions' weights to channels-last, where that is on.

    The "usual format" is PyTorch's default, contiguous NCHW. Convolutions follow the format of
    their input, so converting the images is enough. Converting the weights too saves a tenth of a
    ResNet's step. The weights stay converted only between the steps of `train`, because elsewhere
    `.view` and safetensors need them contiguous.

    Args:
        option: `channels_last` of `create_trainer`. "auto" follows a rule, since a choice made by
            timing would differ between a run and its resumption.
        can_retry: Whether a pass that failed half-way can be run again in the usual format.

    Attributes:
        tuned: Whether channels-last is turned on. Once turned off, it stays off.
        is_guess: Whether the option is "auto". Channels-last is then used only once `is_checked`.
        is_checked: Whether passes under `watched` have shown that channels-last is safe.
        logs: Whether this rank logs the reason when channels-last is turned off.
        tunes_evaluation: Whether an evaluation may use channels-last. It would do so from each
            rank's second batch on, so a reproducible run turns this off.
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
        self.logs = self.tunes_evaluation = self._may_convert = True
        self._watch: LayoutWatch | None = None
        self._converted: list[Tensor] | None = None
        self._companions: Companions = lambda weight: ()

    @property
    def needs_check(self) -> bool:
        """Whether "auto" has chosen channels-last, and no pass has yet shown it to be safe."""
        return self.tuned and self.is_guess and not self.is_checked

    @property
    def is_in_use(self) -> bool:
        """Whether a pass that begins now is in channels-last."""
        return self.tuned and self._may_convert and not self.needs_check

    @contextlib.contextmanager
    def usual(self) -> Iterator[None]:
        """Don't convert input images to channels-last in the passes inside this block."""
        before, self._may_convert = self._may_convert, False
        try:
            yield
        finally:
            self._may_convert = before

    def watched(self) -> contextlib.AbstractContextManager[None]:
        """Return a context that checks whether channels-last would change its passes' results.

        If it would, the format is turned off. The context does nothing unless `needs_check` is
        true.
        """
        return self._watched() if self.needs_check else contextlib.nullcontext()

    @contextlib.contextmanager
    def _watched(self) -> Iterator[None]:
        watch = self._watch = LayoutWatch(self._weights())
        # Run eagerly, or the compiler would trace the watch. `set_stance` imports the compiler.
        may_compile = private.is_compiler_imported()
        try:
            with (
                torch.compiler.set_stance("force_eager")
                if may_compile
                else contextlib.nullcontext(),
                watch,
            ):
                yield
        finally:
            self._watch = None
        if watch.objection is not None:
            self.tuned = False
            self._announce(watch.objection)

    def for_evaluation(self) -> "MemoryFormat":
        """Return a copy for an evaluation, which checks anew that channels-last is safe.

        Eval mode may take another path through the network than training does.
        """
        other = copy.copy(self)
        other.is_checked = other.logs = False
        other.tuned &= self.tunes_evaluation
        return other

    def _announce(self, reason: str) -> None:
        if self.logs:
            logger.info("Channels-last is off, since %s. channels_last=False says so.", reason)

    def _weights(self) -> list[Tensor]:
        weights = (private.parameter_table(layer).get("weight") for layer in self._layers)
        return [weight for weight in dict.fromkeys(weights) if type(weight) is nn.Parameter]

    @property
    def signature(self) -> tuple[bool, bool]:
        """A value that changes whenever the strides of a step's tensors do."""
        return self.tuned, self._converted is not None

    def agree(self, tuned_on_each_rank: Iterable[Any]) -> None:
        """If any rank has turned channels-last off, turn it off on this one too."""
        self.tuned = self.tuned and all(tuned_on_each_rank)

    def of_inputs(self, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """Return the network's arguments, with images in channels-last if that format is in use."""
        if self._watch is not None:
            for images in filter(_is_images, (*args, *kwargs.values())):
                self._watch.follow_input(images)
        if not self.is_in_use:
            return args, kwargs
        return tuple(map(_as_channels_last, args)), {
            name: _as_channels_last(value) for name, value in kwargs.items()
        }

    def convert_weights(self, companions: Companions) -> None:
        """Convert the convolutions' weights to channels-last if it is on, and back if it is off.

        `companions(weight)` gives the tensors that must share its strides: optimizer state and EMA.
        """
        if not self.tuned:
            self.restore_weights()
        elif self._converted is None:
            self._companions = companions
            self._converted = [
                weight
                for weight in self._weights()
                if weight.is_contiguous()
                and not weight.is_contiguous(memory_format=torch.channels_last)
            ]
            self._rearrange(torch.channels_last)

    def restore_weights(self) -> None:
        """Make the converted weights contiguous again, along with their optimizer state and EMA."""
        if self._converted is not None:
            with DelayedInterrupt():
                self._rearrange(torch.contiguous_format)
                self._converted = None

    def _rearrange(self, memory_format: torch.memory_format) -> None:
        """Reorder the weights within their storage, so that aliases and CUDA graphs stay valid."""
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
        """Give gradients the strides of their weights, in backward passes inside this block.

        In channels-last these may differ in a dimension of size 1, about which DDP warns.
        """
        with contextlib.ExitStack() as hooks:
            for parameter in parameters if self.tuned else ():
                if parameter.ndim == 4 and 1 in parameter.shape:
                    relabel = functools.partial(with_strides_of, model=parameter)
                    hooks.enter_context(parameter.register_hook(relabel))
            yield

    def remedy(self, error: Exception) -> Applied | None:
        """Turn channels-last off for a retry, if `error` may be about strides, as a `.view`'s is.

        Returns an `Applied` that announces or reverts the change, or None if nothing was changed.
        """
        names_strides = any(word in str(error) for word in ("stride", "contiguous"))
        is_candidate = isinstance(error, RuntimeError) and names_strides
        if not (self.is_in_use and (is_candidate or isinstance(error, AssertionError))):
            return None
        self.tuned = False
        self.restore_weights()
        return Applied(
            functools.partial(self._announce, f"the network raised {type(error).__name__} in it"),
            functools.partial(setattr, self, "tuned", True),
        )

    def shared_state(self) -> dict[str, Any]:
        return {"channels_last": self.tuned, "channels_last_is_checked": self.is_checked}

    def restore(self, saved: SavedState) -> None:
        self.restore_weights()
        if not {"channels_last", "amp_level"} & saved.changed_options.keys():
            self.tuned &= saved.entries["channels_last"]
            self.is_checked = saved.entries["channels_last_is_checked"]


def in_usual_format(outputs: Any) -> Any:
    """Return `outputs` with each 4-D tensor contiguous, so that user code can `.view` it."""
    return map_tensors(lambda t: t.contiguous() if t.ndim == 4 else t, outputs)


def _is_images(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim == 4 and value.is_floating_point()


def _as_channels_last(value: Any) -> Any:
    # Not `.contiguous(...)`, which leaves an image of one channel as it is.
    return value.to(memory_format=torch.channels_last) if _is_images(value) else value
