"""`truestep.log`, which reports figures from inside a forward pass."""

import threading
from typing import Any

import torch
from torch import Tensor

from truestep.errors import InputError


class _Current(threading.local):
    """Holds the figures of the pass that this thread is running, or None outside a pass."""

    def __init__(self) -> None:
        # No default on the class: torch 2.11's compiler would read it instead of this attribute.
        self.figures: list[tuple[str, Any]] | None = None


_current = _Current()


def log(name: str, value: Tensor | float) -> None:
    """Report a figure, such as an accuracy, from inside the network, the loss or an objective.

    The figure's mean over the step's samples appears in `result.terms`, the logs and the epoch's
    summary. In an evaluation it appears among the scores. The call never makes the host wait for
    the device. Outside a trainer it does nothing, so the network still runs without one. From a
    callback, use `Trainer.log` instead.

    Args:
        name: Any text other than `"loss"`.
        value: The batch's mean, or a tensor whose mean is taken.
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
    """Raise `InputError` unless `name` is a non-empty string other than "loss".

    `whose` starts the message, as in "A phase's".
    """
    if not isinstance(name, str) or name in ("", "loss"):
        raise InputError(f"{whose} name must be text other than 'loss', got {name!r}.")


class LoggedFigures:
    """A context manager that collects the figures which `log` is given inside its block."""

    def __enter__(self) -> "LoggedFigures":
        self._figures: list[tuple[str, Any]] = []
        self._outer, _current.figures = _current.figures, self._figures
        return self

    def __exit__(self, *error: object) -> None:
        _current.figures = self._outer

    def means(self, zero: Tensor) -> dict[str, Tensor]:
        """Return each name's mean over its calls of `log`, on the device of the scalar `zero`.

        Adding `zero` also turns Python numbers into tensors of its dtype.
        """
        if not self._figures:
            return {}
        by_name: dict[str, list[Tensor]] = {}
        for name, value in self._figures:
            by_name.setdefault(name, []).append(zero + value)
        return {
            name: values[0] if len(values) == 1 else torch.stack(values).mean()
            for name, values in by_name.items()
        }
