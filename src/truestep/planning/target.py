"""The device that a plan is for. It need not be present, since traces use fake CPU tensors."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor

from truestep.devices import Device
from truestep.errors import InputError


class Target(Device):
    """The device to plan for. This base class stands for a CPU like the planner's."""

    copies_in_collectives = True
    """Whether gathering and scattering take a second buffer, as gloo's do."""

    def __init__(self) -> None:
        super().__init__(torch.device("cpu"))

    @contextlib.contextmanager
    def kernels(self) -> Iterator[None]:
        """Make operators save the same tensors for backward as on the target, in this context."""
        # The workspace of oneDNN's LSTM has no size on fake tensors, so use the plain LSTM.
        mkldnn: Any = torch.backends.mkldnn
        before, mkldnn.enabled = mkldnn.enabled, False
        try:
            yield
        finally:
            mkldnn.enabled = before


class AcceleratorTarget(Target):
    """A recent GPU to plan for, which is imitated on fake CPU tensors.

    Mixed precision is traced with truestep's own casting rules, which match CUDA's autocast.
    """

    is_host = copies_in_collectives = False

    def has_half_units(self, dtype: torch.dtype) -> bool:
        return True

    @contextlib.contextmanager
    def kernels(self) -> Iterator[None]:
        attention, dropout = F.scaled_dot_product_attention, F.dropout

        def fused_attention(*args: Any, **named: Any) -> Tensor:
            """Call `scaled_dot_product_attention` without dropout, to get a GPU's memory use.

            With dropout, the CPU's kernel saves all attention scores for backward. A GPU's saves
            none.
            """
            given: dict[str, Any] = dict(
                zip(("attn_mask", "dropout_p", "is_causal"), args[3:], strict=False)
            )
            given.update(named, dropout_p=0.0)
            return attention(*args[:3], **given)

        def fused_dropout(
            input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
        ) -> Tensor:
            """Apply dropout that saves a one-byte mask for backward, as on a GPU, not floats."""
            if training and 0 < p < 1 and not inplace:
                return torch.native_dropout(input, p, True)[0]
            return dropout(input, p, training, inplace)

        # These are patched, since a function mode is off during recomputation in backward.
        fused = {"scaled_dot_product_attention": fused_attention, "dropout": fused_dropout}
        with super().kernels(), mock.patch.multiple(F, **fused):  # type: ignore[call-overload]
            yield


def target_device(option: Any) -> Target:
    """Return the target that the `device` option of `create_trainer` stands for."""
    if option == "auto":
        option = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        kind = torch.device(option).type
    except (RuntimeError, TypeError):
        raise InputError(f"device must be 'auto', 'cpu' or 'cuda', got {option!r}.") from None
    return Target() if kind == "cpu" else AcceleratorTarget()
