"""The files of one checkpoint. docs/reference/formats.md describes them."""

import functools
import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from truestep._support.shards import Box, Cut, box_of, first_holder, first_holders
from truestep.checkpoint.storage.base import MANIFEST, Storage
from truestep.checkpoint.tree import decode
from truestep.errors import CheckpointError
from truestep.migrations.checkpoints import (
    FORMAT,
    migrate_manifest,
    migrate_state,
    require_known_format,
)

MOST_MANIFEST_BYTES = 2**24
COMMON = "state"


class Damaged(CheckpointError):
    """The error for a checkpoint with a file that is missing, truncated or changed."""


def rank_part(rank: int) -> str:
    """Return the name of a rank's files in a checkpoint, without their suffix."""
    return f"rank-{rank:05d}"


def describe_file(path: Path) -> dict[str, Any]:
    """Return a file's entry in the manifest: its size in bytes and its SHA-256."""
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    return {"bytes": path.stat().st_size, "sha256": digest}


def _hash_manifest(manifest: Mapping[str, Any]) -> str:
    rest = {key: value for key, value in manifest.items() if key != "sha256"}
    return hashlib.sha256(json.dumps(rest, sort_keys=True).encode()).hexdigest()


def write_manifest(folder: Storage, facts: Mapping[str, Any], files: Mapping[str, Any]) -> None:
    """Write the manifest: the format, `facts` such as the step, `files`, and a checksum."""
    manifest = {"format": FORMAT, **facts, "files": dict(files)}
    manifest["sha256"] = _hash_manifest(manifest)
    with folder.writing(MANIFEST) as path:
        path.write_text(json.dumps(manifest, indent=1) + "\n", encoding="utf-8")


def read_manifest(folder: Storage) -> dict[str, Any]:
    """Return a checkpoint's manifest. Raises `Damaged` if it is missing or has changed."""
    path = folder / MANIFEST
    try:
        with folder.reading(MANIFEST) as copy, copy.open("rb") as file:
            manifest = json.loads(file.read(MOST_MANIFEST_BYTES))
    except FileNotFoundError:
        raise Damaged(f"{path} is missing") from None
    except (ValueError, RecursionError):
        raise Damaged(f"{path} is cut or changed: it is not JSON") from None
    version = manifest.get("format") if isinstance(manifest, dict) else None
    if isinstance(version, int):
        require_known_format(version, folder)
    if not isinstance(version, int) or manifest.get("sha256") != _hash_manifest(manifest):
        raise Damaged(f"{path} has changed: its checksum is wrong")
    return migrate_manifest(manifest)


class Reader:
    """A reader of the state in one checkpoint. Tensors are memory-mapped, and read on use.

    The checksum of a file on a disk is checked only by `verify`, so that the ranks can share that
    work. A file in an object store is downloaded once, and always checked.

    Attributes:
        ranks: The number of ranks that saved the checkpoint.
    """

    def __init__(self, folder: Storage) -> None:
        self.folder, self.manifest = folder, read_manifest(folder)
        self.ranks: int = self.manifest["world_size"]
        self._opened: dict[str, Any] = {}

    def verify(self, names: Iterable[str] | None = None) -> None:
        """Raise `Damaged` unless the named files, or all files, match the manifest."""
        for name in self.manifest["files"] if names is None else names:
            self._open(name, check=True)

    def read(self, rank: int = 0) -> dict[str, Any]:
        """Return the trainer's saved state, migrated to the current format.

        What `rank` saved for itself alone, such as its position in the data, is under the key
        "own".
        """
        state = self._decode(COMMON)
        if f"{rank_part(rank)}.json" in self.manifest["files"]:
            state["own"] = self._decode(rank_part(rank))
        return migrate_state(state)

    def _decode(self, part: str) -> Any:
        tree = json.loads(self._file(f"{part}.json"))
        return decode(tree, self.tensors(part).get_tensor, functools.partial(SavedShards, self))

    @functools.cached_property
    def only_rank(self) -> int | None:
        """The rank whose files this checkpoint holds, or None if it has several ranks' or none.

        With `save_on="rank"`, each rank's folder holds only that rank's files.
        """
        held = [r for r in range(self.ranks) if f"{rank_part(r)}.json" in self.manifest["files"]]
        return held[0] if len(held) == 1 else None

    def tensors(self, part: str) -> Any:
        """Return the opened safetensors file of that name, given without its suffix."""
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
    """A saved tensor whose shards are in the ranks' files. Indexing reads only those it needs.

    Args:
        key: The name of the shards in those files.
        shape: The shape of the whole tensor.
        cuts: How the tensor was sharded, as the fields of each `Cut`. None means by rows over all
            ranks.
    """

    def __init__(self, reader: Reader, key: str, shape: list[int], cuts: Any) -> None:
        self._reader, self._key, self.shape = reader, key, torch.Size(shape)
        self._cuts = [Cut(0, reader.ranks, 1)] if cuts is None else [Cut(*cut) for cut in cuts]

    @functools.cached_property
    def dtype(self) -> torch.dtype:
        return self._part(first_holder(self._reader.only_rank or 0, self._cuts)).dtype

    def __getitem__(self, box: Box) -> Tensor:
        result = None
        for rank in first_holders(self._cuts):
            held = box_of(rank, self.shape, self._cuts)
            both = [
                slice(max(a.start, b.start), min(a.stop, b.stop))
                for a, b in zip(box, held, strict=True)
            ]
            if all(side.start < side.stop for side in both):
                part = self._part(rank)[_inside(both, held)]
                result = part.new_empty(_lengths(box)) if result is None else result
                result[_inside(both, box)] = part
        return torch.empty(_lengths(box), dtype=self.dtype) if result is None else result

    def full_tensor(self) -> Tensor:
        return self[box_of(0, self.shape, [])]

    def _part(self, rank: int) -> Tensor:
        """Return the shard that `rank` saved.

        If this folder has the files of only one rank, which held a replica of that shard, the
        replica is read instead.
        """
        only = self._reader.only_rank
        if only is not None and first_holder(only, self._cuts) == rank:
            rank = only
        return self._reader.tensors(rank_part(rank)).get_tensor(self._key)


def _inside(part: Iterable[slice], outer: Box) -> Box:
    """Return the slices `part` relative to the start of `outer`."""
    pairs = zip(part, outer, strict=True)
    return tuple(slice(cut.start - side.start, cut.stop - side.start) for cut, side in pairs)


def _lengths(box: Box) -> list[int]:
    return [side.stop - side.start for side in box]
