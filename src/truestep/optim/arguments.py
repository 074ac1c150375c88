"""Checks of the numbers that schedules, losses and optimizers take, given as `name=value`."""

import math
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any

from truestep.errors import InputError


def check_number(**arguments: object) -> None:
    _check(arguments, Real, lambda value: 0 <= value < math.inf, "a finite number, 0 or more")


def check_positive(**arguments: object) -> None:
    _check(arguments, Real, lambda value: 0 < value < math.inf, "a finite number above 0")


def check_fraction(**arguments: object) -> None:
    _check(arguments, Real, lambda value: 0 <= value < 1, "at least 0 and less than 1")


def check_count(*, least: int = 1, **arguments: object) -> None:
    _check(arguments, Integral, lambda value: value >= least, f"a whole number, {least} or more")


def _check(
    arguments: dict[str, object], kind: type, accepts: Callable[[Any], bool], wanted: str
) -> None:
    for name, value in arguments.items():
        if isinstance(value, bool) or not isinstance(value, kind) or not accepts(value):
            raise InputError(f"{name} must be {wanted}, but got {value!r}.")
