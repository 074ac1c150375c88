"""Parquet files and tar shards of given rows."""

import io
import json
import tarfile

import pyarrow
import pyarrow.parquet


def write_parquet(path, rows, **class_names):
    """`rows` are dicts. Each of `class_names` makes its column a `ClassLabel` of `datasets`."""
    features = {key: {"names": names, "_type": "ClassLabel"} for key, names in class_names.items()}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})} if features else None
    path.parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows, metadata=metadata), path, 5)
    return path


def cell(file):
    """A picture as the `Image` feature of `datasets` stores it."""
    return {"bytes": file.read_bytes(), "path": file.name}


def write_tar(path, files):
    """`files` are (name, bytes or text)."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w" if path.suffix == ".tar" else "w:gz") as archive:
        for name, data in files:
            data = data if isinstance(data, bytes) else str(data).encode()
            entry = tarfile.TarInfo(name)
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))
    return path
