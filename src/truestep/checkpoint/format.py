"""The files of one checkpoint. docs/checkpoints.md describes them."""

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from truestep.checkpoint.tree import Encoder, decode
from truestep.errors import CheckpointError

FORMAT = 1
MANIFEST = "manifest.json"
MOST_MANIFEST_BYTES = 2**24
COMMON = "state"


class Damaged(CheckpointError):
    """A file of a checkpoint is missing, cut or changed."""


def rank_part(rank: int) -> str:
    return f"rank-{rank:05d}"


class Snapshot:
    """A copy of the state on the host, in the parts that this rank writes.

    Its memory is used again by the next `take`, which then waits for a copy and nothing else.
    """

    def __init__(self) -> None:
        self._parts: dict[str, tuple[Any, dict[str, Tensor]]] = {}

    def take(self, state: Mapping[str, Any], rank: int, with_common: bool) -> None:
        common, own = Encoder(), Encoder()
        common_tree = common.encode({**state, "own": None}, "")
        own_tree = own.encode(state["own"], "own")
        parts = {COMMON: (common_tree, common.tensors)} if with_common else {}
        if common.shards or own_tree is not None:
            parts[rank_part(rank)] = own_tree, common.shards | own.tensors
        self._parts = {
            name: (tree, _copied(tensors, self._parts.get(name, (None, {}))[1]))
            for name, (tree, tensors) in parts.items()
        }

    def write(self, folder: Path) -> dict[str, Any]:
        """Write and sync the parts. Returns their entries for the manifest."""
        entries = {}
        for name, (tree, tensors) in self._parts.items():
            text, data = folder / f"{name}.json", folder / f"{name}.safetensors"
            text.write_text(json.dumps(tree, allow_nan=False), encoding="utf-8")
            save_file(tensors, data)
            data.chmod(text.stat().st_mode)  # safetensors lets only the owner read.
            for path in (text, data):
                sync(path)
                entries[path.name] = {"bytes": path.stat().st_size, "sha256": _hash_file(path)}
        return entries


def _copied(tensors: dict[str, Tensor], spare: dict[str, Tensor]) -> dict[str, Tensor]:
    copies = {}
    for key, tensor in tensors.items():
        copy = spare.pop(key, None)
        if copy is None or (copy.shape, copy.dtype) != (tensor.shape, tensor.dtype):
            copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        copies[key] = copy.copy_(tensor)
    return copies


def sync(path: Path) -> None:
    """Have a file's contents, or a folder's list of names, reach the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _hash_manifest(manifest: Mapping[str, Any]) -> str:
    rest = {key: value for key, value in manifest.items() if key != "sha256"}
    return hashlib.sha256(json.dumps(rest, sort_keys=True).encode()).hexdigest()


def write_manifest(folder: Path, facts: Mapping[str, Any], files: Mapping[str, Any]) -> None:
    manifest = {"format": FORMAT, **facts, "files": dict(files)}
    manifest["sha256"] = _hash_manifest(manifest)
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=1) + "\n", encoding="utf-8")
    sync(folder / MANIFEST)


def read_manifest(folder: Path) -> dict[str, Any]:
    path = folder / MANIFEST
    try:
        with path.open("rb") as file:
            manifest = json.loads(file.read(MOST_MANIFEST_BYTES))
    except FileNotFoundError:
        raise Damaged(f"{path} is missing") from None
    except (ValueError, RecursionError):
        raise Damaged(f"{path} is cut or changed: it is not JSON") from None
    version = manifest.get("format") if isinstance(manifest, dict) else None
    if isinstance(version, int) and version > FORMAT:
        raise CheckpointError(
            f"{folder} has checkpoint format {version}, which is newer than this truestep reads "
            f"(format {FORMAT}). Upgrade truestep."
        )
    if version != FORMAT or manifest.get("sha256") != _hash_manifest(manifest):
        raise Damaged(f"{path} has changed: its checksum is wrong")
    return manifest


def verify(folder: Path) -> dict[str, Any]:
    """The manifest, if every file is as it says."""
    manifest = read_manifest(folder)
    for name, entry in manifest["files"].items():
        path = folder / Path(name).name
        if not path.is_file():
            raise Damaged(f"{path} is missing")
        if path.stat().st_size != entry["bytes"]:
            raise Damaged(f"{path} has {path.stat().st_size} bytes in place of {entry['bytes']}")
        if _hash_file(path) != entry["sha256"]:
            raise Damaged(f"{path} has changed: its checksum is wrong")
    return manifest


class Reader:
    """The state in a checkpoint that has been verified. Tensors are mapped, and read on use."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.ranks = folder, read_manifest(folder)["world_size"]
        self._files: dict[str, Any] = {}

    def read(self, rank: int = 0) -> dict[str, Any]:
        state = self._decode(COMMON)
        if (self.folder / f"{rank_part(rank)}.json").exists():
            state["own"] = self._decode(rank_part(rank))
        return state

    def _decode(self, part: str) -> Any:
        tree = json.loads((self.folder / f"{part}.json").read_bytes())
        return decode(
            tree, self.file(part).get_tensor, lambda key, shape: SavedShards(self, key, shape)
        )

    def file(self, part: str) -> Any:
        path = self.folder / f"{part}.safetensors"
        if part not in self._files:
            if not path.exists():
                raise CheckpointError(
                    f"{self.folder} is one rank's copy of a sharded checkpoint, and {path.name} is "
                    f"with another. Resume on the same {self.ranks} ranks."
                )
            self._files[part] = safe_open(path, "pt")
        return self._files[part]


class SavedShards:
    """A tensor whose rows are spread over the ranks' files, as `torch.chunk` would split it."""

    def __init__(self, reader: Reader, key: str, shape: list[int]) -> None:
        self._reader, self._key, self.shape = reader, key, torch.Size(shape)

    def rows(self, start: int, end: int) -> Tensor:
        """Those rows, read from only the files that hold them."""
        length = max(-(-self.shape[0] // self._reader.ranks), 1)
        first = min(start // length, self._reader.ranks - 1)
        holders = range(first, max(-(-min(end, self.shape[0]) // length), first + 1))
        return torch.cat(
            [
                self._piece(rank)[max(start - rank * length, 0) : max(end - rank * length, 0)]
                for rank in holders
            ]
        )

    def full_tensor(self) -> Tensor:
        return self.rows(0, self.shape[0])

    def _piece(self, rank: int) -> Tensor:
        return self._reader.file(rank_part(rank)).get_tensor(self._key)
