"""A reader for MindSpore's `.ckpt` files: protobuf entries, then an optional checksum."""

import functools
import math
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

from truestep.interop.faults import DamagedFileError, import_extra, reading

MOST_ENTRIES = 1_000_000

_ENTRY_TAG = b"\x0a"
_CHECKSUM_MARK = b"crc_num"
_CHECKSUM_BYTES = 10
_DTYPES = {
    name: getattr(torch, name.lower())
    for name in (
        *("Bool", "Int8", "Int16", "Int32", "Int64", "UInt8", "UInt16", "UInt32", "UInt64"),
        *("Float16", "BFloat16", "Float32", "Float64", "Complex64", "Complex128"),
    )
}
_SCHEMA = """
name: "truestep_ckpt.proto"
message_type {
  name: "Tensor"
  field { name: "dims" number: 1 label: LABEL_REPEATED type: TYPE_INT64 }
  field { name: "type" number: 2 label: LABEL_OPTIONAL type: TYPE_BYTES }
  field { name: "content" number: 3 label: LABEL_OPTIONAL type: TYPE_BYTES }
}
message_type {
  name: "Entry"
  field { name: "name" number: 1 label: LABEL_OPTIONAL type: TYPE_BYTES }
  field { name: "tensor" number: 2 label: LABEL_OPTIONAL type: TYPE_MESSAGE type_name: "Tensor" }
  field { name: "map_tensor" number: 3 label: LABEL_OPTIONAL type: TYPE_BYTES }
}
"""


@dataclass
class _Value:
    """The raw bytes of one tensor or string, which a file may split over several entries."""

    type: str
    dims: list[int]
    content: bytearray = field(default_factory=bytearray)

    def decode(self, name: str) -> Tensor | str:
        if self.type == "str":
            return self.content.decode("utf-32-le").rstrip("\0")
        if (dtype := _DTYPES.get(self.type)) is None:
            raise DamagedFileError(f"{name!r} has the unknown element type {self.type[:40]!r}")
        # MindSpore 1 gave a scalar the dimensions [0].
        dims = [] if self.dims == [0] and self.content else self.dims
        needed = math.prod(dims) * dtype.itemsize
        if min(dims, default=0) < 0 or len(self.content) != needed:
            raise DamagedFileError(
                f"{name!r} has {len(self.content):,} bytes, but {self.type} {dims} takes {needed:,}"
            )
        if not needed:
            return torch.empty(dims, dtype=dtype)
        data = torch.frombuffer(self.content, dtype=torch.uint8)
        return (data != 0 if dtype == torch.bool else data.view(dtype)).reshape(dims)


def read_ckpt(path: Path) -> dict[str, Tensor | str]:
    """Return every tensor and string in a MindSpore `.ckpt` file, under MindSpore's names."""
    decode_error = import_extra("google.protobuf.message", path).DecodeError
    errors = (decode_error, UnicodeError, RuntimeError)
    with reading(path, "a MindSpore checkpoint", *errors), path.open("rb") as file:
        end = _verified_end(file, path.stat().st_size)
        values: dict[str, _Value] = {}
        for length in _entry_lengths(file, end):
            # One entry at a time, as protobuf copies what it parses and refuses over 2 GiB.
            name, kind, dims, content = _parse(file, length)
            if name in values and (name != next(reversed(values)) or values[name].dims != dims):
                raise DamagedFileError(f"it holds {name!r} twice")
            values.setdefault(name, _Value(kind, dims)).content += content
            del content
        if not values:
            raise DamagedFileError("it is empty")
        return {name: value.decode(name) for name, value in values.items()}


def _verified_end(file: BinaryIO, size: int) -> int:
    """Return the byte offset at which the entries end, after verifying any checksum."""
    end = size - len(_CHECKSUM_MARK) - _CHECKSUM_BYTES
    file.seek(max(end, 0))
    trailer = file.read()
    file.seek(0)
    if end < 0 or not trailer.startswith(_CHECKSUM_MARK):
        return size
    checksum = 0
    while block := file.read(min(2**20, end - file.tell())):
        checksum = zlib.crc32(block, checksum)
    if checksum != int.from_bytes(trailer[-_CHECKSUM_BYTES:], "big"):
        raise DamagedFileError("its checksum is wrong, so it has changed since it was written")
    file.seek(0)
    return end


def _entry_lengths(file: BinaryIO, end: int) -> Iterator[int]:
    """Yield the length in bytes of each entry, with `file` positioned at the entry's first byte.

    The caller must read the entry before asking for the next length.
    """
    for _ in range(MOST_ENTRIES):
        start = file.tell()
        if start == end:
            return
        if file.read(1) != _ENTRY_TAG:
            raise DamagedFileError(
                f"no entry starts at byte {start:,}; it is damaged, encrypted or not one"
            )
        length = 0
        for shift in range(0, 70, 7):
            byte = int.from_bytes(file.read(1))
            length |= (byte & 0x7F) << shift
            if byte < 0x80:
                break
        if not 0 < length <= end - file.tell():
            raise DamagedFileError(
                f"it is cut or damaged: the entry at byte {start:,} claims {length:,} bytes, "
                f"and {max(end - file.tell(), 0):,} are left"
            )
        yield length
    raise DamagedFileError(f"it has {MOST_ENTRIES:,} entries or more")


def _parse(file: BinaryIO, length: int) -> tuple[str, str, list[int], bytes]:
    """Read one entry of `length` bytes, and return its name, element type, shape and raw data."""
    entry = _entry_class().FromString(file.read(length))
    name, tensor = entry.name.decode(), entry.tensor
    if entry.HasField("map_tensor"):
        raise DamagedFileError(f"{name!r} is a MapParameter, which has no counterpart in PyTorch")
    if not name or not entry.HasField("tensor") or len(tensor.dims) > 32:
        raise DamagedFileError(f"the entry that ends at byte {file.tell():,} is not a named tensor")
    return name, tensor.type.decode(), list(tensor.dims), tensor.content


@functools.cache
def _entry_class() -> Any:
    """Build the protobuf message class of one entry from `_SCHEMA`."""
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

    pool = descriptor_pool.DescriptorPool()
    pool.Add(text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto()))
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Entry"))
