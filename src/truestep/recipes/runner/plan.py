"""Turning a command's recipe, overrides and data into validated settings."""

import hashlib
import json
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from truestep.checkpoint import without_url_secrets
from truestep.errors import InputError
from truestep.migrations.run_folders import FORMAT_VERSION, migrate_config, migrate_user_settings
from truestep.recipes.common.base import Recipe
from truestep.recipes.config.code import is_code, is_moved_code, load_code, with_absolute_path
from truestep.recipes.config.given import Given, flatten
from truestep.recipes.config.paths import expand
from truestep.recipes.config.settings import CODE_KEYS, CheckpointSettings, Settings
from truestep.recipes.config.yaml_file import COMMAND_LINE, read_overrides, read_yaml, to_yaml
from truestep.recipes.runner.registry import BUILT_IN, MINDCV, find_recipe, named_recipes

RUN_DEFAULTS = "run_defaults"
"""The entry of a run's `config.yaml` whose values replace the recipe's defaults in that run."""

GIVEN_DEFAULTS = "given_defaults"
"""The entry of a run's `config.yaml` that lists the `_SPARING_KEYS` given as their default."""

_SPARING_KEYS = ("keep", "keep_best", "every_minutes")
"""The `checkpoint` keys under which less is pruned if they are unset than at their default."""

_HEADING_KEYS = ("recipe", "format_version", RUN_DEFAULTS, GIVEN_DEFAULTS)
_EPOCH_KEYS = ("epochs", "epoch_size")


@dataclass(frozen=True)
class Plan:
    """What a command asks for: a recipe's name, and its validated settings."""

    name: str
    settings: Settings
    given_keys: tuple[str, ...] = field(default=(), compare=False)
    """The keys that the user wrote, in a file or on the command line."""

    @property
    def recipe_class(self) -> type[Recipe[Any]]:
        return find_recipe(self.name)

    @property
    def heading(self) -> dict[str, Any]:
        """The entries of `config.yaml` that precede the settings: the recipe and the format.

        `given_defaults` is added if the user has explicitly set checkpoint keys to their defaults.
        """
        section = self.settings.checkpoint
        heading: dict[str, Any] = {"recipe": self.name, "format_version": FORMAT_VERSION}
        given = [k for k in _at_default(dict(section)) if k in section.model_fields_set]
        return heading | ({GIVEN_DEFAULTS: given} if given else {})

    def may_change(self, key: str) -> bool:
        """Return whether a key, which may be dotted, can get any value after a run has started."""
        free = self.recipe_class.changeable | Settings.model_fields.keys()
        return key in free or key.split(".")[0] in free

    def to_yaml(self, run_defaults: dict[str, Any] | None = None) -> str:
        """Return the text of a run's `config.yaml`."""
        values = self.heading | self.settings.model_dump(mode="json")
        return to_yaml(values | ({RUN_DEFAULTS: run_defaults} if run_defaults else {}))


def make_plan(
    source: str,
    overrides: Sequence[str] = (),
    data: Path | None = None,
    *,
    run_config: Path | None = None,
) -> Plan:
    """Read a command's recipe and settings, apply its overrides, and validate the result.

    Args:
        source: A recipe's name, `file.py:Class` (which is imported), or a YAML file. The file may
            be a user's, MindCV's or a run's `config.yaml`.
        overrides: The command's `key=value` arguments.
        data: The command's `--data`.
        run_config: The `config.yaml` of the run that the command resumes. If an older release began
            that run, the defaults that it used replace the present ones.
    """
    written, command = _read_source(source), _read_command(overrides, data)
    _check_heading(written, command)
    named_data = (written | command).values.get("data")
    data = expand(named_data).resolve() if isinstance(named_data, str) else None
    written = Given(_as_given(migrate_config(written.values, data)), written.origins)
    given = written | command
    _check_urls(given)
    given.values = migrate_user_settings(given.values, given.origins)
    for key in ("recipe", *CODE_KEYS):
        if is_code(given.values.get(key)):
            given.values[key] = with_absolute_path(given.values[key], Path(source).parent)
    name = recipe_name(given)
    version = given.values.get("format_version")
    _check_format(given)
    try:
        recipe = find_recipe(name)
    except InputError as error:
        raise given.error("recipe", str(error)) from None
    if "recipe" not in written.values:
        _check_is_mindcv_file(source, written)
    given = given.without(*_HEADING_KEYS)
    if version and "preset" in given.values:
        raise given.error("preset", "a preset can't be applied to the settings of a started run.")

    keys = tuple(command.values if version else given.values)
    if run_config and not version:
        stored = migrate_config(read_yaml(run_config).values, data)
        if recipe_name(Given(stored)) == name:
            given = Given(stored.get(RUN_DEFAULTS, {})) | given
    try:
        settings = given.validate(recipe.settings_class) if version else recipe.resolve(given)
    except InputError as error:
        if "recipe" in written.values or "unknown key" not in str(error):
            raise
        note = f"{source} was read as a file of MindCV's, because it has no `recipe:` line."
        raise InputError(f"{error}\n{note}") from None
    settings = settings.with_absolute_paths()
    _warn_of_idle_keys(given, keys, settings)
    return Plan(name, settings, keys)


def stored_settings(config: Path, plan: Plan) -> Settings:
    """Return the validated settings in a run's `config.yaml`, migrated to the current format.

    `plan` gives the settings' class, and the data's present path, which a migration may read.
    """
    stored = read_yaml(config)
    stored.values = migrate_config(stored.values, plan.settings.data)
    _check_format(stored)
    return stored.without(*_HEADING_KEYS).validate(type(plan.settings)).with_absolute_paths()


