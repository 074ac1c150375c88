"""`truestep.log`: figures that a pass reports beside its loss."""

import threading
from typing import Any

import torch
from torch import Tensor

from truestep.errors import InputError


class _Current(threading.local):
    """The figures of the pass that this thread is running, or None outside one."""

    def __init__(self) -> None:
        # Not on the class, whose value the compiler of torch 2.11 would read in its place.
        self.figures: list[tuple[str, Any]] | None = None


_current = _Current()


def log(name: str, value: Tensor | float) -> None:
    """Inside a pass: report a figure, which `result.terms` gives as its mean over the step.

    `value` is the batch's mean, or a tensor to take the mean of. The host waits for nothing.
    Outside a trainer's pass this does nothing, so the network still runs on its own.
    """
    check_name(name)
    if not isinstance(value, (Tensor, int, float)):
        if not hasattr(value, "__float__"):
            raise InputError(f"log({name!r}, ...) takes a number or a tensor, got {value!r}.")
        value = float(value)
    if _current.figures is not None:
        figure = value.detach().float().mean() if isinstance(value, Tensor) else value
        _current.figures.append((name, figure))


def check_name(name: Any, whose: str = "A figure's") -> None:
    if not isinstance(name, str) or name in ("", "loss"):
        raise InputError(f"{whose} name must be text other than 'loss', got {name!r}.")


class LoggedFigures:
    """Collects what is logged inside a `with` block."""

    def __enter__(self) -> "LoggedFigures":
        self._figures: list[tuple[str, Any]] = []
        self._outer, _current.figures = _current.figures, self._figures
        return self

    def __exit__(self, *error: object) -> None:
        _current.figures = self._outer

    def means(self, zero: Tensor) -> dict[str, Tensor]:
        """By name, in the dtype and on the device of `zero`. A name logged twice has the mean."""
        if not self._figures:
            return {}
        by_name: dict[str, list[Tensor]] = {}
        for name, value in self._figures:
            by_name.setdefault(name, []).append(zero + value)
        return {
            name: values[0] if len(values) == 1 else torch.stack(values).mean()
            for name, values in by_name.items()
        }
