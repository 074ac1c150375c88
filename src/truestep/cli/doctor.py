"""`truestep doctor`."""

from truestep.cli.arguments import Data, Overrides, RecipeName
from truestep.cli.terminal import say

_CASTING_OPTIONS = ("amp_white_list", "amp_black_list", "amp_cast_list", "keep_batchnorm_fp32")


def doctor(recipe: RecipeName, overrides: Overrides = None, data: Data = None) -> None:
    """Run a recipe's first batch in fp32 and in half precision, and name the layer that differs."""
    from truestep import diagnose
    from truestep.recipes.runner.trial import trial

    first = trial(recipe, overrides or (), data)
    settings, options = first.settings, first.settings.trainer_options()
    level = settings.amp_level
    if level == "O0":
        level = "O2"
        say("The recipe trains in fp32, so this is how it would fare at amp_level=O2.")
    fixed = settings.loss_scale_type == "fixed" and level == settings.amp_level
    report = diagnose(
        first.network.train(),
        first.loss,
        first.batch,
        level,
        settings.amp_dtype,
        amp_casting=settings.amp_casting,
        loss_scale=options.get("loss_scale", 1) if fixed else None,
        **{option: options.get(option) for option in _CASTING_OPTIONS},
    )
    say(str(report))
