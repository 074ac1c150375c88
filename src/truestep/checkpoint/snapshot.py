"""A copy of the trainer's state on the host, and the writing of it as a checkpoint's files."""

import json
import operator
import secrets
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from safetensors.torch import save_file
from torch import Tensor

from truestep.checkpoint.format import COMMON, describe_file, rank_part
from truestep.checkpoint.storage.base import Storage
from truestep.checkpoint.tree import Encoder


class _Part(NamedTuple):
    tree: Any
    tensors: dict[str, Tensor]


class Snapshot:
    """A copy in host memory of the parts of the trainer's state that this rank writes.

    The next `take` reuses the memory, so that training waits only for the copy itself.
    """

    def __init__(self) -> None:
        self._parts: dict[str, _Part] = {}
        self._history = _EncodedHistory()

    def take(self, state: Mapping[str, Any], rank: int, with_common: bool) -> None:
        """Copy to host memory this rank's tensor shards, and the entries of `state` specific to it.

        With `with_common`, the entries that are the same on all ranks are copied too.
        """
        common, per_rank = Encoder(), Encoder()
        progress = state["progress"] | {"history": self._history.placeholder}
        common_tree = common.encode({**state, "progress": progress, "own": None}, "")
        self._history.update(state["progress"]["history"], common)
        rank_tree = per_rank.encode(state["own"], "own")
        parts = {COMMON: (common_tree, common.tensors)} if with_common else {}
        if common.shards or rank_tree is not None:
            left_out = () if with_common else common.repeated
            shards = {key: part for key, part in common.shards.items() if key not in left_out}
            parts[rank_part(rank)] = rank_tree, shards | per_rank.tensors
        spare = {name: part.tensors for name, part in self._parts.items()}
        self._parts = {
            name: _Part(tree, _copied(tensors, spare.get(name, {})))
            for name, (tree, tensors) in parts.items()
        }

    def write(self, folder: Storage) -> dict[str, Any]:
        """Write the copy as files in `folder`, and return their entries for the manifest."""
        entries = {}
        for name, (tree, tensors) in self._parts.items():
            with folder.writing(f"{name}.json") as path:
                with path.open("wb") as file:
                    file.writelines(self._history.put_into(json.dumps(tree, allow_nan=False)))
                entries[path.name], mode = describe_file(path), path.stat().st_mode
            with folder.writing(f"{name}.safetensors") as path:
                save_file(tensors, path)
                path.chmod(mode)  # safetensors lets only the owner read.
                entries[path.name] = describe_file(path)
        return entries

    def count_not_finite(self) -> int:
        """Return how many of the copied tensors hold a NaN or an infinity."""
        tensors = (tensor for part in self._parts.values() for tensor in part.tensors.values())
        return sum(not _is_finite(tensor) for tensor in tensors)


def _copied(tensors: dict[str, Tensor], spare: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return CPU copies of `tensors`, reusing each tensor in `spare` that fits."""
    copies = {}
    for key, tensor in tensors.items():
        copy = spare.pop(key, None)
        if copy is None or (copy.shape, copy.dtype) != (tensor.shape, tensor.dtype):
            copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        copies[key] = copy.copy_(tensor)
    return copies


def _is_finite(tensor: Tensor) -> bool:
    # 8-bit floats have no reductions. `aminmax` avoids the full-size mask of `isfinite`.
    if not tensor.is_floating_point() or not tensor.numel() or tensor.element_size() == 1:
        return True
    return bool(torch.stack(tensor.aminmax()).isfinite().all())


class _EncodedHistory:
    """A cache of the epochs' summaries as JSON, so that a save encodes only the newest ones."""

    def __init__(self) -> None:
        self.placeholder = secrets.token_hex(16)
        self._settled: list[Any] = []
        self._text, self._settled_bytes = bytearray(), 0

    def update(self, history: list[Any], encoder: Encoder) -> None:
        if len(history) < len(self._settled) or not all(map(operator.is_, history, self._settled)):
            self._settled, self._settled_bytes = [], 0
        del self._text[self._settled_bytes :]
        for index in range(len(self._settled), len(history)):
            text = _plain_json(history[index])
            # A callback may still edit the last summary, and tensors must be collected each time.
            settles = text is not None and index == len(self._settled) < len(history) - 1
            text = text or json.dumps(encoder.encode(history[index], f"progress/history/{index}"))
            self._text += f"{', ' if index else ''}{text}".encode()
            if settles:
                self._settled.append(history[index])
                self._settled_bytes = len(self._text)

    def put_into(self, text: str) -> list[Any]:
        """Return the JSON `text` as pieces of bytes, with the cached epoch summaries spliced in.

        They replace the string `placeholder`, if `text` has it.
        """
        before, found, after = text.encode().partition(f'"{self.placeholder}"'.encode())
        return [before, b"[", self._text, b"]", after] if found else [before]


def _plain_json(summary: Any) -> str | None:
    """Return an epoch's summary as JSON, or None if it holds tensors."""
    encoder = Encoder()
    tree = encoder.encode(summary, "progress/history")
    return None if encoder.tensors or encoder.shards else json.dumps(tree, allow_nan=False)
