"""The folder that holds a run."""

import json
import logging
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from truestep.checkpoint import InUse, Storage, is_checkpoint, is_trainable_only, open_storage
from truestep.errors import CheckpointError, InputError
from truestep.migrations.run_folders import Migration, migrate_run
from truestep.recipes.common import findings
from truestep.recipes.common.base import Recipe
from truestep.recipes.common.file_tree import is_run_folder
from truestep.recipes.common.files import RunFiles, strict_json, write_whole
from truestep.recipes.config.code import is_moved_code
from truestep.recipes.config.given import flatten
from truestep.recipes.config.settings import CODE_KEYS
from truestep.recipes.config.yaml_file import read_yaml
from truestep.recipes.runner.plan import (
    GIVEN_DEFAULTS,
    RUN_DEFAULTS,
    Plan,
    recipe_name,
    stored_settings,
)
from truestep.recipes.runner.sources import has_same_contents, local_path

logger = logging.getLogger("truestep")

EARLIER_CONFIGS = "config.until-*.yaml"
"""The names of the run's earlier configs, each with the last step that it was used for."""

_SUMMARY_KEYS = {"epoch", "step", "stopped", "weights", "eval"}


class RunFolder:
    """The folder of a run: the paths of its entries, and access to its config and summary.

    Attributes:
        path: The folder on this machine.
        location: Where the run is kept: `path`, or the URL of an object store.
    """

    def __init__(self, path: Path, storage: Storage | None = None) -> None:
        self._storage = storage or open_storage(path)
        self.path, self.location = path, self._storage.location
        self.config = path / "config.yaml"
        self.parent = path / "parent.json"
        self.summary = path / "summary.json"
        self.findings = path / findings.FILE_NAME
        self.metrics = path / "metrics.jsonl"
        self.report = path / "report.html"
        self.checkpoints = self.location_of(path / "checkpoints")
        self.files = path / "files"
        self.tensorboard = path / "tensorboard"

    def location_of(self, path: Path) -> Path | str:
        """Return where an entry below `self.path` is kept: the same path, or its URL."""
        return (self._storage / path.relative_to(self.path).as_posix()).location

    def fetch(self, *paths: Path) -> None:
        """Download these entries, or all if none is named. A local folder has nothing to do."""

    def store(self) -> None:
        """Upload the entries that have changed. A local folder has nothing to do."""

    def run_files(self, timeout_seconds: float = 600) -> RunFiles:
        return RunFiles(self.files, timeout_seconds)

    def has_started(self) -> bool:
        """Return whether the folder has a `config.yaml` that a run wrote, rather than the user."""
        return is_run_folder(self.path)

    def migration(self, plan: Plan) -> Migration:
        """Return the run's config in the current format, with any older release's rules it needs.

        The result is empty if no run has started in this folder.
        """
        config = read_yaml(self.config).values if self.has_started() else {}
        return migrate_run(config, self.path, plan.settings.data)

    def has_heading_of(self, plan: Plan) -> bool:
        """Return whether `config.yaml` has the `format_version` and `given_defaults` of `plan`.

        If not, the file must be written again, even though no setting's value has changed.
        """
        stored = read_yaml(self.config).values
        return all(stored.get(k) == plan.heading.get(k) for k in ("format_version", GIVEN_DEFAULTS))

    def create_recipe(
        self, plan: Plan, max_steps: int | None = None, files: RunFiles | None = None
    ) -> Recipe[Any]:
        """Create the recipe that `plan` names, with its settings and this run's `files/` folder.

        `files` replaces that folder. For a run of an older release, the files object is also given
        that release's rules, such as how it chose the validation items.
        """
        files = files or self.run_files(plan.settings.timeout_seconds)
        migration = self.migration(plan)
        files.unsaved, files.holdout_rule = migration.missing_files, migration.holdout_rule
        files.data_rule, files.text_rule = migration.data_rule, migration.text_rule
        files.training_data = migration.training_data
        files.run_folder, files.has_started = files.run_folder or self.path, self.has_started()
        if plan.settings.ignore_files and "ignore_files" not in plan.recipe_class.data_keys:
            logger.warning(
                "ignore_files has no effect, since %s lists its files itself. If it does apply "
                "that key, name the key in its data_keys.",
                plan.name,
            )
        return plan.recipe_class(plan.settings, files, max_steps)

    def show_notices(self, plan: Plan) -> None:
        """Warn of each behaviour that has changed since an older release began this run."""
        if notices := self.migration(plan).notices:
            heading = "These rules have changed since this run began:"
            logger.warning("%s", "\n  ".join([heading, *notices]))

    def changes_in(self, plan: Plan) -> dict[str, str]:
        """Compare `plan` with the run's stored settings, and describe each change, by key.

        Raises an `InputError` for another recipe, or a key that can't change once a run has
        started. The recipe's `data_keys` can change together with the data.
        """
        # Compare the names first, so that code which only the folder names is never imported.
        name = recipe_name(read_yaml(self.config))
        if name != plan.name and not is_moved_code(name, plan.name):
            raise InputError(
                f"{self.location} is a run of {name}, not of {plan.name}. Use another --out."
            )
        stored = stored_settings(self.config, plan)
        before, after = (flatten(s.model_dump(mode="json")) for s in (stored, plan.settings))
        before["recipe"], after["recipe"] = name, plan.name
        changes = {
            key: f"{key} from {json.dumps(before.get(key))} to {json.dumps(after.get(key))}"
            for key in before | after
            if before.get(key) != after.get(key)
        }
        free = plan.recipe_class.data_keys if "data" in changes else ()
        if fixed := [
            key
            for key in changes
            if key not in free
            and not (plan.may_change(key) or self._has_moved(key, before.get(key), after.get(key)))
        ]:
            is_path = any(local_path(after.get(key)) for key in fixed)
            refused = ", or ".join(changes[key] for key in fixed)
            raise InputError(
                f"the run in {self.location} can't change {refused}. "
                "Keep the run's value, or train a new run in another folder."
                + " A path can change only if it holds the same contents."
                * is_path
            )
        return changes

    def are_moves(self, keys: Iterable[str], plan: Plan) -> bool:
        """Return whether these keys of `changes_in(plan)` only give new places of the run's files.

        The data counts as moved if nothing is left at its stored path.
        """
        stored = stored_settings(self.config, plan)
        is_gone = stored.data is not None and not (stored.hub_name or stored.data.exists())
        return all(is_gone if key == "data" else not plan.may_change(key) for key in keys)

    def _has_moved(self, key: str, before: Any, after: Any) -> bool:
        """Return whether a setting's new value names the same code or files in another place."""
        if key in ("recipe", *CODE_KEYS) and is_moved_code(before, after):
            return True
        if local_path(after) is None:
            return False
        if has_same_contents(key, before, after, self.run_files()):
            return True
        if key == "model" and not Path(after, "config.json").is_file():
            return False  # Another run or adapter. A run copies that at its start, and only then.
        # The base may be stored in another form. Loading the checkpoint compares its tensors.
        return key in ("pretrained", "model") and is_trainable_only(self.checkpoints)

    def read_summary(self) -> dict[str, Any] | None:
        """Return the contents of `summary.json`, or None if the file is absent or damaged.

        Scoring the run again writes a new summary.
        """
        with suppress(FileNotFoundError, ValueError, RecursionError):
            summary = json.loads(self.summary.read_bytes())
            if isinstance(summary, dict) and summary.keys() >= _SUMMARY_KEYS:
                return summary
        return None

    def write_config(self, plan: Plan, origin: "RunFolder | None" = None) -> None:
        """Write the settings of `plan` to the run's `config.yaml`, in the current format.

        The file's `run_defaults`, the older defaults with which the run began, are kept. For a new
        branch they are taken from `origin`, the run that it starts from.
        """
        text = plan.to_yaml((origin or self).migration(plan).config.get(RUN_DEFAULTS))
        write_whole(self.config, lambda path: path.write_text(text, encoding="utf-8"))

    def write_summary(self, summary: dict[str, Any]) -> None:
        """Write `summary.json`, with null for NaN and infinity, which JSON lacks."""
        text = strict_json(summary, indent=2) + "\n"
        write_whole(self.summary, lambda path: path.write_text(text, encoding="utf-8"))

    def write_findings(self, found: findings.Findings) -> None:
        text = found.model_dump_json()
        write_whole(self.findings, lambda path: path.write_text(text, encoding="utf-8"))

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Lock the folder against other processes for the duration of the block.

        If a new run fails on a user's mistake before it has logged or saved anything, its files are
        removed again.
        """
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} is a file. Give --out a folder.")
        made = [folder for folder in (self.path, *self.path.parents) if not folder.exists()]
        with ExitStack() as stack:
            try:
                stack.enter_context(self._storage.held())
            except InUse:
                raise InputError(
                    f"another process is training in {self.location}. Wait, or use another --out."
                ) from None
            except OSError as error:
                raise InputError(
                    f"can't write to {self.location}: {error.strerror or error}. Mend that, or "
                    "use another --out."
                ) from None
            stack.callback(self._remove_unless_started, made)
            self.fetch()
            fresh = not self.has_started()
            if fresh:
                self._check_free()
            try:
                yield
            except (InputError, CheckpointError, OSError):
                if fresh and not self.metrics.exists() and not is_checkpoint(self.checkpoints):
                    self.config.unlink(missing_ok=True)
                    self.parent.unlink(missing_ok=True)
                    shutil.rmtree(self.files, ignore_errors=True)
                    shutil.rmtree(self.path / "checkpoints", ignore_errors=True)
                    self.store()
                raise
            self.store()

    def _remove_unless_started(self, made: list[Path]) -> None:
        if not self.has_started():
            with suppress(OSError):
                (self.path / ".lock").unlink()
                for folder in made:
                    folder.rmdir()

    def _check_free(self) -> None:
        """Raise if a new run would overwrite any of the user's files in the folder."""
        written = (self.config, self.summary, self.metrics, self.report, self.files, self.findings)
        names = (*(path.name for path in written), self.parent.name, "checkpoints")
        present = self._storage.names()
        if taken := [name for name in names if name in present]:
            raise InputError(
                f"{self.location} is no run of truestep's, but holds {', '.join(taken)}, which a "
                "run would write. Use another --out."
            )
