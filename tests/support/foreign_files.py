"""Writers of MindSpore's formats, by hand and from their description, for tests and benchmarks."""

import json
import sqlite3
import zlib
from contextlib import closing
from pathlib import Path

import msgpack
import numpy as np

REFERENCE = Path(__file__).parents[1] / "reference"


def reference(name):
    return json.loads((REFERENCE / name).read_text(encoding="utf-8"))


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def _field(number, payload):
    return bytes([number << 3 | 2]) + varint(len(payload)) + payload


def _before_content(name, kind, dims, size):
    """An entry's bytes up to its tensor's content, which is `size` bytes long and comes last."""
    head = b"".join(b"\x08" + varint(dim) for dim in dims) + _field(2, kind.encode())
    head += varint(3 << 3 | 2) + varint(size)
    head = _field(1, name.encode()) + varint(2 << 3 | 2) + varint(len(head) + size) + head
    return varint(1 << 3 | 2) + varint(len(head) + size) + head


def ckpt_entry(name, kind, dims, content):
    return _before_content(name, kind, dims, len(content)) + content


def write_ckpt(path, arrays, checksum=False):
    """`arrays` yields (name, float32 array)."""
    crc = 0
    with path.open("wb") as file:
        for name, array in arrays:
            head = _before_content(name, "Float32", array.shape, array.nbytes)
            for part in (head, np.ascontiguousarray(array)):
                crc = zlib.crc32(part, crc) if checksum else 0
                file.write(part)
        if checksum:
            file.write(b"crc_num" + crc.to_bytes(10, "big"))
    return path


def write_image_records(path, rows, field="data", page_size=2**25):
    """One shard with an integer `label` and one bytes field. `rows` yields (label, bytes)."""
    header_size, pages, index, current = 2**16, [], [], {}
    with path.open("wb") as file:
        for row, (label, data) in enumerate(rows):
            places = []
            for kind, payload in ("RAW_DATA", msgpack.packb({"label": label})), ("BLOB_DATA", data):
                record = len(payload).to_bytes(8, "little") + payload
                if kind not in current or current[kind]["page_size"] + len(record) > page_size:
                    current[kind] = {"page_id": len(pages), "page_size": 0, "page_type": kind}
                    current[kind] |= {"shard_id": 0, "start_row_id": row, "end_row_id": 0}
                    pages.append(current[kind])
                page = current[kind]
                file.seek(header_size + page["page_id"] * page_size + page["page_size"])
                file.write(record)
                places += [page["page_id"], page["page_size"], page["page_size"] + len(record)]
                page["page_size"] += len(record)
            current["BLOB_DATA"]["end_row_id"] = row + 1
            index.append((row, *places))
        schema = {field: {"type": "bytes"}, "label": {"type": "int32"}}
        header = {"header_size": header_size, "page_size": page_size, "page": pages}
        header |= {"schema": [{"blob_fields": [field], "schema": schema}], "version": "3.0"}
        header |= {"shard_addresses": [path.name], "shard_id": 0}
        text = json.dumps(header).encode()
        file.seek(0)
        file.write(len(text).to_bytes(8, "little") + text)
    with closing(sqlite3.connect(f"{path}.db")) as database, database:
        database.execute(
            "CREATE TABLE INDEXES(ROW_ID INT PRIMARY KEY, PAGE_ID_RAW, PAGE_OFFSET_RAW, "
            "PAGE_OFFSET_RAW_END, PAGE_ID_BLOB, PAGE_OFFSET_BLOB, PAGE_OFFSET_BLOB_END)"
        )
        database.executemany("INSERT INTO INDEXES VALUES (?, ?, ?, ?, ?, ?, ?)", index)
    return path


def mindcv_weights(parameters, seed):
    """The weights behind `first_logits` in mindcv_models.json."""
    for number, (name, shape) in enumerate(parameters):
        draws, weights = np.random.RandomState(seed + number), np.empty(shape, np.float32)
        # In parts, since VGG's largest weight would take 800 MB as float64.
        for part in np.array_split(weights.reshape(-1), weights.size // 2**16 + 1):
            u = draws.uniform(-1, 1, len(part))
            if name.endswith(("gamma", "moving_variance")):
                part[:] = 1 + 0.2 * u
            else:
                part[:] = u * (0.1 if len(shape) == 1 else np.sqrt(4.5 / np.prod(shape[1:])))
        yield name, weights
