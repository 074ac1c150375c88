"""The inputs and results of `truestep predict`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

import truestep as ts


class Prediction(NamedTuple):
    """A result of `truestep predict`.

    Attributes:
        text: What is printed.
        fields: The object for `--json`.
        cells: The row of a .csv or .tsv file. With None, it is `text` split at its tabs.
    """

    text: str
    fields: dict[str, Any]
    cells: Sequence[str] | None = None


class HoldsChat(ABC):
    """A mixin for recipes with which `truestep predict` holds a chat, if it is given no input."""

    @abstractmethod
    def reply(
        self, trainer: ts.Trainer, turns: Sequence[str], show: Callable[[str], None]
    ) -> Prediction:
        """Return the answer to the user's last turn, and pass each piece of it to `show` at once.

        `turns` has the user's and the model's texts in turn, and starts and ends with the user's.
        """


class LiteralInput(str):
    """A line from standard input. It is used as text, even if a file has that name."""


def ranked(
    name: str,
    chances: Tensor,
    classes: Sequence[str],
    top_k: int | None,
    *,
    multi_label: bool = False,
) -> Prediction:
    """Return the prediction for the input `name`, from each class's probability in `chances`.

    It names the likeliest class or, with `multi_label`, every class over 0.5. With `top_k` it also
    lists that many of the likeliest classes.
    """
    order = chances.argsort(descending=True, stable=True).tolist()
    chosen = order[: int((chances > 0.5).sum()) if multi_label else 1]
    shown = [(classes[i], float(chances[i])) for i in (order[:top_k] if top_k else chosen)]
    fields: dict[str, Any] = {"input": name}
    if multi_label:
        fields["labels"] = [classes[i] for i in chosen]
    else:
        fields |= {"label": shown[0][0], "probability": shown[0][1]}
    if top_k or multi_label:
        fields["top"] = [{"label": label, "probability": chance} for label, chance in shown]
    cells = [name, *(cell for label, chance in shown for cell in (label, f"{chance:.3f}"))]
    return Prediction("\t".join(cells), fields, cells)
