"""Keeping what an earlier run has logged where a new run is about to log."""

import itertools
import json
import logging
import os
import shutil
from collections.abc import Callable
from pathlib import Path

from truestep.errors import InputError

logger = logging.getLogger("truestep")


def refuse_parents_log(
    path: Path, first_step: int, branch_step: int, own_folder: Path | None
) -> None:
    """Raise if a run that starts from another's checkpoint would overwrite that run's log.

    The existing log at `path` is taken for the other run's if its `first_step` is before
    `branch_step`, the checkpoint's step. A log in the branch's `own_folder` is not: it is left by a
    start of the branch that saved nothing, and the other run may have gone on since.
    """
    is_own = own_folder is not None and path.resolve().is_relative_to(own_folder)
    if first_step < branch_step and not is_own:
        raise InputError(
            f"{str(path)!r} is the log of an earlier run, and this run is a branch from step "
            f"{branch_step}. Give the branch's log another path."
        )


def copy_rows_aside(path: Path) -> None:
    """Copy a log such as `metrics.jsonl` to `metrics.1.jsonl`, with the images that it names."""
    number = _free_number(lambda n: path.with_suffix(f".{n}{path.suffix}"))
    aside = path.with_suffix(f".{number}{path.suffix}")
    with path.open("rb") as rows, aside.open("wb") as copy:
        for line in rows:
            is_image = line.startswith(b'{"event":"image"') and line.endswith(b"\n")
            copy.write(_with_moved_image(line, path.parent, aside.stem) if is_image else line)
        copy.flush()
        os.fsync(copy.fileno())
    logger.info("The log of an earlier run is kept as %s.", aside)


def _with_moved_image(line: bytes, folder: Path, subfolder: str) -> bytes:
    """Copy the image that a log line names into `images/<subfolder>`, and return the line for it.

    The copy is needed because the new run may overwrite the original.
    """
    row = json.loads(line)
    name = Path(row["path"]).name
    if (image := folder / "images" / name).is_file():
        (image.parent / subfolder).mkdir(exist_ok=True)
        shutil.copyfile(image, image.parent / subfolder / name)
    row["path"] = f"images/{subfolder}/{name}"
    return json.dumps(row, separators=(",", ":")).encode() + b"\n"


def event_files(directory: Path) -> dict[Path, int]:
    """Map each event file of `TensorBoardLog` in a folder to the steps done before the file began.

    Such a file is recognised by its `session_log` event, which a plain `SummaryWriter` omits.
    """
    found = {}
    for file in directory.glob("events.out.tfevents.*"):
        from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

        for event in itertools.islice(LegacyEventFileLoader(str(file)).Load(), 4):
            if event.HasField("session_log"):
                found[file] = event.step - 1
    return found


def move_events_aside(directory: Path, files: list[Path]) -> None:
    """Move event files to a subfolder such as `earlier-1`, which TensorBoard shows as a run."""
    aside = directory / f"earlier-{_free_number(lambda n: directory / f'earlier-{n}')}"
    aside.mkdir()
    for file in files:
        file.rename(aside / file.name)
    logger.info("The log of an earlier run is kept in %s.", aside)


def _free_number(path_of: Callable[[int], Path]) -> int:
    return next(number for number in itertools.count(1) if not path_of(number).exists())
