"""Data sets packed into a few files: IDX (MNIST's format), CIFAR-10's binaries and MindRecord."""

import gzip
import math
import re
import struct
import zlib
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

import truestep as ts
from truestep.errors import InputError
from truestep.recipes.classify.pictures import PictureArray, PictureRecords, Pictures
from truestep.recipes.common.text import MAX_NAMES, read_names

MAX_IDX_BYTES = 4 << 30
_CIFAR_ROW = 1 + 3 * 32 * 32
_HELD = re.compile(r"(?<![a-z])(t10k|test|val|valid|validation)(?![a-z])", re.IGNORECASE)


def packed_files(files: list[Path]) -> list[Path]:
    """Return the IDX, CIFAR-10 or MindRecord image files among a folder's `files`."""
    return (
        [p for p in files if re.search(r"images[-.]idx3-ubyte(\.gz)?$", p.name)]
        or [p for p in files if re.fullmatch(r"(data_batch_\d+|test_batch)\.bin", p.name)]
        or _records(files)
    )


def by_split(files: list[Path]) -> tuple[list[Path], list[Path]]:
    """Split `files` by name into (training, validation). Test files validate if no others do."""
    held = [path for path in files if _HELD.search(path.name)]
    named_val = [path for path in held if "val" in path.name.lower()]
    return [path for path in files if path not in held], named_val or held


def read_packed(files: list[Path], num_classes: int | None) -> Pictures:
    if "idx3" in files[0].name:
        return _read_idx_pair(files[0])  # a second file would be a gzipped copy
    if files[0].suffix == ".bin":
        return _read_cifar(files)
    records = ts.interop.MindRecordDataset(files[0])  # it finds the other shards itself
    return PictureRecords(files[0], records, range(len(records)), num_classes)


def _records(files: list[Path]) -> list[Path]:
    """Return the MindRecord files, which have that word in their name or an index beside them."""
    indexed = {path.with_suffix("") for path in files if path.suffix == ".db"}
    return [p for p in files if p in indexed or (".mindrecord" in p.name and p.suffix != ".db")]


def read_idx(path: Path, dimensions: int) -> Tensor:
    """Read an IDX file of bytes, perhaps gzipped, as a uint8 tensor with `dimensions` axes."""
    opener = gzip.open if path.suffix == ".gz" else open
    try:
        with opener(path, "rb") as file:
            magic, *shape = struct.unpack(f">{1 + dimensions}I", file.read(4 + 4 * dimensions))
            if magic != 0x800 + dimensions or 0 in shape:
                raise InputError(f"{path} is not an IDX file of bytes. Download it again.")
            size = math.prod(shape)
            if size > MAX_IDX_BYTES:
                raise InputError(
                    f"{path} declares {size:,} bytes, and the limit is {MAX_IDX_BYTES:,}."
                )
            data = bytearray()
            while len(data) <= size and (piece := file.read(1 << 24)):
                data += piece
    except (struct.error, gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is damaged ({error}). Download it again.") from None
    if len(data) != size:
        raise InputError(f"{path} does not hold the {size:,} bytes it declares. Download it again.")
    return torch.frombuffer(data, dtype=torch.uint8).view(shape)


def _read_idx_pair(path: Path) -> PictureArray:
    name = re.sub(r"images([-.])idx3", r"labels\1idx1", path.name).removesuffix(".gz")
    beside = [p for p in (path.with_name(name), path.with_name(f"{name}.gz")) if p.exists()]
    if not beside:
        raise InputError(f"{path} has no labels beside it. Add {name} or {name}.gz.")
    pixels, labels = read_idx(path, 3), read_idx(beside[0], 1)
    if len(pixels) != len(labels):
        raise InputError(
            f"{path} has {len(pixels)} pictures, but {beside[0]} has {len(labels)} labels. "
            "Use files of the same set."
        )
    return PictureArray(pixels.unsqueeze(1), labels.long())


def _read_cifar(files: list[Path]) -> PictureArray:
    parts = []
    for path in files:
        data = np.fromfile(path, dtype=np.uint8)
        if not data.size or data.size % _CIFAR_ROW or data[::_CIFAR_ROW].max() > 9:
            raise InputError(
                f"{path} is not whole rows of a label from 0 to 9 and 3,072 pixel values, as "
                "CIFAR-10's binary files are. Download it again."
            )
        parts.append(data.reshape(-1, _CIFAR_ROW))
    rows = torch.from_numpy(np.concatenate(parts))
    return PictureArray(rows[:, 1:].reshape(-1, 3, 32, 32).contiguous(), rows[:, 0].long())


def read_packed_splits(
    root: Path, train_files: list[Path], val_files: list[Path], num_classes: int | None
) -> tuple[list[str], Pictures, Pictures | None]:
    """Return the class names, the training images, and the validation images if there are any."""
    lists = [root / name for name in ("classes.txt", "batches.meta.txt") if (root / name).exists()]
    names = read_names(lists[0]) if lists else None
    count = len(names) if names else num_classes
    train = read_packed(train_files, count)
    val = read_packed(val_files, count) if val_files else None
    highest = max(_highest_label(part, count) for part in (train, val) if part is not None)
    if highest >= (count or MAX_NAMES):
        repair = f"Add their names to {lists[0]}." if lists else "Raise num_classes."
        raise InputError(f"the labels in {root} go up to {highest}, past the last class. {repair}")
    return names or [str(label) for label in range(count or highest + 1)], train, val


def _highest_label(pictures: Pictures, count: int | None) -> int:
    if isinstance(pictures, PictureArray):
        return int(pictures.labels.max())
    assert isinstance(pictures, PictureRecords)
    if not len(pictures):
        raise InputError(f"{pictures.path} has no rows.")
    # With a known number of classes, rows are checked as they are loaded: there may be millions.
    return max(pictures.read(index)[1] for index in range(1 if count else len(pictures)))
