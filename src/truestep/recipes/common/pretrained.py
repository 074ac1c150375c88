"""`pretrained=PATH`, and the one thing it can change in a network beside the weights."""

import re
from pathlib import Path

from torch import nn

import truestep as ts
from truestep.errors import InputError
from truestep.recipes.common.files import RunFiles

STEM_POOL = "stem_pool.txt"
"""Kept by a run whose first weights need MindSpore's padding in the stem's max-pool."""


def apply_pretrained(network: nn.Module, path: Path, files: RunFiles, *, load: bool) -> None:
    """Fill `network` from a file or a run, but for a head of another size.

    With `load=False`, when a checkpoint will fill it, `path` is not read and need not exist. The
    network only gets the padding that those weights gave it, which no `state_dict` holds.
    """
    if load:
        path = path.expanduser()
        try:
            pool = ts.load_weights(network, path, new_head=True).stem_pool
        except InputError as error:
            raise without_advice_on_strict(error) from None
        if pool or (path / "files" / STEM_POOL).exists():
            files.keep_lines(STEM_POOL, ["MaxPool2d(3, 2, padding=0, ceil_mode=True)"])
    if files.has(STEM_POOL):
        ts.interop.use_same_stem_pool(network)


def without_advice_on_strict(error: InputError) -> InputError:
    """An error of `ts.load_weights` for a command, which has no key for `strict=False`."""
    return InputError(re.sub(r",? or pass strict=False.*", ".", str(error)))