def _at_default(section: dict[str, Any]) -> list[str]:
    """Return which of `keep`, `keep_best` and `every_minutes` have their default in `section`."""
    defaults = CheckpointSettings()
    return [key for key in _SPARING_KEYS if section.get(key, ...) == getattr(defaults, key)]


def _as_given(config: dict[str, Any]) -> dict[str, Any]:
    """Return a run's stored config without the checkpoint keys that the user never set.

    `config.yaml` holds every key. But `Checkpoint` prunes more if `keep`, `keep_best` or
    `every_minutes` is passed, even as its default. So such a default is removed, unless the
    config's `given_defaults` lists it.
    """
    section, given = config.get("checkpoint"), config.get(GIVEN_DEFAULTS)
    if "format_version" not in config or not isinstance(section, dict):
        return config
    left_out = [k for k in _at_default(section) if not (isinstance(given, list) and k in given)]
    return config | {"checkpoint": {k: v for k, v in section.items() if k not in left_out}}


def _check_format(given: Given) -> None:
    if (version := given.values.get("format_version")) not in (None, FORMAT_VERSION):
        raise given.error(
            "format_version",
            f"this run has format {version!r}, and truestep reads {FORMAT_VERSION}. Upgrade it.",
        )


def recipe_name(given: Given) -> str:
    """Return the value of the key `recipe`, or "mindcv" without one, as in MindCV's YAML files."""
    name = str(given.values.get("recipe", MINDCV)).strip()
    return name if is_code(name) else name.lower()


def default_folder(source: str, overrides: Sequence[str], data: Path | None) -> Path:
    """Return the run folder for a command without `--out`: `runs/RECIPE-HASH`.

    The hash ignores the number of epochs and the order of the keys, so a command that only raises
    `epochs` resumes the run.
    """
    identity = _read_command(overrides, data).without(*_EPOCH_KEYS).values
    if isinstance(identity.get("data"), str):
        identity["data"] = str(expand(identity["data"]).resolve())
    if is_code(source):
        identity["recipe"] = with_absolute_path(source, Path())
    elif source not in named_recipes():
        identity["recipe"] = str(Path(source).resolve())
    digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()
    name = source.rpartition(":")[2] if is_code(source) else Path(source).stem
    return Path("runs", f"{name}-{digest[:8]}")


def _read_source(source: str) -> Given:
    path = expand(source)
    if source in BUILT_IN or not (path.is_file() or path.suffix.lower() in (".yaml", ".yml")):
        if source == MINDCV:
            raise InputError("give MindCV's YAML file itself: truestep train FILE.yaml")
        return Given({"recipe": source})
    if path.suffix == ".py":
        raise InputError(f"name the recipe's class too, as in {source}:MyRecipe")
    given = read_yaml(path)
    if "recipe" not in given.values and "model" not in given.values:
        raise _names_no_recipe(source)
    return given


def _names_no_recipe(source: str) -> InputError:
    return InputError(
        f"{source} names no recipe. Add a line such as `recipe: classify`. There are: "
        f"{', '.join(named_recipes())}, and {MINDCV} for a file with MindCV's keys."
    )


def _check_is_mindcv_file(source: str, written: Given) -> None:
    """Check that a file without a `recipe:` line is MindCV's, and has not just omitted the line.

    It passes if it has a key of MindCV's that the recipe `classify` lacks. Otherwise a key that
    MindCV lacks is an error, and a file that could be either gets a warning.
    """
    mindcv_keys = load_code("truestep.recipes.mindcv:MindCVKeys").model_fields.keys()
    classify_keys = find_recipe("classify").settings_class.model_fields.keys()
    if written.values.keys() & (mindcv_keys - classify_keys):
        return
    if written.values.keys() - mindcv_keys:
        raise _names_no_recipe(source)
    warnings.warn(
        f"{source} has no `recipe:` line, so it is read as a file of MindCV's, with MindCV's "
        "defaults. If it is none, add a line such as `recipe: classify`.",
        stacklevel=1,
    )


def _read_command(overrides: Sequence[str], data: Path | None) -> Given:
    given = read_overrides(overrides)
    return given | Given({"data": str(data)}, {("data",): COMMAND_LINE}) if data else given


def _check_urls(given: Given) -> None:
    """Refuse a URL that may hold a secret, since settings are stored, logged and reported."""
    for key, value in flatten(given.values).items():
        if without_url_secrets(value) not in [value]:  # Unlike `!=`, this takes NaN for itself.
            place = "MLFLOW_TRACKING_URI" if key == "mlflow.tracking_uri" else None
            repair = f"Put the address in the variable {place}" if place else "Leave that out"
            raise given.error(
                tuple(key.split(".")),
                f"the URL in {key} has a password, a token, a query or a fragment, which would be "
                f"written to config.yaml. {repair}.",
            )


def _check_heading(written: Given, command: Given) -> None:
    """Refuse a command-line override of `recipe`, `format_version` or a run's recorded defaults.

    `recipe=` may only give a new file or module for the same class.
    """
    for key in command.values.keys() & set(_HEADING_KEYS):
        if key != "recipe" or not is_moved_code(written.values.get(key), command.values[key]):
            raise InputError(f"{COMMAND_LINE}: {key!r} can't be overridden.")


def _warn_of_idle_keys(given: Given, keys: Sequence[str], settings: Settings) -> None:
    """Warn of each key that the user changed, but that the other settings leave without effect."""
    fields = type(settings).model_fields
    for key, need in settings.idle_keys().items():
        if key not in keys or key not in fields:
            continue
        if getattr(settings, key) != fields[key].get_default(call_default_factory=True):
            message = given.error(key, f"{key} has no effect without {need}.")
            warnings.warn(str(message), stacklevel=1)
