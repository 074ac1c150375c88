"""The key `class_weights`, which weighs each class in the loss."""

import math
from collections.abc import Sequence
from typing import Literal

from pydantic import NonNegativeFloat

from truestep.errors import InputError

ClassWeights = Literal["inverse_log", "balanced", "equal"] | list[NonNegativeFloat]


def check_class_weights(chosen: ClassWeights, classes: int) -> None:
    if isinstance(chosen, list) and len(chosen) != classes:
        raise InputError(
            f"class_weights has {len(chosen)} entries, but the data has {classes} classes. "
            "Give one weight a class."
        )


def class_weights(chosen: ClassWeights, counts: Sequence[int]) -> list[float] | None:
    """Return each class's weight in the loss, or None for equal weights.

    `counts` has the number of training items of each class.
    """
    total = sum(counts)
    if chosen == "inverse_log":  # from ENet (Paszke et al., 2016): between 1.4 and 50
        return [1 / math.log(1.02 + count / total) for count in counts]
    if chosen == "balanced":
        return [total / (len(counts) * max(count, 1)) for count in counts]
    return chosen if isinstance(chosen, list) else None
