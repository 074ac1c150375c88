"""Extensions of Griffe, the reader of docstrings, that make the reference's signatures clearer."""

from contextlib import suppress
from typing import Any

import griffe


class LiteralDefaults(griffe.Extension):
    """Shows a default's value, as in `clip_value=15.0`, in place of its constant's name."""

    def on_function(self, *, func: griffe.Function, **_: Any) -> None:
        for parameter in func.parameters:
            if isinstance(parameter.default, griffe.ExprName | griffe.ExprAttribute):
                # A name from another library can't be looked up, and stays as it is.
                with suppress(KeyError, griffe.AliasResolutionError):
                    constant = func.modules_collection[parameter.default.canonical_path]
                    if constant.is_attribute and isinstance(constant.value, str):
                        parameter.default = constant.value


class TrainerInHooks(griffe.Extension):
    """Shows `Trainer` in place of the type variable that stands for it in a callback's hooks."""

    def on_function(self, *, func: griffe.Function, **_: Any) -> None:
        if func.name.startswith("on_") and "trainer" in func.parameters:
            func.parameters["trainer"].annotation = "Trainer"
