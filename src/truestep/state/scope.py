"""Which objects and which code belong to the user, and so are searched for state."""

import dis
import functools
import io
import logging
import site
import sys
import types
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, Sampler

_INSTALLED = (
    *site.getsitepackages(),
    site.getusersitepackages(),
    str(Path(dis.__file__).parent),
    "<frozen",
)
_DATA = (DataLoader, Dataset, Sampler)
_NEVER_SEARCHED = (*_DATA, io.IOBase, logging.Filterer)
_SERVICES = {
    *("truestep", "threading", "multiprocessing", "tqdm", "rich"),
    *("tensorboard", "tensorboardX", "wandb", "mlflow"),
}


def package_of(value: Any) -> str:
    """Return the name of the top-level package that defines a class or a function."""
    return str(getattr(value, "__module__", "")).partition(".")[0]


def is_users_file(file: str | None) -> bool:
    return not (file or "").startswith(_INSTALLED)


def is_users_module(module: Any) -> bool:
    """Return whether a Python module is the user's script, a notebook, or not an installed file."""
    name, file = getattr(module, "__name__", ""), getattr(module, "__file__", None)
    if name.partition(".")[0] in _SERVICES or name in sys.stdlib_module_names:
        return False
    return name == "__main__" or (file is not None and is_users_file(file))


def is_users_class(kind: type) -> bool:
    # A test runner or `exec` may define classes in a module that it does not register.
    module = sys.modules.get(kind.__module__)
    return module is None or is_users_module(module)


def is_service(value: Any) -> bool:
    """Return whether a value is a trainer, callback, loader, logger, progress bar or the like.

    Such an object is not searched for state, and is not saved in a checkpoint.
    """
    if isinstance(value, nn.Module):
        return False
    kinds = type(value).__mro__
    return isinstance(value, _NEVER_SEARCHED) or any(package_of(k) in _SERVICES for k in kinds)


def changes_during_training(service: Any) -> bool:
    """Return whether a service is a trainer, a callback, data, or of a class of the user's."""
    modules = (kind.__module__ for kind in type(service).__mro__)
    is_ours = any(
        name.startswith(("truestep.training.", "truestep.callbacks.")) for name in modules
    )
    return is_ours or isinstance(service, _DATA) or is_users_class(type(service))


def holds_tensors(value: Any) -> bool:
    attributes = getattr(value, "__dict__", {}).values()
    return any(isinstance(each, Tensor | nn.Module) for each in attributes)


@functools.lru_cache(4096)
def names_in(code: types.CodeType) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return the names of globals and of attributes that a function, or one inside it, uses."""
    instructions = list(dis.get_instructions(code))
    names = [i.argval for i in instructions if i.opname.endswith("_GLOBAL")]
    attributes = [i.argval for i in instructions if i.opname.endswith(("_ATTR", "_METHOD"))]
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            names += names_in(inner)[0]
            attributes += names_in(inner)[1]
    return tuple(dict.fromkeys(names)), tuple(dict.fromkeys(attributes))
