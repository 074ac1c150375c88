"""Encoding nested state as JSON and named tensors, and decoding it. Decoding runs no saved code."""

import base64
import functools
import io
import math
from collections import Counter, deque
from collections.abc import Callable, Mapping
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from safetensors.torch import save
from torch import Tensor

from truestep._support.private import is_sharded, local, sparse_indices, sparse_values
from truestep._support.quantised import SavedParts, is_quantised, plain_parts
from truestep._support.shards import Cut, cuts_of, first_holder
from truestep.errors import CheckpointError
from truestep.migrations.checkpoints import RETIRED_KINDS

TAG = "$"
_COLLECTIONS: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset}

_FROM_PARTS: dict[str, tuple[type, Callable[[Any], Any], Callable[[Any], Any]]] = {
    "complex number": (complex, lambda v: [v.real, v.imag], lambda parts: complex(*parts)),
    "range": (range, lambda v: [v.start, v.stop, v.step], lambda parts: range(*parts)),
    "bytearray": (bytearray, bytes, bytearray),
    "BytesIO": (io.BytesIO, io.BytesIO.getvalue, io.BytesIO),
    "device": (torch.device, str, torch.device),
    "namespace": (SimpleNamespace, vars, lambda parts: SimpleNamespace(**parts)),
}
"""For each tag: a type, a function that makes plain values of it, and that function's inverse."""

_COMPRESSED = {
    "csr": (torch.sparse_csr, Tensor.crow_indices, Tensor.col_indices),
    "bsr": (torch.sparse_bsr, Tensor.crow_indices, Tensor.col_indices),
    "csc": (torch.sparse_csc, Tensor.ccol_indices, Tensor.row_indices),
    "bsc": (torch.sparse_bsc, Tensor.ccol_indices, Tensor.row_indices),
}


class Encoder:
    """An encoder of nested state as JSON, which collects the tensors. Tied tensors are kept once.

    Attributes:
        tensors: The unsharded tensors, by their path in the state.
        shards: This rank's shard of each DTensor, by path.
        repeated: The keys of the shards that a lower rank holds too.
    """

    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.shards: dict[str, Tensor] = {}
        self.repeated: set[str] = set()
        self._keys: dict[Any, str] = {}

    def encode(self, value: Any, path: str) -> Any:
        """Return `value` in JSON's types. `path` names it in tensors' keys and in errors."""
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, float) and not math.isfinite(value):
            return {TAG: "float", "value": repr(value)}
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, Tensor):
            return self._encode_tensor(value.detach(), path)
        if isinstance(value, Mapping):
            return self._encode_mapping(value, path)
        if isinstance(value, list | tuple | set | frozenset | deque):
            items = [self.encode(item, f"{path}/{i}") for i, item in enumerate(value)]
            if isinstance(value, deque):
                return {TAG: "deque", "items": items, "maxlen": value.maxlen}
            kind = next((n for n, kind in _COLLECTIONS.items() if isinstance(value, kind)), None)
            return {TAG: kind, "items": items} if kind else items
        if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
            return {TAG: "array", "of": self.encode(torch.from_numpy(value.copy()), path)}
        if isinstance(value, bytes):
            return {TAG: "bytes", "value": base64.b64encode(value).decode()}
        if isinstance(value, torch.dtype):
            return {TAG: "dtype", "value": str(value).removeprefix("torch.")}
        if isinstance(value, PurePath):
            return str(value)
        for name, (exact_type, take_apart, _) in _FROM_PARTS.items():
            if type(value) is exact_type:
                return {TAG: name, "of": self.encode(take_apart(value), path)}
        raise _refusal(path, f"a {type(value).__name__}")

    def _encode_mapping(self, value: Mapping[Any, Any], path: str) -> Any:
        items = {key: self.encode(item, f"{path}/{key}".lstrip("/")) for key, item in value.items()}
        counter = isinstance(value, Counter)
        if not counter and all(isinstance(key, str) and key != TAG for key in items):
            return items
        # JSON would turn the keys into text, after which MultiStepLR never meets a milestone.
        pairs = [[self.encode(key, path), item] for key, item in items.items()]
        return {TAG: "counter" if counter else "dict", "items": pairs}

    def _encode_tensor(self, tensor: Any, path: str) -> Any:
        if is_sharded(tensor):
            return self._encode_shards(tensor, path)
        if is_quantised(tensor):
            facts = {"shape": list(tensor.shape), "dtype": self.encode(tensor.dtype, path)}
            return {TAG: "quantised", "of": self.encode(plain_parts(tensor), path)} | facts
        if tensor.is_nested or tensor.is_mkldnn or tensor.is_quantized:
            raise _refusal(path, "a nested, MKL-DNN or quantised tensor")
        if tensor.layout != torch.strided:
            return self._encode_sparse(tensor, path)
        if tensor.is_complex():
            return {TAG: "complex", "of": self._encode_tensor(torch.view_as_real(tensor), path)}
        if not _is_storable(tensor.dtype):
            raise _refusal(path, f"a tensor of {tensor.dtype}")
        identity = tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
        return {TAG: "tensor", "key": self._collect(self.tensors, tensor, path, identity)}

    def _encode_shards(self, tensor: Any, path: str) -> Any:
        if not tensor.ndim or any(placement.is_partial() for placement in tensor.placements):
            tensor, cuts = tensor.full_tensor(), []
            if not tensor.ndim:
                return self._encode_tensor(tensor, path)
        else:
            cuts = cuts_of(tensor)
        rank, shape = dist.get_rank(), list(tensor.shape)
        key = self._collect(self.shards, local(tensor), path, identity=None)
        if first_holder(rank, cuts) != rank:
            self.repeated.add(key)
        if cuts == [Cut(0, dist.get_world_size(), 1)]:
            return {TAG: "shards", "key": key, "shape": shape}
        return {TAG: "parts", "key": key, "shape": shape, "cuts": list(map(list, cuts))}

    def _encode_sparse(self, tensor: Tensor, path: str) -> Any:
        if tensor.is_sparse:
            layout, parts = "coo", [sparse_indices(tensor), sparse_values(tensor)]
        else:
            layout = str(tensor.layout).removeprefix("torch.sparse_")
            parts = [*(get(tensor) for get in _COMPRESSED[layout][1:]), tensor.values()]
        coalesced = tensor.is_sparse and tensor.is_coalesced()
        facts = {"layout": layout, "shape": list(tensor.shape), "coalesced": coalesced}
        return {TAG: "sparse parts", "of": self.encode(parts, path)} | facts

    def _collect(self, into: dict[str, Tensor], tensor: Tensor, key: str, identity: Any) -> str:
        """Add `tensor` to the dict `into` under `key`, made unique, and return the key used.

        If a tensor with the same `identity` (its memory and layout) was added before, that tensor's
        key is returned instead, so that tied weights are saved once. None matches nothing.
        """
        if identity in self._keys:
            return self._keys[identity]
        while key in self.tensors or key in self.shards:
            key += "'"
        into[key] = tensor
        if identity is not None:
            self._keys[identity] = key
        return key


