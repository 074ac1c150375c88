"""Readers that turn each kind of weight file into a flat mapping of names to tensors."""

import json
import pickle
import re
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
import safetensors
import torch

from truestep.errors import InputError
from truestep.interop.faults import DamagedFileError, reading
from truestep.interop.mindspore_ckpt import read_ckpt
from truestep.interop.numpy_pickle import read_numpy_pickle

# Where training scripts put the weights, and their average, in a larger checkpoint.
_WEIGHT_KEYS = ("state_dict", "model_state_dict", "model", "network", "net", "module")
_EMA_KEYS = ("state_dict_ema", "ema_state_dict", "model_ema", "ema")
EMA_PREFIX = "ema."


@dataclass
class WeightFile:
    """The content of a weight file, in a form that is the same for every format.

    Attributes:
        entries: The file's tensors and other values, by name. The names of an EMA of the weights
            start with `ema.`.
        metadata: The text metadata of a safetensors file.
        frozen: The hash of each frozen weight that a `trainable_only` checkpoint omits, by name. It
            shows whether the network has the same frozen weights.
        reshaped: The names of the buffers that were resized, or first set, during the run that
            wrote the checkpoint. They may have any shape.
    """

    format: Literal["truestep", "safetensors", "PyTorch", "MindSpore", "Paddle"]
    entries: Mapping[str, Any]
    metadata: dict[str, str] = field(default_factory=dict)
    frozen: dict[str, str] = field(default_factory=dict)
    reshaped: list[str] = field(default_factory=list)


def read_weight_file(path: Path) -> WeightFile:
    """Read a single weight file, whose format is told from its suffix and first bytes."""
    if path.suffix == ".safetensors":
        return _read_safetensors(path)
    if path.name.endswith(".safetensors.index.json"):
        return _read_index(path)
    if path.suffix == ".pdparams":
        return _read_pdparams(path)
    with reading(path, "weights"), path.open("rb") as file:
        is_pytorch = file.read(2).startswith((b"PK", pickle.PROTO))
    if is_pytorch:  # Lightning's files end in .ckpt too
        return _read_pytorch(path)
    if path.suffix == ".ckpt":
        return WeightFile("MindSpore", read_ckpt(path))
    raise InputError(
        f"{path}: not a weight file. Give a truestep run or checkpoint folder, a file from "
        "torch.save, or one that ends in .safetensors, .ckpt (MindSpore) or .pdparams (Paddle)."
    )


def read_pretrained_folder(folder: Path) -> WeightFile | None:
    """Read a folder from Hugging Face's `save_pretrained`. Return None for any other folder."""
    paths = (folder / name for name in ("model.safetensors", "model.safetensors.index.json"))
    return next((read_weight_file(path) for path in paths if path.is_file()), None)


def _read_index(path: Path) -> WeightFile:
    """Read the safetensors files that a `.safetensors.index.json` file lists, as one file."""
    faults = ValueError, KeyError, TypeError, AttributeError, RecursionError
    with reading(path, "an index of safetensors", *faults):
        places = json.loads(path.read_bytes())["weight_map"]
        paths = {name: path.with_name(name) for name in places.values()}
    files = {name: _read_safetensors(part).entries for name, part in paths.items()}
    for key, name in places.items():
        if key not in files[name]:
            raise InputError(f"{path} puts {key!r} in {name}, which lacks it.")
    return WeightFile("safetensors", {key: files[name][key] for key, name in places.items()})


def _read_safetensors(path: Path) -> WeightFile:
    with (
        reading(path, "safetensors", safetensors.SafetensorError),
        safetensors.safe_open(path, "pt") as file,
    ):
        entries = {name: file.get_tensor(name) for name in file.offset_keys()}
        return WeightFile("safetensors", entries, file.metadata() or {})


def _read_pytorch(path: Path) -> WeightFile:
    # Unpickling damaged bytes can raise any kind of exception.
    with reading(path, "a PyTorch file", Exception):
        try:
            content = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        except pickle.UnpicklingError as error:
            named = re.search(r"GLOBAL (\S+)", str(error))
            raise DamagedFileError(
                f"it refers to {named[1]}, and loading that could run code. Save the network's "
                "state_dict() alone"
                if named
                else "it is damaged, or holds more than tensors and plain containers"
            ) from error
        return WeightFile("PyTorch", _unnest(content))


def _read_pdparams(path: Path) -> WeightFile:
    content = read_numpy_pickle(path)
    with reading(path, "Paddle weights", TypeError, ValueError):
        entries = {name: _from_paddle(value) for name, value in _unnest(content).items()}
    return WeightFile("Paddle", entries)


def _from_paddle(value: Any) -> Any:
    """Convert a Paddle array to a tensor. Paddle stores bfloat16 as uint16."""
    if isinstance(value, tuple) and len(value) == 2:  # (internal name, array), in a nested dict
        value = value[1]
    if not isinstance(value, np.ndarray):
        return value
    tensor = torch.from_numpy(value)
    return tensor.view(torch.bfloat16) if tensor.dtype == torch.uint16 else tensor


def _unnest(content: Any) -> dict[str, Any]:
    """Return a flat mapping of names to values, from a `state_dict` or a larger checkpoint.

    A checkpoint's weights are found under a key such as "state_dict" or "model". The names of its
    EMA weights get the prefix `ema.`.
    """
    if not isinstance(content, Mapping):
        raise DamagedFileError(f"it holds a {type(content).__name__}, not a dict of named weights")
    entries = {name: value for name, value in content.items() if isinstance(name, str)}
    for keys, prefix in ((_WEIGHT_KEYS, ""), (_EMA_KEYS, EMA_PREFIX)):
        if key := next((key for key in keys if isinstance(entries.get(key), Mapping)), None):
            inner = entries.pop(key)
            if not prefix:
                # The other top-level entries are not weights, even if they are tensors. Only their
                # names are kept, for the report.
                entries = {k: v if k in _EMA_KEYS else None for k, v in entries.items()}
            entries |= {prefix + k: v for k, v in inner.items() if isinstance(k, str)}
    return entries
