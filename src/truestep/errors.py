"""The exceptions that truestep raises, and the wording shared by their messages."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """Raised for a mistake in an option, the data or a file.

    The message names the cause and how to repair it.
    """


class CheckpointError(RuntimeError):
    """Raised when a checkpoint can't be written, read or resumed from."""


class NonFiniteError(RuntimeError):
    """Raised when training can't go on, because its steps have NaN or infinite values.

    That happens after `max_consecutive_skips` skipped steps in a row, or at the first such step
    with `drop_overflow_update=False`.
    """


class RankMismatchError(RuntimeError):
    """Raised on every rank when fingerprints show that the ranks' weights or states differ.

    The message names the odd rank and the first tensor in which it differs.
    """


def did_you_mean(name: str, known: Iterable[str], most: int = 3) -> str:
    """Return " Did you mean ...?" with the known names nearest to `name`, or "" if none is near."""
    nearest = difflib.get_close_matches(name, list(known), n=most)
    return f" Did you mean {' or '.join(map(repr, nearest))}?" if nearest else ""
