"""Errors of the readers of other frameworks' files, which name the file and the fault."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

from truestep.errors import InputError

_LONGEST_FAULT = 400


class Damaged(Exception):
    """A fault that a reader found in a file. `reading` adds the file's name."""


@contextmanager
def reading(path: Path, kind: str, *library_errors: type[Exception]) -> Iterator[None]:
    """Turn `Damaged`, `OSError` and `library_errors` into an `InputError` that names `path`."""
    faults: tuple[type[Exception], ...] = (Damaged, *library_errors)
    try:
        yield
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"{path}: can't be read: {error.strerror or error}.") from error
    except faults as error:
        fault = str(error)
        if not isinstance(error, Damaged):
            fault = f"it is cut or damaged ({type(error).__name__}: {fault[:_LONGEST_FAULT]})"
        raise InputError(f"{path}: can't be read as {kind}: {printable(fault)}.") from error


def printable(text: str) -> str:
    """`text` with control characters spelt out, since it may have come from a file."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def import_extra(module: str, path: Path) -> ModuleType:
    """Import a library of the `mindspore` extra, which reading `path` needs."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"{path}: reading it needs {module}, which comes with an extra: "
            'pip install "path/to/truestep[mindspore]"'
        ) from error
