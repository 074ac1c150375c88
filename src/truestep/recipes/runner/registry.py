"""Finding a recipe by its name. A recipe's module is imported only when it is asked for."""

from __future__ import annotations

import inspect
from importlib.metadata import entry_points
from typing import Any

from truestep.errors import InputError, did_you_mean
from truestep.recipes.common.base import Recipe
from truestep.recipes.config.code import is_code, load_code

MINDCV = "mindcv"
"""The recipe that takes a YAML file of MindCV's. It can't be started by name."""

BUILT_IN = {
    "demo": "truestep.recipes.demo:Demo",
    "classify": "truestep.recipes.classify:Classify",
    "thor": "truestep.recipes.thor:Thor",
    "fewshot": "truestep.recipes.fewshot:FewShot",
    "translate-gru": "truestep.recipes.translate:TranslateGRU",
    "translate-transformer": "truestep.recipes.translate:TranslateTransformer",
    "segment": "truestep.recipes.segment:Segment",
    "language-model": "truestep.recipes.language_model:LanguageModel",
}


def named_recipes() -> dict[str, str]:
    """Return each recipe's `module:Class` by name: the built-in recipes, then installed ones.

    A package installs a recipe through the entry point group `truestep.recipes`.
    """
    added = {point.name.lower(): point.value for point in entry_points(group="truestep.recipes")}
    return BUILT_IN | {name: added[name] for name in sorted(added) if name not in BUILT_IN}


def find_recipe(name: str) -> type[Recipe[Any]]:
    """Import and return a recipe's class. `name` may also be `module:Class` or `file.py:Class`."""
    references = {**BUILT_IN, MINDCV: "truestep.recipes.mindcv:MindCV"}
    reference = name if is_code(name) else references.get(name) or named_recipes().get(name)
    if reference is None:
        known = named_recipes()
        raise InputError(
            f"unknown recipe {name!r}.{did_you_mean(name, known)} "
            f"Give a YAML file, file.py:Class, or one of: {', '.join(known)}."
        )
    recipe = load_code(reference)
    if not (isinstance(recipe, type) and issubclass(recipe, Recipe)):
        raise InputError(f"{reference} is no subclass of truestep.Recipe.")
    if inspect.isabstract(recipe):
        raise InputError(
            f"{reference} must define {', '.join(sorted(recipe.__abstractmethods__))}."
        )
    return recipe
