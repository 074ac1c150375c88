"""A run folder in an object store, on which each process works through a local copy."""

from collections.abc import Callable
from pathlib import Path

from truestep.checkpoint import Mirror, Storage, open_storage
from truestep.recipes.common.files import RunFiles, is_main_process
from truestep.recipes.config.paths import expand
from truestep.recipes.runner.run_folder import EARLIER_CONFIGS, RunFolder


def open_run(location: str | Path) -> RunFolder:
    """Return the `RunFolder` for a path or a URL. The folder need not exist."""
    storage = open_storage(location)
    return RunFolder(expand(storage.location)) if storage.is_local else MirroredRunFolder(storage)


class MirroredRunFolder(RunFolder):
    """A run folder in an object store. `path` is a local copy, which `fetch` and `store` sync.

    Checkpoints are not part of that copy: they are read from and written to the store directly.
    """

    def __init__(self, storage: Storage) -> None:
        # In order of upload: the config marks the folder as a run, and the summary as finished.
        names = ["parent.json", EARLIER_CONFIGS, "config.yaml", "files", "images", "tensorboard"]
        names += ["metrics.*.jsonl", "metrics.jsonl"]  # The logs of earlier runs, and this run's.
        self._mirror = Mirror(storage, [*names, "findings.json", "summary.json", "report.html"])
        super().__init__(self._mirror.path, storage)
        self.fetch(self.config, self.summary, self.parent)

    def fetch(self, *paths: Path) -> None:
        self._mirror.fetch(*(path.relative_to(self.path).as_posix() for path in paths))

    def store(self) -> None:
        self._mirror.store()

    def run_files(self, timeout_seconds: float = 600) -> RunFiles:
        self.fetch(self.files)
        return _MirroredFiles(self, timeout_seconds)


class _MirroredFiles(RunFiles):
    """The files of a run in an object store. Rank 0 uploads them, and other ranks fetch them."""

    def __init__(self, run: MirroredRunFolder, timeout_seconds: float) -> None:
        super().__init__(run.files, timeout_seconds)
        self._run = run

    def checkpoints(self, name: str) -> Path | str:
        return self._run.location_of(self.folder / name)

    def keep(self, name: str, write: Callable[[Path], object]) -> Path:
        path = super().keep(name, write)
        if is_main_process():
            self._run.store()
        return path

    def _look_for(self, name: str) -> None:
        self._run.fetch(self.folder / name)
