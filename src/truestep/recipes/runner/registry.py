"""The recipes by name. None is imported before it is asked for."""

from __future__ import annotations

import pkgutil
from typing import TYPE_CHECKING, Any

from truestep.errors import InputError, did_you_mean

if TYPE_CHECKING:
    from truestep.recipes.common.base import Recipe

MINDCV = "mindcv"
"""The recipe that takes a YAML file of MindCV's. It can't be started by name."""

BUILT_IN = {
    "demo": "demo:Demo",
    "classify": "classify:Classify",
    "thor": "thor:Thor",
    "fewshot": "fewshot:FewShot",
    "translate-gru": "translate:TranslateGRU",
    "translate-transformer": "translate:TranslateTransformer",
    "segment": "segment:Segment",
}


def find_recipe(name: str) -> type[Recipe[Any]]:
    home = {**BUILT_IN, MINDCV: "mindcv:MindCV"}.get(name)
    if home is None:
        raise InputError(
            f"unknown recipe {name!r}.{did_you_mean(name, BUILT_IN)} "
            f"Give a YAML file or one of: {', '.join(BUILT_IN)}."
        )
    return pkgutil.resolve_name(f"truestep.recipes.{home}")
