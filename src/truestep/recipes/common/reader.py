"""Reading a run's pictures: leaving out unreadable files, and scaling 16-bit and float pixels."""

import json
import logging
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

from PIL import Image
from pydantic import model_validator

from truestep.errors import InputError
from truestep.recipes.common.files import RunFiles, is_main_process, write_whole
from truestep.recipes.common.findings import Table
from truestep.recipes.common.folders import find_pictures
from truestep.recipes.common.holdout import signature_of
from truestep.recipes.common.images import (
    BadPicture,
    Choice,
    PixelRange,
    as_rgb,
    examine,
    is_deep,
    open_stored,
)
from truestep.recipes.common.members import Location
from truestep.recipes.common.text import read_lines, tidy
from truestep.recipes.config.settings import Probability, Settings

logger = logging.getLogger("truestep")

BAD_PICTURES = "bad_pictures.jsonl"
PIXEL_RANGE = "pixel_range.json"
HUB_COMMITS = "hub_commits.json"
_MOST_NAMED = 5
_THREADS = 4


class PictureSettings(Settings):
    """The settings that every recipe which reads pictures has."""

    max_bad_pictures: Probability = 0.05
    """The largest share of the pictures that may be missing, unreadable or unlabelled."""
    pixel_range: tuple[float, float] | None = None
    """The [black, white] values of 16-bit and float pictures. Unset: the data's extremes."""

    @model_validator(mode="after")
    def _range_rises(self) -> Self:
        if self.pixel_range and self.pixel_range[0] >= self.pixel_range[1]:
            raise ValueError(
                f"pixel_range is {list(self.pixel_range)}. Put the smaller value first."
            )
        return self


class Fault(NamedTuple):
    """An unreadable picture, as one line of the run's `bad_pictures.jsonl` records it."""

    name: str
    reason: str
    keeps_place: bool
    """Whether the picture keeps its index, because it failed after the run's first start.

    The next readable picture is loaded for that index. So an epoch keeps its length, which a resume
    needs.
    """
    signature: str | None = None
    """What a picture that is left out is known by under another path: a hash of its contents."""


