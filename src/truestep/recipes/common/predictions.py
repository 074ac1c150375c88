"""The inputs and results of `truestep predict`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor


class Prediction(NamedTuple):
    """A result of `truestep predict`: the line that is printed, and the object for `--json`."""

    text: str
    fields: dict[str, Any]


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
    text = "".join(f"\t{label}\t{chance:.3f}" for label, chance in shown)
    return Prediction(name + text, fields)
