"""Error handling for the file readers, so that each error names the file and its fault."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

from truestep.errors import InputError

_LONGEST_FAULT = 400


class DamagedFileError(Exception):
    """A fault that a reader found in a file. The `reading` context adds the file's name."""


@contextmanager
def reading(path: Path, kind: str, *library_errors: type[Exception]) -> Iterator[None]:
    """Turn an error in reading `path` into an `InputError` that names the file.

    Args:
        kind: What the file was read as, for the message: "a PyTorch file".
        library_errors: The exceptions by which a parser reports damaged input. `OSError` and
            `DamagedFileError` are always converted.
    """
    faults: tuple[type[Exception], ...] = (DamagedFileError, *library_errors)
    try:
        yield
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"{path}: can't be read: {error.strerror or error}.") from error
    except faults as error:
        fault = str(error)
        if not isinstance(error, DamagedFileError):
            fault = f"it is cut or damaged ({type(error).__name__}: {fault[:_LONGEST_FAULT]})"
        raise InputError(f"{path}: can't be read as {kind}: {printable(fault)}.") from error


def printable(text: str) -> str:
    """Return `text` with control characters escaped, so that a file's text is safe to print."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def import_extra(module: str, path: Path) -> ModuleType:
    """Import a module of the `mindspore` extra, or say that reading `path` needs that extra."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"{path}: reading it needs {module}, which comes with an extra: "
            'pip install "path/to/truestep[mindspore]"'
        ) from error
