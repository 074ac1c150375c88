"""Reading the parts of a loss from the calls that compute it.

The watch follows scalars: the reductions that make them, and the sums, products and casts that
combine them. It changes no result, and works without gradients and under `torch.compile`.
"""

import weakref
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from truestep._support import private
from truestep._support.call_sites import call_site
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
    **dict.fromkeys(("max", "maximum"), "larger"),
    **dict.fromkeys(("any", "count_nonzero"), "tally"),
    **dict.fromkeys(("__bool__", "__int__", "__float__", "item"), "check"),
    **dict.fromkeys(("sum", "nansum", "mean", "nanmean"), "reduce"),
    **dict.fromkeys(CLASS_LOSSES + _OTHER_LOSSES, "loss"),
    **dict.fromkeys(_COPIES, "copy"),
    "stack": "stack",
    "where": "where",
}
_IN_PLACE = {name for name in dir(Tensor) if name.endswith("_") and not name.startswith("_")}
_IN_PLACE |= {f"__i{name}__" for name in ("add", "sub", "mul", "div", "truediv", "pow")}
_IN_PLACE = (_IN_PLACE | {"__setitem__"}) - {"requires_grad_"}
_NEGATION = Factor(-1, False, -1)
_CLAMPED, _DIVIDED = "clamped", "divided"
"""The sources of a count that was clamped, and of a whole tensor that was divided by a scalar."""

on_scalar: ContextVar[Callable[[], None]] = ContextVar("on_scalar", default=lambda: None)
"""Called whenever a watch, in code that is not compiled, notes a scalar of floating point."""


