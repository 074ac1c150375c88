"""The files of one checkpoint. docs/checkpoints.md describes them."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from truestep.checkpoint.storage.base import Storage
from truestep.checkpoint.tree import decode
from truestep.errors import CheckpointError

FORMAT = 1
MANIFEST = "manifest.json"
MOST_MANIFEST_BYTES = 2**24
COMMON = "state"


class Damaged(CheckpointError):
    """A file of a checkpoint is missing, cut or changed."""


def rank_part(rank: int) -> str:
    return f"rank-{rank:05d}"


def describe_file(path: Path) -> dict[str, Any]:
    """Its entry in the manifest."""
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    return {"bytes": path.stat().st_size, "sha256": digest}


def _hash_manifest(manifest: Mapping[str, Any]) -> str:
    rest = {key: value for key, value in manifest.items() if key != "sha256"}
    return hashlib.sha256(json.dumps(rest, sort_keys=True).encode()).hexdigest()


def write_manifest(folder: Storage, facts: Mapping[str, Any], files: Mapping[str, Any]) -> None:
    manifest = {"format": FORMAT, **facts, "files": dict(files)}
    manifest["sha256"] = _hash_manifest(manifest)
    with folder.writing(MANIFEST) as path:
        path.write_text(json.dumps(manifest, indent=1) + "\n", encoding="utf-8")


def read_manifest(folder: Storage) -> dict[str, Any]:
    path = folder / MANIFEST
    try:
        with folder.reading(MANIFEST) as copy, copy.open("rb") as file:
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


class Reader:
    """The state in one checkpoint. Tensors are mapped, and read on use.

    A file on a disk is compared with the manifest by `verify`, which another rank may have called.
    A file that is downloaded is always compared, and is downloaded once.
    """

    def __init__(self, folder: Storage) -> None:
        self.folder, self.manifest = folder, read_manifest(folder)
        self.ranks: int = self.manifest["world_size"]
        self._opened: dict[str, Any] = {}

    def verify(self, names: Iterable[str] | None = None) -> None:
        """Raise `Damaged` unless these files, or all, are as the manifest says."""
        for name in self.manifest["files"] if names is None else names:
            self._open(name, check=True)

    def read(self, rank: int = 0) -> dict[str, Any]:
        state = self._decode(COMMON)
        if f"{rank_part(rank)}.json" in self.manifest["files"]:
            state["own"] = self._decode(rank_part(rank))
        return state

    def _decode(self, part: str) -> Any:
        tree = json.loads(self._file(f"{part}.json"))
        return decode(
            tree, self.tensors(part).get_tensor, lambda key, shape: SavedShards(self, key, shape)
        )

    def tensors(self, part: str) -> Any:
        return self._file(f"{part}.safetensors")

    def _file(self, name: str) -> Any:
        if name not in self.manifest["files"]:
            raise CheckpointError(
                f"{self.folder} is one rank's copy of a sharded checkpoint, and {name} is with "
                f"another. Resume on the same {self.ranks} ranks."
            )
        if name not in self._opened:
            self._open(name, check=not self.folder.is_local)
        return self._opened[name]

    def _open(self, name: str, check: bool) -> None:
        entry, shown = self.manifest["files"][name], self.folder / Path(name).name
        try:
            with self.folder.reading(Path(name).name) as path:
                if (size := path.stat().st_size) != entry["bytes"]:
                    raise Damaged(f"{shown} has {size} bytes in place of {entry['bytes']}")
                if check and describe_file(path)["sha256"] != entry["sha256"]:
                    raise Damaged(f"{shown} has changed: its checksum is wrong")
                is_text = path.suffix != ".safetensors"
                self._opened[name] = path.read_bytes() if is_text else safe_open(path, "pt")
        except FileNotFoundError:
            raise Damaged(f"{shown} is missing") from None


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
        return self._reader.tensors(rank_part(rank)).get_tensor(self._key)
