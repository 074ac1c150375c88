"""Leaving frozen weights out of a checkpoint, with a checksum in their place."""

import hashlib
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from truestep._support import shards
from truestep._support.quantised import plain_parts
from truestep._support.tensors import bytes_of, checksum, host_bytes
from truestep.errors import CheckpointError


class FrozenWeights:
    """A filter that leaves unchanged frozen weights out of a state, and puts them back on resume.

    Values are compared, because a weight can change without a gradient, as a teacher's does when it
    is an average of its student's.

    Args:
        gather: Takes this rank's value and returns every rank's.
    """

    def __init__(self, network: nn.Module, gather: Callable[[Any], list[Any]]) -> None:
        self._network, self._gather = network, gather
        self._digests: dict[Tensor, str] = {}
        self._unchanged: dict[Tensor, int] = {}
        self._saved: set[Tensor] = set()

    def start(self) -> None:
        """Record a checksum of each weight that is frozen, to notice if it later changes."""
        frozen = (p for p in self._network.parameters() if not p.requires_grad)
        self._unchanged = {p: checksum(_bytes(p)) for p in frozen if p not in self._saved}

    def _digest(self, parameter: Any) -> str:
        if parameter not in self._digests:
            self._digests[parameter] = _sha256(parameter)
        return self._digests[parameter]

    def note_saved(self, state: dict[str, Any]) -> None:
        """Keep saving the weights that `state`, an earlier checkpoint of this run, holds.

        Training may have changed them, so the user's base weights can't replace them on resume.
        """
        live = self._network.state_dict(keep_vars=True)
        saved = (live.get(key) for key in state["network"])
        self._saved.update(value for value in saved if isinstance(value, nn.Parameter))

    def leave_out(self, state: dict[str, Any]) -> dict[str, Any]:
        """Return `state` without the weights that have stayed frozen and unchanged since `start`.

        Their SHA-256 digests go under the key "frozen". A weight that has changed on any rank, or
        has been unfrozen, is saved from then on. Every rank must call it.
        """
        watched = list(self._unchanged)
        moved = [p.requires_grad or checksum(_bytes(p)) != self._unchanged[p] for p in watched]
        for parameter, *on_each_rank in zip(watched, *self._gather(moved), strict=True):
            if any(on_each_rank):
                del self._unchanged[parameter]
        frozen = {
            key: self._digest(value)
            for key, value in self._network.state_dict(keep_vars=True).items()
            if isinstance(value, nn.Parameter) and value in self._unchanged
        }
        for tree in (state, state["own"] or {}):
            if "network" in tree:
                tree["network"] = {k: v for k, v in tree["network"].items() if k not in frozen}
        return state | {"frozen": frozen}

    def put_back(self, state: dict[str, Any]) -> None:
        """Add to a loaded `state` the frozen weights that it left out, from the network.

        Raises `CheckpointError` if a weight of the network doesn't have the saved digest.
        """
        live, frozen = self._network.state_dict(keep_vars=True), state.pop("frozen", {})
        for key, digest in frozen.items():
            if key not in live or self._digest(live[key]) != digest:
                raise _other_base(key)
        for tree in (state, state["own"] or {}):
            if "network" in tree:
                tree["network"] |= {key: live[key].detach() for key in frozen}


def require_same_base(weights: Mapping[str, Any], digests: Mapping[str, str]) -> None:
    """Raise `CheckpointError` unless each frozen weight in `weights` has its saved SHA-256 digest.

    A float32 weight also passes if it has that digest in bfloat16 or float16, since the run may
    have kept its frozen weights in half precision.
    """
    for key, digest in digests.items():
        if (weight := weights.get(key)) is None:
            raise _other_base(key)
        halves = (torch.bfloat16, torch.float16) if weight.dtype == torch.float32 else ()
        if _sha256(weight) != digest and all(_sha256(weight.to(h)) != digest for h in halves):
            raise _other_base(key)


def _other_base(key: str) -> CheckpointError:
    return CheckpointError(
        f"The checkpoint was saved with trainable_only=True, and the frozen weight {key!r} is not "
        "the one it was trained with. Load the same base weights first."
    )


def _sha256(tensor: Tensor) -> str:
    return hashlib.sha256(host_bytes(_bytes(shards.whole(tensor))).data).hexdigest()


def _bytes(tensor: Tensor) -> Tensor:
    """Return the bytes of this rank's shard of a tensor, as one flat uint8 tensor."""
    rows = list(map(bytes_of, plain_parts(tensor).values()))
    return rows[0] if len(rows) == 1 else torch.cat(rows)