class LossWatch(TorchFunctionMode):
    """Notes the parts of each scalar that is computed inside it."""

    def __init__(self) -> None:
        super().__init__()
        self._with_gradients = torch.is_grad_enabled()
        self._notes: list[tuple[Tensor, list[Part] | None]] = []
        self._by_id: dict[int, tuple[weakref.ref[Tensor], int, list[Part] | None]] = {}
        self._guard = 0
        self._tally: Tensor | None = None
        self._empty_checks: list[int] = []
        self._was_empty = self._has_divided = False

    def parts_of(self, terms: Mapping[str, Tensor]) -> dict[str, list[Part]]:
        parts = {}
        for name, term in terms.items():
            own = self._parts(term) or []
            own = [Part(OPAQUE, term)] if all(part.source == CONSTANT for part in own) else own
            if self._empty_checks:
                own = [part._replace(empty_checks=tuple(self._empty_checks)) for part in own]
            parts[name] = own
        return parts

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        operation = _OPERATIONS.get(name)
        if name in _IN_PLACE:
            return self._in_place(operation, func, args, kwargs)
        result = func(*args, **kwargs)
        if operation == "check":
            self._check()
        elif operation and isinstance(result, Tensor) and self._is_followed():
            args = args or tuple(kwargs[key] for key in ("input", "target") if key in kwargs)
            if args and (parts := self._parts_of_call(operation, name, result, args, kwargs)):
                self._note(result, parts)
        return result

    def _parts_of_call(
        self, operation: str, name: str, result: Tensor, args: Any, kwargs: Any
    ) -> list[Part] | None:
        is_tally = operation == "tally" or name == "sum"
        if is_tally and result.ndim == 0 and not result.requires_grad:
            self._tally = result
        if result is args[0] and operation == "copy":
            return None
        if _is_scalar(args[0][0]) if operation == "stack" else self._is_one_value(result, args):
            return self._read(operation, name, result, args, kwargs)
        return self._divided(operation, args)

    def _check(self) -> None:
        """The user's code has read a value, so reading the latest tally adds no wait."""
        tally, self._tally = self._tally, None
        if tally is not None:
            self._was_empty = not tally
            self._guard = 0 if self._was_empty else call_site()
            self._empty_checks += [call_site()] if self._was_empty else []

    def _is_one_value(self, result: Tensor, args: Any) -> bool:
        """A tensor of shape (1,) may be a batch of one, unless it is made from a known scalar."""
        if result.ndim == 1 and not torch.compiler.is_compiling() and len(result) == 1:
            return any(self._is_reduced(value) for value in args[:2])
        return result.ndim == 0

    def _divided(self, operation: str, args: Any) -> list[Part] | None:
        """For `error / mask.sum()` and what is proportional to it: the divisor."""
        if operation == "divide" and _is_scalar(args[-1]):
            self._has_divided = True
            return [Part(_DIVIDED, None, factors=(self._factor(args[-1], divides=True),))]
        if not self._has_divided or operation not in ("multiply", "copy", "negate", "where"):
            return None
        noted = [self._noted(value) for value in args]
        divided = [parts for parts in noted if parts and parts[0].source == _DIVIDED]
        return divided[0] if len(divided) == 1 else None

    def _note(self, tensor: Tensor, parts: list[Part] | None) -> None:
        if torch.compiler.is_compiling():  # The compiler knows no ids.
            self._notes.append((tensor, parts))
            return
        self._by_id[id(tensor)] = weakref.ref(tensor), _version(tensor), parts
        if tensor.is_floating_point() and not tensor.ndim:
            on_scalar.get()()

    def _is_followed(self) -> bool:
        # What is computed without gradients in a pass with them may be inside an autograd Function.
        return torch.is_grad_enabled() or not self._with_gradients

    def _in_place(self, operation: str | None, func: Any, args: Any, kwargs: Any) -> Any:
        """The parts are read first, while the operand still has its old value."""
        if args and isinstance(target := args[0], Tensor):
            parts, matters = None, operation == "clamp" or target.is_floating_point()
            if operation and matters and self._is_followed():
                if self._is_one_value(target, args):
                    parts = self._read(operation, "", None, args, kwargs)
                else:
                    parts = self._divided(operation, args)
            if parts or self._noted(target):
                result = func(*args, **kwargs)
                self._note(target, parts)
                return result
        return func(*args, **kwargs)

    def _noted(self, value: Any) -> list[Part] | None:
        if not isinstance(value, Tensor):
            return None
        for tensor, parts in reversed(self._notes):
            if tensor is value:
                return parts
        if torch.compiler.is_compiling() or id(value) not in self._by_id:
            return None
        reference, version, parts = self._by_id[id(value)]
        return parts if reference() is value and _version(value) == version else None

    def _parts(self, value: Any) -> list[Part] | None:
        parts = self._noted(value)
        return None if parts is None or parts[0].source in (_CLAMPED, _DIVIDED) else parts

    def _operand(self, value: Any) -> list[Part]:
        if not isinstance(value, Tensor):
            return [Part(CONSTANT, value)] if value != 0 else []
        if parts := self._parts(value):
            return parts
        is_constant = self._with_gradients and not value.requires_grad
        return [Part(CONSTANT if is_constant else OPAQUE, _kept(value))]

    def _read(self, operation: Any, name: str, result: Any, args: Any, kwargs: Any) -> Any:
        first = args[0]
        if operation == "clamp" or (operation == "larger" and len(args) == 2):
            return [Part(_CLAMPED, first.detach() != 0)]
        if operation == "loss":
            return [self._placed(_part_of_loss(name, result, args, kwargs))]
        if operation == "reduce":
            return self._reduced(name, result, first)
        if operation == "stack":
            return [part for scalar in first for part in self._operand(scalar)]
        if operation == "copy":
            is_float = result.is_floating_point() or self._parts(first) is None
            return self._noted(first) if is_float else None
        if operation == "negate":
            return _times(self._operand(first), _NEGATION)
        if kwargs.get("alpha", 1) != 1 and operation == "add":
            scaled = self._factor(kwargs["alpha"], divides=False)
            return self._operand(first) + _times(self._operand(args[1]), scaled)
        is_arithmetic = operation not in ("larger", "tally", "where")
        if (
            not is_arithmetic
            or len(args) != 2
            or any(value is not None for value in kwargs.values())
        ):
            return None
        return self._combined(operation, first, args[1])

    def _placed(self, part: Part) -> Part:
        return Part(*part[:5], call_site(), self._guard)

    def _reduced(self, name: str, result: Tensor, reduced: Tensor) -> list[Part] | None:
        if parts := self._parts(reduced):  # Scalars that were stacked.
            stacked = reduced.numel()
            return _times(parts, Factor(stacked, True, stacked)) if "mean" in name else parts
        if not result.is_floating_point():
            return None
        if name == "nanmean":
            return [self._placed(Part(name, _kept(result), (~reduced.isnan()).sum()))]
        size, base = reduced.numel() if name == "mean" else None, _kept(result)
        factors: tuple[Factor, ...] = ()
        if (noted := self._noted(reduced)) and noted[0].source == _DIVIDED:
            # A divisor of 0 leaves NaN in the graph, so the host must know to leave the part out.
            (factor,) = noted[0].factors
            count = factor.count if factor.count.requires_grad else factor.count.cpu()
            factors, base = (factor._replace(count=count),), base * factor.value
        return [self._placed(Part(name, base, size, tuple(reduced.shape), factors))]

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
            is_clamped = divides and value == 1 and self._was_empty  # As by `max(count, 1)`
            return Factor(value, divides, 0 if is_clamped else value)
        noted, kept = self._noted(value), _kept(value)
        is_clamped = noted is not None and noted[0].source == _CLAMPED
        count = kept * noted[0].base if is_clamped else kept  # type: ignore[index]
        return Factor(kept, divides, count, self._is_reduced(value) and not value.requires_grad)


def _version(tensor: Tensor) -> int:
    """It shows a write through a view, after which the noted parts are no longer the tensor's."""
    return 0 if tensor.is_inference() else private.version(tensor)


def _is_scalar(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim == 0


def _kept(scalar: Tensor) -> Tensor:
    """A copy, since the user's code may go on to write to the scalar itself."""
    is_half = scalar.dtype in (torch.float16, torch.bfloat16)
    kept = scalar.float() if is_half else scalar.clone()
    return kept.reshape(()) if kept.ndim else kept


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
