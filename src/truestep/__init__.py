"""A PyTorch trainer in which precision, accumulation, EMA, distribution and resume compose."""

import ast
import importlib
from pathlib import Path
from typing import Any

from truestep._support.version import __version__ as __version__

# The public names are listed once, as the imports of the stub beside this file. Each is loaded
# on first use, so that `truestep --help` need not wait for PyTorch.
_HOMES = {
    alias.name: statement.module
    for statement in ast.parse(Path(__file__).with_suffix(".pyi").read_bytes()).body
    if isinstance(statement, ast.ImportFrom)
    for alias in statement.names
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if _HOMES[name] == __name__:
        return importlib.import_module(f"{__name__}.{name}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
