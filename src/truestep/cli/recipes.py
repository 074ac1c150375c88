"""`truestep recipes`."""

from truestep.cli.terminal import say
from truestep.errors import InputError


def recipes() -> None:
    """List the built-in and installed recipes, and their presets."""
    from truestep.recipes.runner.registry import find_recipe, named_recipes

    names = named_recipes()
    width = max(map(len, names)) + 2
    for name in names:
        try:
            recipe = find_recipe(name)
        except InputError as error:
            say(f"{name:{width}}(broken) {error}")
            continue
        summary = (recipe.__doc__ or "").strip().partition("\n")[0]
        say(f"{name:{width}}{summary}")
        if recipe.presets:
            say(f"{'':{width}}presets: {', '.join(recipe.presets)}")
    say("\nShow a recipe's settings: truestep train RECIPE [preset=NAME] --dry-run")
