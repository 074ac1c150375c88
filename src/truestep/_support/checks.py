"""Checks of option values. Each error names the option, the value received and what is accepted."""

import math
import numbers
from collections.abc import Collection
from typing import Any

from truestep.errors import InputError, did_you_mean


def check_flag(option: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{option} must be True or False, got {value!r}.")
    return value


def check_count(option: str, value: Any, least: int = 1) -> int:
    """Return `value` as an int, or raise unless it is a whole number of at least `least`."""
    problem = f"{option} must be a whole number of at least {least}, got {value!r}."
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(problem)
    if int(value) < least:
        raise InputError(problem)
    return int(value)


def check_number(
    option: str,
    value: Any,
    *,
    least: float | None = None,
    above: float | None = None,
    below: float = math.inf,
) -> float:
    """Return `value` as a float, or raise unless it is a finite number within the bounds.

    The bound `least` is inclusive. `above` and `below` are exclusive.
    """
    bounds = [f"at least {least:g}"] if least is not None else []
    bounds += [f"above {above:g}"] if above is not None else []
    bounds += [f"below {below:g}"] if below < math.inf else []
    problem = f"{option} must be a finite number, {' and '.join(bounds)}, got {value!r}."
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(problem)
    number = float(value)
    too_low = (least is not None and number < least) or (above is not None and number <= above)
    if too_low or not number < below:
        raise InputError(problem)
    return number


def check_choice(option: str, value: Any, choices: Collection[str]) -> str:
    """Return `value` in lower case, or raise unless that is one of `choices`."""
    problem = f"{option} must be one of {', '.join(map(repr, choices))}, got {value!r}."
    if not isinstance(value, str):
        raise TypeError(problem)
    if value.lower() not in choices:
        raise InputError(problem + did_you_mean(value.lower(), choices, most=1))
    return value.lower()


def check_function(option: str, value: Any, arguments: str) -> Any:
    """Return `value`, or raise unless it is callable and not a class.

    `arguments` describes the function's arguments in the error message.
    """
    if isinstance(value, type) or not callable(value):
        raise TypeError(f"{option} must be a function of {arguments}, got {value!r}.")
    return value
