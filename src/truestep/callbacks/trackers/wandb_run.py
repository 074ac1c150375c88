"""The calls to the Weights & Biases client. Only the sender process imports this module."""

import base64
import io
import json
import os
import struct
from collections.abc import Callable, Iterable, Iterator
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
ABANDONED_TAG = "abandoned"


class WandbRun:
    """A Weights & Biases run to log to, with the trainer's step numbers. It is a `TrackedRun`.

    The run's id is `key`, unless `WANDB_RUN_ID` is set. W&B can't delete steps, so when training
    goes back and takes another course, logging goes on in a copy: `key-1`, then `key-2` and so on.
    """

    def __init__(
        self, key: str, name: str | None, program: str, settings: dict[str, Any], project: str
    ) -> None:
        self._key = os.environ.get("WANDB_RUN_ID", key)  # A sweep's agent sets it.
        self._name, self._program, self._settings, self._project = name, program, settings, project
        self._copies = 0
        self._open()
        while self._is_abandoned():
            self._open_next()
        self._run.config.update(settings, allow_val_change=True)

    def _open(self) -> None:
        run = self._run = wandb.init(
            project=self._project,
            id=self._id(self._copies),
            name=self._name,
            resume="allow",
            settings=wandb.Settings(console="off", program=self._program),
        )
        self.location = str(Path(run.dir).parent) if run.offline else str(run.url)
        self.last_step = run.step - 1
        if run.offline:  # Each start writes a separate file, and W&B doesn't read earlier ones.
            steps = (row.step.num for file in self._files(run.id) for row in history_in(file))
            self.last_step = max(steps, default=-1)

    def _open_next(self) -> None:
        self._run.finish(exit_code=1)
        self._copies += 1
        self._open()

    def _id(self, copies: int) -> str:
        return f"{self._key}-{copies}" if copies else self._key

    def _files(self, run_id: str) -> list[Path]:
        """Return an offline run's files, oldest first."""
        return sorted(Path(self._run.dir).parents[1].glob(f"offline-run-*/run-{run_id}.wandb"))

    def _is_abandoned(self) -> bool:
        if self._run.offline:
            return bool(self._files(self._id(self._copies + 1)))
        return ABANDONED_TAG in (self._run.tags or ())

    def _stored_rows(self) -> Callable[[], Iterator[dict[str, Any]]]:
        """Return a function that yields the numeric values of each row that W&B holds for this run.

        The function still reads this run after it has ended and a copy has replaced it.
        """
        run = self._run
        files, path = self._files(run.id) if run.offline else None, run.path

        def rows() -> Iterator[dict[str, Any]]:
            found: Iterable[dict[str, Any]]
            if files is None:
                found = wandb.Api().run(path).scan_history()
            else:
                found = (_as_dict(row) for file in files for row in history_in(file))
            for row in found:
                yield {name: v for name, v in row.items() if isinstance(v, int | float)}

        return rows

    def history(self, name: str) -> dict[int, float]:
        return {int(row["_step"]): row[name] for row in self._stored_rows()() if name in row}

    def cut_after(self, step: int) -> None:
        rows = self._stored_rows()
        self._run.tags = (*(self._run.tags or ()), ABANDONED_TAG)
        self._open_next()
        self._run.config.update(self._settings, allow_val_change=True)
        for row in rows():
            if (logged_at := int(row.pop("_step"))) <= step:
                self._run.log(row, step=logged_at, commit=True)
        self.last_step = step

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


def _as_dict(row: Any) -> dict[str, Any]:
    """Return the top-level values of a row of an offline run, with its step as "_step"."""
    items = (item for item in row.item if len(item.nested_key) <= 1)
    values = {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}
    return values | {"_step": row.step.num}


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
