"""Leaving frozen weights out of a checkpoint, with a checksum in their place."""

import hashlib
from typing import Any

import torch
from torch import Tensor, nn

from truestep._support import private
from truestep._support.private import is_sharded
from truestep.errors import CheckpointError


class FrozenWeights:
    """Takes weights that were never trained out of a state, and puts them back on resume."""

    def __init__(self, network: nn.Module) -> None:
        self._network = network
        self._digests: dict[Tensor, tuple[int, str]] = {}
        self._ever_trained: set[Tensor] = set()

    def _digest(self, parameter: Any) -> str:
        version, digest = self._digests.get(parameter, (-1, ""))
        if version != private.version(parameter):
            whole = parameter.full_tensor() if is_sharded(parameter) else parameter
            values = whole.detach().cpu().contiguous().view(-1).view(torch.uint8)
            digest = hashlib.sha256(values.numpy().data).hexdigest()
            self._digests[parameter] = private.version(parameter), digest
        return digest

    def note_trainable(self) -> None:
        """A weight that was trained and then frozen is no longer what the user can load."""
        self._ever_trained.update(p for p in self._network.parameters() if p.requires_grad)

    def leave_out(self, state: dict[str, Any]) -> dict[str, Any]:
        self.note_trainable()
        frozen = {
            key: self._digest(value)
            for key, value in self._network.state_dict(keep_vars=True).items()
            if isinstance(value, nn.Parameter) and value not in self._ever_trained
        }
        for tree in (state, state["own"] or {}):
            if "network" in tree:
                tree["network"] = {k: v for k, v in tree["network"].items() if k not in frozen}
        return state | {"frozen": frozen}

    def put_back(self, state: dict[str, Any]) -> None:
        live, frozen = self._network.state_dict(keep_vars=True), state.pop("frozen", {})
        for key, digest in frozen.items():
            if key not in live or self._digest(live[key]) != digest:
                raise CheckpointError(
                    f"The checkpoint was saved with trainable_only=True, and the frozen weight "
                    f"{key!r} is not the one it was trained with. Load the same base weights first."
                )
        saved = (live.get(key) for key in state["network"])
        self._ever_trained.update(value for value in saved if isinstance(value, nn.Parameter))
        for tree in (state, state["own"] or {}):
            if "network" in tree:
                tree["network"] |= {key: live[key].detach() for key in frozen}
