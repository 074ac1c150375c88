"""The `demo` recipe, a first run that needs no download."""

from truestep.recipes.demo.recipe import Demo

__all__ = ["Demo"]