class PictureReader:
    """Checks and opens a run's pictures, and keeps the list of those that can't be read.

    Attributes:
        hub_commits: The commit that the run reads, by the name of its data set on the Hub.
        can_open: False in a dry run that has left the pictures packed. `check` then does nothing.
    """

    def __init__(self, settings: PictureSettings, files: RunFiles) -> None:
        self._settings, self._files = settings, files
        self.is_dry_run, self.can_open = files.is_dry_run, True
        self._range = settings.pixel_range or files.read_json(PIXEL_RANGE)
        self.hub_commits: dict[str, str] = files.read_json(HUB_COMMITS) or {}
        self._root, self._total = Path(), 0
        self._faults: dict[str, Fault] = {}
        self._removed: set[str] = set()
        self._list_path: Path | None = None
        self._in_shards: dict[str, Location] = {}

    @property
    def pixel_range(self) -> PixelRange | None:
        return self._range

    def begin(self, root: Path, *, own_data: bool) -> list[Path]:
        """Set the data folder to `root`, and load the run's list of unreadable pictures.

        The list is loaded only with `own_data`, which says that `root` is the run's training data.

        Returns:
            The listed pictures that failed after the run began and have since been deleted. They
            must stay in the dataset's index, so that an epoch keeps its length for a resume.
        """
        self._root, self._faults = root, self._listed() if own_data else {}
        self._removed = {name for name in self._faults if _is_deleted(root / name)}
        return [root / name for name in self._removed if self._faults[name].keeps_place]

    def mount(self, pictures: Iterable[tuple[str, Location]]) -> None:
        """Record where the pictures in shards lie, given the path and the location of each."""
        self._in_shards.update(pictures)
        self._removed -= {n for n in self._removed if str(self._root / n) in self._in_shards}

    def is_in_shard(self, path: Path | str) -> bool:
        return str(path) in self._in_shards

    def locate(self, path: Path) -> Location:
        """Return where the picture with this path lies: in a shard, or else at the path itself."""
        return self._in_shards.get(str(path), path)

    def name_of(self, source: Path | str) -> str:
        """Return a picture's path relative to the data folder, which survives moving the data."""
        if isinstance(source, Path):
            with suppress(ValueError):
                return source.relative_to(self._root).as_posix()
        return str(source)

    def check(
        self,
        paths: Sequence[Path],
        *,
        total: int,
        started: bool,
        examine: Callable[..., PixelRange | None] | None = None,
    ) -> None:
        """Record which of `paths` are unreadable, and the value range of pictures over 8 bits.

        Raises `InputError` if more pictures are bad than `max_bad_pictures` allows.

        Args:
            total: The number of pictures in the data, against which that limit is measured.
            started: Whether the run has started before. Newly bad pictures then stay in the
                dataset's index, so that an epoch keeps its length.
            examine: A function that checks the picture at a path, in place of the usual check.
        """
        if not self.can_open:
            return
        earlier, self._total = self._faults, total
        examine = examine or self._examine

        def look(path: Path) -> PixelRange | BadPicture | None:
            try:
                return examine(path, thoroughly=self.name_of(path) in earlier)
            except BadPicture as error:
                return error

        ranges, bad = [], {}
        self._faults = {name: fault for name, fault in earlier.items() if not fault.keeps_place}
        with ThreadPoolExecutor(_THREADS) as pool:  # Pillow decodes without the GIL
            for first in range(0, len(paths), 4096):
                chunk = paths[first : first + 4096]
                for path, found in zip(chunk, pool.map(look, chunk), strict=True):
                    if isinstance(found, BadPicture):
                        bad[path] = str(found)
                    elif found:
                        ranges.append(found)
        self._add_faults(bad, started=started)
        self._stop_past_limit()
        if self._faults:
            reasons = [fault.reason for fault in self._faults.values()][:_MOST_NAMED]
            logger.warning("%s and left out:\n  %s", self._count(), "\n  ".join(reasons))
        if ranges:
            self._settle_range(ranges)

    def _add_faults(self, reasons: dict[Path, str], *, started: bool) -> None:
        """Record these bad pictures. One that was left out under another path stays left out."""
        elsewhere = defaultdict[str | None, list[str]](list)
        for name in sorted(self._faults.keys() - set(map(self.name_of, reasons))):
            elsewhere[self._faults[name].signature].append(name)
        for path, reason in reasons.items():
            name, signature = self.name_of(path), path.name  # An empty file has only its name.
            with suppress(OSError, InputError):
                signature = signature_of(self.locate(path)) or signature
            if name not in self._faults and elsewhere[signature]:
                self._faults[name] = self._faults.pop(elsewhere[signature].pop())
            keeps_place = started and name not in self._faults
            self._faults[name] = Fault(name, reason, keeps_place, signature)

    def _examine(self, path: Path, *, thoroughly: bool) -> PixelRange | None:
        return examine(self.locate(path), thoroughly=thoroughly)

    def _settle_range(self, ranges: list[PixelRange]) -> None:
        low, high = min(low for low, _ in ranges), max(high for _, high in ranges)
        self._range = self._range or (low, high if high > low else low + 1)
        logger.info(
            "%d pictures have more than 8 bits. In all of them, %g is black and %g white "
            "(see pixel_range).",
            *(len(ranges), *self._range),
        )

    def is_bad(self, path: Path) -> bool:
        return bool(self._faults) and self.name_of(path) in self._faults

    def is_left_out(self, path: Path) -> bool:
        """Return whether to omit a picture from the dataset: it was unreadable when the run began.

        A picture that fails later keeps its index, at which another picture is loaded.
        """
        return self.is_bad(path) and not self._faults[self.name_of(path)].keeps_place

    def keep(self) -> None:
        """Save the pixel range, the Hub's commit and the unreadable pictures in the run's files.

        From then on, `note` appends each picture that fails during training to their list.
        """
        if self.hub_commits:
            self._files.keep_json(HUB_COMMITS, self.hub_commits)
        if self._range and not self._settings.pixel_range:
            self._files.keep_json(PIXEL_RANGE, self._range)
        self._list_path = self._files.folder / BAD_PICTURES
        if is_main_process() and (self._faults or self._list_path.exists()):
            text = "".join(map(_as_line, self._faults.values()))
            self._files.folder.mkdir(parents=True, exist_ok=True)
            write_whole(self._list_path, lambda path: path.write_text(text))

    def open(
        self, source: Path | bytes, name: str | None = None, choose: Choice | None = None
    ) -> Image.Image:
        if isinstance(source, bytes):
            return self.as_rgb(open_stored(source, name=name, choose=choose))
        try:
            return self.as_rgb(open_stored(self.locate(source), choose=choose))
        except BadPicture as error:  # A shard's row may point to a file with another path.
            raise BadPicture(str(error), source) from None

    def as_rgb(self, stored: Image.Image) -> Image.Image:
        if is_deep(stored) and not self._range:
            warnings.warn(
                "Some pictures have more than 8 bits, and this run knows no range for them. If "
                "they come out flat, set pixel_range=[BLACK,WHITE].",
                stacklevel=1,
            )
        return as_rgb(stored, self._range)

    def note(self, error: BadPicture) -> None:
        """Record a picture that failed to load, from any rank or dataloader worker.

        Raises an `InputError` once more pictures are bad than `max_bad_pictures` allows.
        """
        self._faults |= self._listed() if self._list_path else {}
        name = self.name_of(error.source)
        if name in self._faults:
            return
        fault = self._faults[name] = Fault(name, str(error), keeps_place=True)
        if self._list_path:
            with self._list_path.open("a") as file:
                file.write(_as_line(fault))
        self._stop_past_limit()
        logger.warning("%s It is left out.", error)

    def each_input(
        self, inputs: Sequence[str], choose: Choice | None = None
    ) -> Iterator[tuple[Path, Image.Image]]:
        """Yield the path and image of each readable picture among the inputs of `predict`."""
        paths, errors = find_pictures(inputs), []
        for path in paths:
            try:
                yield path, self.open(path, choose=choose)
            except BadPicture as error:
                errors.append(error)
                if len(errors) == len(paths):
                    raise
                logger.warning("%s It is left out.", error)
        if errors:
            logger.warning("%d of %d pictures are bad and left out.", len(errors), len(paths))

    def findings(self) -> Iterator[Table]:
        """Yield a table of the unreadable pictures for the report, if there are any."""
        self._faults |= self._listed() if self._list_path else {}
        if self._faults:
            logger.warning("%s. %s lists them.", self._count(), self._list_path)
            rows = [
                [tidy(f.reason).encode(errors="replace").decode()] for f in self._faults.values()
            ]
            yield Table(title="Bad pictures", note=self._count(), headings=["why"], rows=rows[:200])

    def _count(self) -> str:
        return f"{len(self._faults):,} of {self._total:,} pictures are bad"

    def _stop_past_limit(self) -> None:
        present = [fault for fault in self._faults.values() if fault.name not in self._removed]
        limit = self._settings.max_bad_pictures
        if len(present) > limit * self._total:
            raise InputError(
                "\n".join(fault.reason for fault in present[:_MOST_NAMED])
                + f" {len(present):,} of {self._total:,} pictures are bad, which is more than "
                f"max_bad_pictures={limit:g} allows. Repair or remove them, or raise that key."
            )

    def _listed(self) -> dict[str, Fault]:
        """Read the run's `bad_pictures.jsonl`, and return its entries by the picture's name."""
        faults = {}
        for line in (
            read_lines(self._files.path(BAD_PICTURES)) if self._files.has(BAD_PICTURES) else ()
        ):
            with suppress(ValueError, TypeError):  # a line that another process is writing
                fault = Fault(**json.loads(line))
                faults[fault.name] = fault
        return faults


def _is_deleted(path: Path) -> bool:
    """Return whether a picture's file is gone. A path that leads through a shard has no file."""
    return not path.exists() and not any(parent.is_file() for parent in path.parents)


def _as_line(fault: Fault) -> str:
    return json.dumps(fault._asdict()) + "\n"
