"""Keeping each rank's checkpoint file free of the values that rank 0 saves for all ranks."""

import hashlib
import json
from collections.abc import Callable
from typing import Any

from truestep._support.tensors import host_bytes
from truestep.checkpoint.tree import Encoder

_MAY_BE_COMMON = ("own_user_state", "own_callbacks")


def without_repeats(state: dict[str, Any], gather: Callable[[Any], list[Any]]) -> dict[str, Any]:
    """Return `state` with None for each per-rank value that equals rank 0's.

    This applies to the user's state and the callbacks' states. Every rank must call it.
    `SavedState.rank_table` fills the values in again.
    """
    per_rank = dict(state["own"] or {})
    tables = {key: per_rank.pop(key, {}) for key in _MAY_BE_COMMON}
    digests = {key: {name: digest_of(v) for name, v in tables[key].items()} for key in tables}
    for key, of_rank_0 in gather(digests)[0].items():
        if digests[key] != of_rank_0:
            per_rank[key] = {
                name: None if digests[key][name] == of_rank_0.get(name) else value
                for name, value in tables[key].items()
            }
    return state | {"own": per_rank or None}


def digest_of(value: Any) -> str:
    """Return a hash of nested state, which is equal for states that are saved alike."""
    encoder = Encoder()
    digest = hashlib.blake2b(json.dumps(encoder.encode(value, "")).encode())
    for tensor in encoder.tensors.values():
        digest.update(host_bytes(tensor).data)
    return digest.hexdigest()
