"""Make the reference show a default's value, as in `clip_value=15.0`, not its constant's name."""

from contextlib import suppress
from typing import Any

import griffe


class LiteralDefaults(griffe.Extension):
    def on_function(self, *, func: griffe.Function, **_: Any) -> None:
        for parameter in func.parameters:
            if isinstance(parameter.default, griffe.ExprName | griffe.ExprAttribute):
                # A name from another library can't be looked up, and stays as it is.
                with suppress(KeyError, griffe.AliasResolutionError):
                    constant = func.modules_collection[parameter.default.canonical_path]
                    if constant.is_attribute and isinstance(constant.value, str):
                        parameter.default = constant.value
