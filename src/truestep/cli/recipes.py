"""`truestep recipes`."""

import inspect

from truestep.cli.terminal import say
from truestep.recipes.runner.registry import BUILT_IN, find_recipe


def recipes() -> None:
    """List the built-in recipes and their presets."""
    width = max(map(len, BUILT_IN)) + 2
    for name in BUILT_IN:
        recipe = find_recipe(name)
        say(f"{name:{width}}{(inspect.getdoc(recipe) or '').splitlines()[0]}")
        if recipe.presets:
            say(f"{'':{width}}presets: {', '.join(recipe.presets)}")
    say("\nShow a recipe's settings: truestep train RECIPE [preset=NAME] --dry-run")
