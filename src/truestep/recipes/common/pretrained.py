"""Loading the weights that `pretrained=PATH` names."""

import re
from pathlib import Path

from torch import nn

import truestep as ts
from truestep.errors import InputError
from truestep.recipes.common.files import RunFiles

STEM_POOL = "stem_pool.txt"
"""A run keeps this file if its pretrained weights need MindSpore's padding in the stem's pool."""


def apply_pretrained(network: nn.Module, path: Path, files: RunFiles, *, load: bool) -> None:
    """Load weights from a file or run folder into `network`, except a head of another size.

    MindSpore's weights also need other padding in the stem's max-pool, which no `state_dict` holds.
    `load=False` applies only that padding, for a network that a checkpoint will fill. `path` then
    need not exist.
    """
    if load:
        path = path.expanduser()
        if path.is_absolute() and not path.exists():
            raise InputError(f"{path}: no such file or folder. Check pretrained=PATH.")
        try:
            pool = ts.load_weights(network, path, new_head=True).stem_pool
        except InputError as error:
            raise without_advice_on_strict(error) from None
        if pool or (path / "files" / STEM_POOL).exists():
            files.keep_lines(STEM_POOL, ["MaxPool2d(3, 2, padding=0, ceil_mode=True)"])
    if files.has(STEM_POOL):
        ts.interop.use_same_stem_pool(network)


def without_advice_on_strict(error: InputError) -> InputError:
    """Return an error of `ts.load_weights` without its advice to pass `strict=False`.

    The command line has no key for that argument.
    """
    return InputError(re.sub(r",? or pass strict=False.*", ".", str(error)))