@functools.cache
def _is_storable(dtype: torch.dtype) -> bool:
    try:
        save({"tensor": torch.empty(1, dtype=dtype, device="cpu")})
    except Exception:
        return False
    return True


def _refusal(path: str, what: str) -> CheckpointError:
    return CheckpointError(
        f"Can't save {path}, which is {what}. Checkpoints hold tensors, arrays, numbers, text and "
        "containers of them, and never pickle. Have its owner's state_dict or get_extra_state "
        "return those."
    )


def _sparse(node: dict[str, Any], parts: list[Tensor]) -> Tensor:
    """Build a sparse tensor from its saved parts. Kernels trust indices, so they are checked."""
    *indices, values = (part.clone() for part in parts)
    common = {"size": node["shape"], "check_invariants": True}
    if node["layout"] == "coo":
        return torch.sparse_coo_tensor(indices[0], values, is_coalesced=node["coalesced"], **common)
    layout = _COMPRESSED[node["layout"]][0]
    return torch.sparse_compressed_tensor(indices[0], indices[1], values, layout=layout, **common)


def decode(node: Any, tensor: Callable[[str], Tensor], shards: Callable[..., Any]) -> Any:
    """Return the state that `Encoder.encode` turned into `node`.

    Args:
        tensor: Returns the saved tensor with a given key.
        shards: Returns a sharded tensor, given its key, shape and cuts.
    """

    def walk(node: Any) -> Any:
        if isinstance(node, list):
            return [walk(item) for item in node]
        if not isinstance(node, dict):
            return node
        match node.get(TAG):
            case None:
                return {key: walk(item) for key, item in node.items()}
            case "tensor":
                return tensor(node["key"])
            case "shards" | "parts":
                return shards(node["key"], node["shape"], node.get("cuts"))
            case "dict":
                return dict(walk(node["items"]))
            case "counter":
                return Counter(dict(walk(node["items"])))
            case "deque":
                return deque(walk(node["items"]), node["maxlen"])
            case "float":
                return float(node["value"])
            case "array":
                return walk(node["of"]).numpy().copy()
            case "quantised":
                return SavedParts(node["shape"], walk(node["dtype"]), walk(node["of"]))
            case "sparse parts":
                return _sparse(node, walk(node["of"]))
            case kind if kind in _FROM_PARTS:
                return _FROM_PARTS[kind][2](walk(node["of"]))
            case "complex":
                return torch.view_as_complex(walk(node["of"]).clone())
            case "bytes":
                return base64.b64decode(node["value"])
            case "dtype" if isinstance(dtype := vars(torch).get(node["value"]), torch.dtype):
                return dtype
            case kind if kind in _COLLECTIONS:
                return _COLLECTIONS[kind](walk(node["items"]))
            case kind if kind in RETIRED_KINDS:
                return RETIRED_KINDS[kind](node, walk(node["of"]))
        raise CheckpointError(f"The checkpoint holds a value of the unknown kind {node[TAG]!r}.")

    return walk(node)
