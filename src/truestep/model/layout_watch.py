"""Checks, from a pass in contiguous NCHW, whether channels-last would change the result."""

import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from truestep._support import private
from truestep._support.tree import map_tensors, tensors_in
from truestep.devices.memory import is_out_of_memory
from truestep.state.walker import is_plain_tensor

_CONVOLUTIONS = ("conv2d", "conv_transpose2d")
_VIEW_OR_COPY = ("reshape", "reshape_as", "flatten", "ravel", "contiguous")
_READ_MEMORY = ("stride", "as_strided", "as_strided_", "data_ptr", "untyped_storage", "resize_")
_GIVE_USUAL_FORMAT = (
    *("linear", "matmul", "__matmul__", "bmm", "baddbmm", "einsum", "layer_norm", "softmax"),
    *("log_softmax", "scaled_dot_product_attention", "multi_head_attention_forward"),
)


class _Shadow(NamedTuple):
    """The strides and the storage that a tensor would have if the pass ran in channels-last.

    Attributes:
        meta: A `meta` tensor with those strides.
        memory: An id of the tensor's actual storage, and an id of the storage that it would have in
            channels-last. A view has the id of its base.
    """

    meta: Tensor
    memory: tuple[int, int]


class LayoutWatch(TorchFunctionMode):
    """A function mode that tracks the strides that each activation would have in channels-last.

    It doesn't change the pass. `flatten`, `reshape` and `contiguous` may return a view in one
    format and a copy in the other. So if the network writes to the result and then reads the
    original, or the reverse, the two formats give different values.

    Attributes:
        objection: Why channels-last can't be used, or None if the pass has shown no reason.
    """

    def __init__(self, weights: Iterable[Tensor]) -> None:
        super().__init__()
        self.objection: str | None = None
        self._shadows: Any = WeakTensorKeyDictionary()
        self._numbers = itertools.count()
        self._memories: set[tuple[int, int]] = set()
        self._outdated: set[tuple[int, int]] = set()
        self._weights = {self._follow(weight) for weight in weights}
        self._inputs: set[tuple[int, int] | None] = set()

    def follow_input(self, images: Tensor) -> None:
        """Start tracking a batch of images that the network is called with.

        In channels-last the network would get a copy, so a write to it would not reach the batch.
        """
        if images not in self._shadows:
            with private.without_function_modes():
                self._inputs.add(self._follow(images))

    def _follow(
        self, tensor: Tensor, order: Iterable[int] = (0, 2, 3, 1)
    ) -> tuple[int, int] | None:
        """Track a tensor whose dimensions would be stored in `order`, and return its storage ids.

        Returns None, and tracks nothing, if that order would not change the tensor's strides.
        """
        if not is_plain_tensor(tensor) or tensor.is_inference():
            return None
        meta = torch.empty_permuted(tensor.shape, tuple(order), device="meta")
        steps = zip(tensor.shape, tensor.stride(), meta.stride(), strict=True)
        if all(size == 1 or now == then for size, now, then in steps):
            return None
        return self._note(tensor, meta, (next(self._numbers), next(self._numbers)))

    def _note(self, tensor: Tensor, meta: Tensor, memory: tuple[int, int]) -> tuple[int, int]:
        self._shadows[tensor] = _Shadow(meta, memory)
        self._memories.add(memory)
        return memory

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if self.objection is not None:
            return func(*args, **kwargs)
        followed = [t for t in tensors_in((args, kwargs)) if t in self._shadows]
        with private.without_function_modes():
            versions = private.versions(followed)
        result = func(*args, **kwargs)
        with private.without_function_modes():
            if name in _VIEW_OR_COPY and followed and result is followed[0]:
                result = result.view_as(result)  # In channels-last it might be another tensor.
            if name in _CONVOLUTIONS and result.ndim == 4:
                self._follow(result)
            if followed:
                self._check(func, name, followed, versions, kwargs, result)
            if followed and name not in _CONVOLUTIONS:
                self._follow_result(func, name, followed, args, kwargs, result)
        return result

    def _check(
        self,
        func: Any,
        name: str,
        followed: list[Tensor],
        versions: list[int],
        kwargs: Any,
        result: Any,
    ) -> None:
        """Set `objection` if a call on tracked tensors would act differently in channels-last.

        A write makes each tensor outdated that shares the written storage in only one of the two
        formats. Reading an outdated tensor is an objection.
        """
        memories = [self._shadows[tensor].memory for tensor in followed]
        namespace = private.operator_namespace(func)
        if name in _READ_MEMORY or namespace not in ("aten", "torchvision"):
            self.objection = f"the network calls {name}, which depends on the order in memory"
        elif kwargs.get("generator") is not None:
            self.objection = "a generator of the network's would fill a tensor in another order"
        elif tensors_in(result) and not self._outdated.isdisjoint(memories):
            self.objection = _WRITE_IS_LOST
        for memory, now, then in zip(memories, private.versions(followed), versions, strict=True):
            if now != then:
                twins = (m for m in self._memories if (m[0] == memory[0]) != (m[1] == memory[1]))
                self._outdated.update(twins)
                if memory in self._inputs or not self._outdated.isdisjoint(self._weights):
                    self.objection = _WRITE_IS_LOST
                break

    def _follow_result(
        self, func: Any, name: str, followed: list[Tensor], args: Any, kwargs: Any, result: Any
    ) -> None:
        """Record the strides that a call's results would have if its inputs were channels-last.

        For a view, the call is repeated on a `meta` tensor. Other results are taken to have their
        input's order of dimensions, except those of operations that always give contiguous ones.
        """
        first, results = followed[0], list(filter(is_plain_tensor, tensors_in(result)))
        shadow = self._shadows[first]
        are_views = [_is_view(each, first) and each is not first for each in results]
        if args and first is args[0] and (name in _VIEW_OR_COPY or any(are_views)):
            on_meta = map_tensors(
                lambda t: torch.empty(t.shape, dtype=t.dtype, device="meta") if t.ndim else t,
                args[1:],
            )
            try:
                metas = tensors_in(func(shadow.meta, *on_meta, **kwargs))
            except RuntimeError as error:
                if is_out_of_memory(error):
                    raise
                self.objection = f"the network calls {name} on what would have other strides"
                return
            for each, meta in zip(results, metas, strict=False):
                shared = _is_view(each, first), _is_view(meta, shadow.meta)
                now, then = (
                    n if s else next(self._numbers)
                    for n, s in zip(shadow.memory, shared, strict=True)
                )
                self._note(each, meta, (now, then))
        elif name not in _GIVE_USUAL_FORMAT:
            for each in (each for each in results if each not in self._shadows):
                if like := next((self._shadows[t] for t in followed if t.ndim == each.ndim), None):
                    self._follow(each, sorted(range(each.ndim), key=lambda d: -like.meta.stride(d)))


_WRITE_IS_LOST = "the network writes through a reshaped tensor, which would then be a copy"


def _is_view(tensor: Tensor, of: Tensor) -> bool:
    return tensor.untyped_storage() is of.untyped_storage()
