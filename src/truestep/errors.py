"""The exceptions that truestep raises, and the wording shared by their messages."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """A mistake in an option or a file. The message names the cause and the repair."""


class CheckpointError(RuntimeError):
    """A checkpoint can't be written, read or resumed from."""


class NonFiniteError(RuntimeError):
    """Training can't go on, because its steps are not finite."""


def did_you_mean(name: str, known: Iterable[str], most: int = 3) -> str:
    """A sentence, with a leading space, that offers the nearest known names. Empty if none is."""
    nearest = difflib.get_close_matches(name, list(known), n=most)
    return f" Did you mean {' or '.join(map(repr, nearest))}?" if nearest else ""
