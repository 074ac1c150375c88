"""Reading the parts of a loss from the calls that compute it.

The watch follows scalars alone: the reductions that make them, and the sums, products and casts
that combine them. It changes no result, and works without gradients and under `torch.compile`.
"""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from truestep.counting.parts import CONSTANT, OPAQUE, Factor, Part
from truestep.counting.rules import CLASS_LOSSES, count_class_targets

_OTHER_LOSSES = (
    *("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "kl_div", "ctc_loss"),
    *("binary_cross_entropy", "binary_cross_entropy_with_logits", "soft_margin_loss"),
    *("poisson_nll_loss", "gaussian_nll_loss", "margin_ranking_loss", "hinge_embedding_loss"),
    *("cosine_embedding_loss", "triplet_margin_loss", "triplet_margin_with_distance_loss"),
    *("multi_margin_loss", "multilabel_margin_loss", "multilabel_soft_margin_loss"),
)
_COPIES = (
    *("to", "float", "double", "half", "bfloat16", "type", "type_as", "clone", "contiguous"),
    *("reshape", "view", "squeeze", "unsqueeze", "flatten", "nan_to_num"),
)
_OPERATIONS = {
    **dict.fromkeys(("add", "add_", "__add__", "__radd__", "__iadd__"), "add"),
    **dict.fromkeys(("sub", "sub_", "subtract", "__sub__", "__isub__"), "subtract"),
    **dict.fromkeys(("rsub", "__rsub__"), "subtract from"),
    **dict.fromkeys(("mul", "mul_", "multiply", "__mul__", "__rmul__", "__imul__"), "multiply"),
    **dict.fromkeys(("div", "div_", "divide", "true_divide", "__truediv__"), "divide"),
    **dict.fromkeys(("true_divide_", "__itruediv__", "__idiv__"), "divide"),
    **dict.fromkeys(("neg", "neg_", "negative", "__neg__"), "negate"),
    **dict.fromkeys(("clamp", "clamp_", "clamp_min", "clamp_min_", "clip"), "clamp"),
    **dict.fromkeys(("sum", "nansum", "mean", "nanmean"), "reduce"),
    **dict.fromkeys(CLASS_LOSSES + _OTHER_LOSSES, "loss"),
    **dict.fromkeys(_COPIES, "copy"),
    "stack": "stack",
}
_IN_PLACE = {name for name in dir(Tensor) if name.endswith("_") and not name.startswith("_")}
_IN_PLACE |= {f"__i{name}__" for name in ("add", "sub", "mul", "div", "truediv", "pow")}
_IN_PLACE -= {"requires_grad_"}
_NEGATION = Factor(-1, False, -1)
_CLAMPED = "clamped"

on_scalar: ContextVar[Callable[[], None]] = ContextVar("on_scalar", default=lambda: None)
"""Called whenever a watch, in code that is not compiled, notes a scalar of floating point."""


class LossWatch(TorchFunctionMode):
    """Notes the parts of each scalar that is computed inside it."""

    def __init__(self) -> None:
        super().__init__()
        self._with_gradients = torch.is_grad_enabled()
        self._notes: list[tuple[Tensor, list[Part] | None]] = []
        self._by_id: dict[int, list[Part] | None] = {}
        self._indexed = 0

    def parts_of(self, terms: Mapping[str, Tensor]) -> dict[str, list[Part]]:
        return {name: self._parts(term) or [Part(OPAQUE, term)] for name, term in terms.items()}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        operation = _OPERATIONS.get(name)
        if name in _IN_PLACE:
            return self._in_place(operation, func, args, kwargs)
        result = func(*args, **kwargs)
        is_followed = operation and args and self._is_followed(operation, result, args[0])
        if is_followed and (parts := self._read(operation, name, result, args, kwargs)):
            self._note(result, parts)
        return result

    def _note(self, scalar: Tensor, parts: list[Part] | None) -> None:
        self._notes.append((scalar, parts))
        if not torch.compiler.is_compiling() and scalar.is_floating_point():
            on_scalar.get()()

    def _is_followed(self, operation: str, result: Any, first: Any) -> bool:
        if not isinstance(result, Tensor) or (result is first and operation == "copy"):
            return False
        is_small = _is_scalar(first[0]) if operation == "stack" else _is_scalar(result)
        # What is computed without gradients in a pass with them may be inside an autograd Function.
        return is_small and (torch.is_grad_enabled() or not self._with_gradients)

    def _in_place(self, operation: str | None, func: Any, args: Any, kwargs: Any) -> Any:
        """The parts are read first, while the operand still has its old value."""
        if args and isinstance(args[0], Tensor) and _is_scalar(args[0]):
            matters = operation == "clamp" or (operation and args[0].is_floating_point())
            is_followed = matters and self._is_followed("", args[0], None)
            parts = self._read(operation, "", None, args, kwargs) if is_followed else None
            if parts or self._noted(args[0]):
                self._note(args[0], parts)
        return func(*args, **kwargs)

    def _noted(self, value: Any) -> list[Part] | None:
        if not isinstance(value, Tensor):
            return None
        if torch.compiler.is_compiling():  # The compiler knows no ids.
            for tensor, parts in reversed(self._notes):
                if tensor is value:
                    return parts
            return None
        for tensor, parts in self._notes[self._indexed :]:
            self._by_id[id(tensor)] = parts
        self._indexed = len(self._notes)
        return self._by_id.get(id(value))

    def _parts(self, value: Any) -> list[Part] | None:
        parts = self._noted(value)
        return None if parts is None or parts[0].source == _CLAMPED else parts

    def _operand(self, value: Any) -> list[Part]:
        if not isinstance(value, Tensor):
            return [Part(CONSTANT, value)] if value != 0 else []
        return self._parts(value) or [Part(OPAQUE, _kept(value))]

    def _read(self, operation: Any, name: str, result: Any, args: Any, kwargs: Any) -> Any:
        first = args[0]
        if operation == "clamp":
            return [Part(_CLAMPED, first.detach() != 0)]
        if operation == "loss":
            return [_part_of_loss(name, result, args, kwargs)]
        if operation == "reduce":
            return self._reduced(name, result, first)
        if operation == "stack":
            return [part for scalar in first for part in self._operand(scalar)]
        if operation == "copy":
            is_float = result.is_floating_point() or self._parts(first) is None
            return self._noted(first) if is_float else None
        if operation == "negate":
            return _times(self._operand(first), _NEGATION)
        if len(args) != 2 or any(value is not None for value in kwargs.values()):
            return None
        return self._combined(operation, first, args[1])

    def _reduced(self, name: str, result: Tensor, reduced: Tensor) -> list[Part] | None:
        if parts := self._parts(reduced):  # Scalars that were stacked.
            stacked = reduced.numel()
            return _times(parts, Factor(stacked, True, stacked)) if "mean" in name else parts
        if not result.is_floating_point():
            return None
        if name == "nanmean":
            return [Part(name, _kept(result), (~reduced.isnan()).sum())]
        size = reduced.numel() if name == "mean" else None
        return [Part(name, _kept(result), size, tuple(reduced.shape))]

    def _combined(self, operation: str, first: Any, second: Any) -> list[Part] | None:
        if operation == "add":
            return self._operand(first) + self._operand(second)
        if operation == "subtract":
            return self._operand(first) + _times(self._operand(second), _NEGATION)
        if operation == "subtract from":
            return self._operand(second) + _times(self._operand(first), _NEGATION)
        if operation == "divide":
            return _times(self._operand(first), self._factor(second, divides=True))
        are_reduced = self._is_reduced(first), self._is_reduced(second)
        if are_reduced[1] or not isinstance(first, Tensor):
            first, second = second, first
        if isinstance(second, Tensor) and are_reduced[0] == are_reduced[1]:
            return None
        return _times(self._operand(first), self._factor(second, divides=False))

    def _is_reduced(self, value: Any) -> bool:
        return any(part.source not in (OPAQUE, CONSTANT) for part in self._parts(value) or ())

    def _factor(self, value: Any, *, divides: bool) -> Factor:
        if not isinstance(value, Tensor):
            return Factor(value, divides, value)
        noted, kept = self._noted(value), _kept(value)
        is_clamped = noted is not None and noted[0].source == _CLAMPED
        return Factor(kept, divides, kept * noted[0].base if is_clamped else kept)  # type: ignore[index]


def _is_scalar(value: Any) -> bool:
    """A tensor of shape (1,) is none, since it may be a batch of one."""
    return isinstance(value, Tensor) and value.ndim == 0


def _kept(scalar: Tensor) -> Tensor:
    """A copy, since the user's code may go on to write to the scalar itself."""
    is_half = scalar.dtype in (torch.float16, torch.bfloat16)
    return scalar.float() if is_half else scalar.clone()


def _times(parts: list[Part], factor: Factor) -> list[Part]:
    return [part.times(factor) for part in parts]


def _part_of_loss(name: str, result: Tensor, args: Any, kwargs: Any) -> Part:
    """One of `torch.nn.functional`'s losses, which hand their options on by name."""
    scores, reduction, weight = args[0], kwargs.get("reduction", "mean"), kwargs.get("weight")
    if reduction not in ("mean", "batchmean") or kwargs.get("size_average") is False:
        return Part(name, _kept(result), None, tuple(scores.shape))
    if name in CLASS_LOSSES:
        size = count_class_targets(args[1], weight, kwargs.get("ignore_index", -100))
    elif name == "ctc_loss":
        size = scores.shape[1] if scores.ndim == 3 else 1
    elif reduction == "batchmean":
        size = scores.shape[0] if scores.ndim else 1
    elif name in ("mse_loss", "l1_loss") and weight is not None:
        size = weight.detach().sum()
    else:
        return Part(name, _kept(result), scores.numel(), tuple(scores.shape))
    return Part(name, _kept(result), size)
