"""From a command's recipe, overrides and data to checked settings."""

import hashlib
import json
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from truestep.errors import InputError
from truestep.recipes.common.base import Recipe
from truestep.recipes.config.given import Given
from truestep.recipes.config.settings import Settings
from truestep.recipes.config.yaml_file import COMMAND_LINE, read_overrides, read_yaml, to_yaml
from truestep.recipes.runner.registry import BUILT_IN, MINDCV, find_recipe

FORMAT_VERSION = 1
"""Of the run folder."""

_EPOCH_KEYS = ("epochs", "epoch_size")


@dataclass(frozen=True)
class Plan:
    """What a command asks for: a recipe's name, and its checked settings."""

    name: str
    settings: Settings

    @property
    def recipe_class(self) -> type[Recipe[Any]]:
        return find_recipe(self.name)

    def to_yaml(self) -> str:
        heading = {"recipe": self.name, "format_version": FORMAT_VERSION}
        return to_yaml(heading | self.settings.model_dump(mode="json"))


def make_plan(source: str, overrides: Sequence[str] = (), data: Path | None = None) -> Plan:
    """`source` is a built-in recipe's name or a YAML file: ours, MindCV's or a run's own."""
    given = _read_source(source) | _read_command(overrides, data)
    named = "recipe" in given.values
    name = str(given.values["recipe"]).strip().lower() if named else MINDCV
    version = given.values.get("format_version")
    if version not in (None, FORMAT_VERSION):
        raise given.error(
            "format_version",
            f"this run has format {version!r}, and truestep reads {FORMAT_VERSION}. Upgrade it.",
        )
    try:
        recipe = find_recipe(name)
    except InputError as error:
        raise given.error("recipe", str(error)) from None
    given = given.without("recipe", "format_version")
    if version and "preset" in given.values:
        raise given.error("preset", "a preset can't be applied to the settings of a started run.")
    try:
        settings = given.validate(recipe.settings_class) if version else recipe.resolve(given)
    except InputError as error:
        if named or "unknown key" not in str(error):
            raise
        note = f"{source} was read as a file of MindCV's, because it has no `recipe:` line."
        raise InputError(f"{error}\n{note}") from None
    if settings.data is not None:
        settings = settings.model_copy(update={"data": settings.data.expanduser().resolve()})
    if not version:
        _warn_of_idle_keys(given, settings)
    return Plan(name, settings)


def default_folder(source: str, overrides: Sequence[str], data: Path | None) -> Path:
    """The same for the same command, whatever its number of epochs and the order of its keys."""
    identity = _read_command(overrides, data).without(*_EPOCH_KEYS).values
    if isinstance(identity.get("data"), str):
        identity["data"] = str(Path(identity["data"]).expanduser().resolve())
    if source not in BUILT_IN:
        identity["recipe"] = str(Path(source).resolve())
    digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()
    return Path("runs", f"{Path(source).stem}-{digest[:8]}")


def _read_source(source: str) -> Given:
    path = Path(source)
    if source in BUILT_IN or not (path.is_file() or path.suffix.lower() in (".yaml", ".yml")):
        if source == MINDCV:
            raise InputError("give MindCV's YAML file itself: truestep train FILE.yaml")
        return Given({"recipe": source})
    given = read_yaml(path)
    if "recipe" not in given.values and "model" not in given.values:
        raise InputError(
            f"{path} names no recipe. Add a line such as `recipe: classify`. "
            f"There are: {', '.join(BUILT_IN)}."
        )
    return given


def _read_command(overrides: Sequence[str], data: Path | None) -> Given:
    given = read_overrides(overrides)
    if reserved := given.values.keys() & {"recipe", "format_version"}:
        raise InputError(f"{COMMAND_LINE}: {min(reserved)!r} can't be overridden.")
    return given | Given({"data": str(data)}, {("data",): COMMAND_LINE}) if data else given


def _warn_of_idle_keys(given: Given, settings: Settings) -> None:
    fields = type(settings).model_fields
    for key, need in settings.idle_keys().items():
        if key not in given.values or key not in fields:
            continue
        if getattr(settings, key) != fields[key].get_default(call_default_factory=True):
            message = given.error(key, f"{key} has no effect without {need}.")
            warnings.warn(str(message), stacklevel=1)
