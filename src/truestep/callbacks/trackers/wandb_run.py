"""The calls to the Weights & Biases client. Only the sender process imports this module."""

import base64
import io
import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import wandb
from PIL import Image
from wandb.proto.wandb_internal_pb2 import Record  # type: ignore[attr-defined]

from truestep.callbacks.trackers.sender import Entry

_BLOCK_BYTES = 32_768
_CHUNK_HEADER = struct.Struct("<IHB")  # checksum, length, kind
_FILE_HEADER_BYTES = 7
_WHOLE, _LAST = 1, 4


class WandbRun:
    """A `TrackedRun` in Weights & Biases, whose step numbers are the trainer's."""

    def __init__(
        self, key: str, name: str | None, program: str, settings: dict[str, Any], project: str
    ) -> None:
        run = self._run = wandb.init(
            project=project,
            id=os.environ.get("WANDB_RUN_ID", key),  # A sweep's agent sets it.
            name=name,
            resume="allow",
            settings=wandb.Settings(console="off", program=program),
        )
        run.config.update(settings, allow_val_change=True)
        self.location = str(Path(run.dir).parent) if run.offline else str(run.url)
        self.last_step = run.step - 1
        if run.offline:  # Each start writes a separate file, and W&B doesn't read earlier ones.
            files = Path(run.dir).parents[1].glob(f"offline-run-*/run-{run.id}.wandb")
            steps = (row.step.num for file in files for row in history_in(file))
            self.last_step = max(steps, default=-1)

    def add(self, entries: list[Entry]) -> None:
        for entry in entries:
            images = {
                name: wandb.Image(Image.open(io.BytesIO(base64.b64decode(png))))
                for name, png in entry["images"].items()
            }
            row = entry["values"] | images | {"_timestamp": entry["time"]}
            self._run.log(row, step=entry["step"], commit=True)

    def end(self, ending: str) -> None:
        self._run.finish(exit_code=int(ending != "finished"))


def history_in(file: Path) -> Iterator[Any]:
    """Yield the logged rows in an offline run's `.wandb` file."""
    return (record.history for record in records_in(file) if record.HasField("history"))


def records_in(file: Path) -> Iterator[Any]:
    """Yield the complete records in an offline run's `.wandb` file.

    After a header, the file is in LevelDB's log format. A record cut short by a kill is left out.
    """
    with file.open("rb") as log:
        start, record = _FILE_HEADER_BYTES, b""
        while block := log.read(_BLOCK_BYTES):
            while start + _CHUNK_HEADER.size <= len(block):
                _, length, kind = _CHUNK_HEADER.unpack_from(block, start)
                start += _CHUNK_HEADER.size + length
                record += block[start - length : start]
                if kind in (_WHOLE, _LAST) and start <= len(block):
                    yield Record.FromString(record)
                    record = b""
            start = 0
