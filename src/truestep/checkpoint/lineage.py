"""Checking that a folder's checkpoint belongs to a trainer that is too far on to load it."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from truestep.errors import CheckpointError


def require_same_run(
    state: Mapping[str, Any], network: nn.Module, history: Sequence[Mapping[str, Any]]
) -> None:
    """Raise `CheckpointError` if `state` is another run's, since this run's saves would prune it.

    A run is recognised by the losses of its epochs in `history`. Before the first epoch has ended,
    only the names and shapes of the network's parameters can be compared.
    """
    then = _losses(state["progress"]["history"])
    same_epochs = then == _losses(history[: len(then)])
    if then and same_epochs:
        return
    saved = state["network"]
    for name, value in network.state_dict(keep_vars=True).items():
        if not isinstance(value, nn.Parameter) or name in state.get("frozen", ()):
            continue
        if getattr(saved.get(name), "shape", None) != value.shape:
            raise _refusal(f"network (it has no {name!r} of shape {tuple(value.shape)})")
    if not same_epochs:
        raise _refusal("run (its epochs had other losses than this trainer's)")


def _losses(history: Sequence[Mapping[str, Any]]) -> list[str]:
    return [repr(summary.get("loss")) for summary in history]  # As text, NaN equals NaN.


def _refusal(kind: str) -> CheckpointError:
    return CheckpointError(
        f"it is of another {kind}, and saving there would prune it. Choose another folder."
    )
