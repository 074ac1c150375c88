"""`truestep.log`, which reports figures from inside a forward pass."""

import math
import threading
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from truestep.errors import InputError


class _Current(threading.local):
    """Holds the figures of the pass that this thread is running, or None outside a pass."""

    def __init__(self) -> None:
        # No default on the class: torch 2.11's compiler would read it instead of this attribute.
        self.figures: list[tuple[str, str, Any]] | None = None


_current = _Current()


class Figure(NamedTuple):
    """A logged figure's name, and how its values are combined: "mean", "sum" or "max"."""

    name: str
    reduce: str


def log(name: str, value: Tensor | float, reduce: str = "mean") -> None:
    """Report a figure, such as an accuracy, from inside the network, the loss or an objective.

    The figure appears in `result.terms`, the logs and the epoch's summary, which leaves out skipped
    steps. In an evaluation it appears among the scores. The call never makes the host wait for the
    device. Outside a trainer it does nothing, so the network still runs without one. From a
    callback, use `Trainer.log` instead.

    Args:
        name: Any text other than `"loss"`.
        value: The batch's figure, or a tensor whose elements are combined by `reduce`.
        reduce: How values are combined over batches, ranks and an epoch's steps: `"mean"`, in
            which a batch counts by its samples, `"sum"` or `"max"`.
    """
    check_name(name)
    if reduce not in ("mean", "sum", "max"):
        raise InputError(f"log({name!r}, ...) takes reduce='mean', 'sum' or 'max', got {reduce!r}.")
    if not isinstance(value, (Tensor, int, float)):
        if not hasattr(value, "__float__"):
            raise InputError(f"log({name!r}, ...) takes a number or a tensor, got {value!r}.")
        value = float(value)
    if _current.figures is not None:
        figure = _reduced(value.detach().float(), reduce) if isinstance(value, Tensor) else value
        _current.figures.append((name, reduce, figure))


def _reduced(values: Tensor, reduce: str) -> Tensor:
    if reduce == "max":
        return values.max() if values.numel() else values.new_full((), -math.inf)
    return values.sum() if reduce == "sum" else values.mean()


def require_one_reduction(figures: Iterable[Figure]) -> None:
    """Raise `InputError` if a name was logged with two values of `reduce`."""
    first: dict[str, str] = {}
    for name, reduce in figures:
        if first.setdefault(name, reduce) != reduce:
            raise InputError(
                f"log({name!r}, ...) was called with reduce={first[name]!r} and with "
                f"reduce={reduce!r}. Give the two figures different names."
            )


def check_name(name: Any, whose: str = "A figure's") -> None:
    """Raise `InputError` unless `name` is a non-empty string other than "loss".

    `whose` starts the message, as in "A phase's".
    """
    if not isinstance(name, str) or name in ("", "loss"):
        raise InputError(f"{whose} name must be text other than 'loss', got {name!r}.")


class LoggedFigures:
    """A context manager that collects the figures which `log` is given inside its block."""

    def __enter__(self) -> "LoggedFigures":
        self._figures: list[tuple[str, str, Any]] = []
        self._outer, _current.figures = _current.figures, self._figures
        return self

    def __exit__(self, *error: object) -> None:
        _current.figures = self._outer

    def values(self, zero: Tensor, *, with_sums: bool = True) -> dict[Figure, Tensor]:
        """Return each logged figure, reduced over its calls of `log`, as a tensor like `zero`.

        Without `with_sums`, figures with `reduce="sum"` are 0. All ranks but one use that for code
        which every rank runs on the same values, so that those count once.
        """
        if not self._figures:
            return {}
        calls: dict[Figure, list[Tensor]] = {}
        for name, reduce, value in self._figures:
            counts = with_sums or reduce != "sum"
            calls.setdefault(Figure(name, reduce), []).append(zero + value if counts else zero)
        return {
            figure: values[0] if len(values) == 1 else _reduced(torch.stack(values), figure.reduce)
            for figure, values in calls.items()
        }
