"""Finds the means and sums ("parts") that a loss adds up, by watching the calls that compute it.

The watch follows scalars: the reductions that make them, and the sums, products and casts that
combine them. It changes no result, and works without gradients and under `torch.compile`.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from truestep._support.call_sites import call_site
from truestep._support.traces import forbid_in_traces
from truestep.counting.notes import Note, Notes, copy_of, times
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
    **dict.fromkeys(("any", "count_nonzero"), "count"),
    **dict.fromkeys(("__bool__", "__int__", "__float__", "item"), "check"),
    **dict.fromkeys(("sum", "nansum", "mean", "nanmean"), "reduce"),
    **dict.fromkeys(("dot", "inner", "matmul", "__matmul__"), "dot"),
    **dict.fromkeys(("stack", "cat"), "stack"),
    **dict.fromkeys(("zeros", "new_zeros", "zeros_like"), "zeros"),
    **dict.fromkeys(CLASS_LOSSES + _OTHER_LOSSES, "loss"),
    **dict.fromkeys(_COPIES, "copy"),
    **{name: name for name in ("where", "unique", "unbind", "__getitem__", "__setitem__")},
}
_ELEMENTWISE = ("add", "subtract", "subtract from", "multiply", "divide", "negate", "where")
_IN_PLACE = {name for name in dir(Tensor) if name.endswith("_") and not name.startswith("_")}
_IN_PLACE |= {f"__i{name}__" for name in ("add", "sub", "mul", "div", "truediv", "pow")}
_IN_PLACE = (_IN_PLACE | {"__setitem__"}) - {"requires_grad_"}


class LossWatch(TorchFunctionMode):
    """A function mode that records which means and sums each scalar inside it is computed from.

    That shows how many items a batch's loss averages over, and so the batch's weight in its step.
    """

    def __init__(self) -> None:
        super().__init__()
        self._notes = Notes()
        self._last_count: Tensor | None = None
        self._runs_of_checks: dict[int, int] = {}
        self._empty_checks: list[int] = []
        self._guard, self._is_after_unique = 0, False
        self._follows_tensors = False
        """Whether a tensor that is no scalar has a note. Until then, most calls need no look-up."""

    def parts_of(self, terms: Mapping[str, Tensor]) -> dict[str, list[Part]]:
        """Return, for each named loss term, the scaled means and sums that add up to it.

        A term of unknown origin is returned as a single `OPAQUE` summand.
        """
        by_name = {}
        for name, term in terms.items():
            parts = self._notes.of(term).parts or []
            parts = [Part(OPAQUE, term)] if all(p.source == CONSTANT for p in parts) else parts
            if self._empty_checks:
                parts = [part._replace(empty_checks=tuple(self._empty_checks)) for part in parts]
            by_name[name] = parts
        return by_name

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        operation = _OPERATIONS.get(name)
        if name in _IN_PLACE and args and isinstance(args[0], Tensor):
            return self._in_place(operation, func, args, kwargs)
        result = func(*args, **kwargs)
        if operation == "check":
            self._check()
        elif operation == "unique":
            self._is_after_unique = True
        elif operation == "unbind" and args:
            for scalar, each in zip(result, self._notes.of(args[0]).elements or (), strict=False):
                self._notes.set(scalar, each)
        elif operation and isinstance(result, Tensor) and self._is_followed():
            args = args or tuple(kwargs[key] for key in ("input", "target") if key in kwargs)
            if args and (note := self._read(operation, name, result, args, kwargs)) is not None:
                self._set(result, note)
        return result

    def _is_followed(self) -> bool:
        # What is computed without gradients in a pass with them may be inside an autograd Function.
        return torch.is_grad_enabled() or not self._notes.with_gradients

    def _set(self, tensor: Tensor, note: Note) -> None:
        self._follows_tensors = self._follows_tensors or tensor.ndim > 0
        if note.elements is not None and len(note.elements) == 1:
            note = Note(note.elements[0].parts, *note[1:])
        self._notes.set(tensor, note)

    def _in_place(self, operation: str | None, func: Any, args: Any, kwargs: Any) -> Any:
        """Run an in-place call, and update the record of which means and sums its target holds.

        The new record is worked out before the call, while the target still has its old value.
        """
        target, note = args[0], None
        if operation and (operation == "clamp" or target.is_floating_point()):
            note = self._read(operation, "", target, args, kwargs) if self._is_followed() else None
        if note is None and self._notes.find(target) is None:
            return func(*args, **kwargs)
        note, element_of = Note() if note is None else note, self._notes.of(target).element_of
        of_vector = element_of and self._with_element(element_of[0], element_of[1], note)
        result = func(*args, **kwargs)
        self._set(target, Note(note.parts, note.elements, element_of, *note[3:]))
        if element_of is not None:
            self._set(element_of[0], of_vector or Note())
        return result

    def _check(self) -> None:
        """Record whether the latest count was 0, when the user's code reads a tensor's value.

        That detects a branch such as `if mask.any():`. The user's read has already waited for the
        device, so this one costs no further wait.
        """
        count, self._last_count = self._last_count, None
        if count is not None:
            site = call_site()
            check = site + self._runs_of_checks.get(site, 0)
            self._runs_of_checks[site] = check - site + 1
            is_empty = self._notes.last_check_was_empty = not count
            self._guard = 0 if is_empty else check
            self._empty_checks += [check] if is_empty else []

    def _read(
        self, operation: str, name: str, result: Tensor, args: Any, kwargs: Any
    ) -> Note | None:
        """Return the record of how a call's result derives from means and sums, or else None."""
        notes, first = self._notes, args[0]
        if operation == "copy":
            if result is first or (result.ndim and first.ndim and not self._follows_tensors):
                return None
            note = notes.find(first)
            if note is None or (note.parts and not result.is_floating_point()):
                return None
            is_alias = name in ("view", "reshape", "squeeze", "unsqueeze", "flatten")
            element_of = note.element_of if is_alias else None
            return Note(note.parts, note.elements and list(note.elements), element_of, *note[3:])
        if operation == "stack":
            if result.numel() != len(first) or not all(each.numel() == 1 for each in first):
                return None
            are_scalars = not first[0].ndim or any(notes.is_reduced(each) for each in first)
            return Note(elements=[Note(notes.parts(s)) for s in first]) if are_scalars else None
        if operation == "zeros":
            return Note([]) if result.ndim == 1 and result.is_floating_point() else None
        if operation in ("__getitem__", "__setitem__"):
            return self._indexed(*args) if self._follows_tensors else None
        if self._follows_tensors and (operation in _ELEMENTWISE or operation == "dot"):
            lengths = [len(notes.of(value).elements or ()) for value in args]
            if any(lengths):
                return self._of_vector(operation, result, max(lengths), args, kwargs)
        if result.ndim and not self._holds_one_scalar(result, args):
            return self._of_tensor(operation, name, result, args, kwargs)
        return self._of_scalar(operation, name, result, args, kwargs)

    def _holds_one_scalar(self, result: Tensor, args: Any) -> bool:
        """Return whether a result of shape (1,) is a scalar, and not a batch of one sample.

        It is taken for a scalar if an operand comes from a known sum or mean.
        """
        if result.ndim != 1 or torch.compiler.is_compiling() or len(result) != 1:
            return False
        return any(self._notes.is_reduced(value) for value in args[:2])

    def _of_scalar(
        self, operation: str, name: str, result: Tensor, args: Any, kwargs: Any
    ) -> Note | None:
        if (operation == "count" or name == "sum") and not result.requires_grad:
            self._last_count = result
        if operation == "clamp" or (operation == "larger" and len(args) == 2):
            return Note(was_nonzero=args[0].detach() != 0)
        if operation == "loss":
            return Note([self._with_site(_part_of_loss(name, result, args, kwargs))])
        if operation == "reduce":
            parts = self._reduced(name, result, args[0])
        else:
            parts = self._notes.arithmetic(operation, args, kwargs)
        return None if parts is None else Note(parts)

    def _with_site(self, part: Part) -> Part:
        return Part(*part[:5], call_site(), self._guard, self._is_after_unique)

    def _reduced(self, name: str, result: Tensor, tensor: Tensor) -> list[Part] | None:
        """Return the summands that a sum or a mean over all of `tensor` gives, or None if unknown.

        That is one summand, unless `tensor` is a stack of scalars that have their own.
        """
        notes, size = self._notes, tensor.numel()
        note = notes.of(tensor)
        if note.parts or note.elements:
            parts = [part for scalar in notes.scalars(tensor, size) for part in notes.parts(scalar)]
            return times(parts, Factor(size, True, size)) if name in ("mean", "nanmean") else parts
        if not result.is_floating_point() or (note.parts == [] and torch.compiler.is_compiling()):
            return None  # Compiled code fills in a vector of zeros without showing it to the watch.
        if name == "nanmean":
            return [self._with_site(Part(name, copy_of(result), (~tensor.isnan()).sum()))]
        base = copy_of(result)
        factors: list[Factor] = []
        for value, divides, count, is_reduced in note.divisors:
            # A divisor of 0 leaves NaN in the graph, so the host must know to leave the part out.
            if isinstance(count, Tensor) and not count.requires_grad:
                forbid_in_traces("a count that the loss divides by before its sum")
                count = count.cpu()
            base, factors = base * value, [*factors, Factor(value, divides, count, is_reduced)]
        divided_by = size if name == "mean" else None
        return [self._with_site(Part(name, base, divided_by, tuple(tensor.shape), tuple(factors)))]

    def _of_tensor(
        self, operation: str, name: str, result: Tensor, args: Any, kwargs: Any
    ) -> Note | None:
        """Record a division of a tensor that comes before its sum, as in `(error / count).sum()`.

        A mean along the first dimension is such a division too. Returns the result's record with
        its divisors, or None if it has none.
        """
        notes, first, last = self._notes, args[0], args[-1]
        if operation == "divide" and len(args) == 2 and isinstance(first, Tensor):
            if type(last) is int or (isinstance(last, Tensor) and not last.ndim):
                return Note(divisors=(*notes.of(first).divisors, notes.factor(last, divides=True)))
        elif name == "mean" and result.numel() and _reduces_first_dimension(args, kwargs):
            count = first.numel() // result.numel()
            return Note(divisors=(*notes.of(first).divisors, Factor(count, True, count)))
        elif self._follows_tensors and operation in ("multiply", "negate", "where", "reduce"):
            divided = [notes.of(value).divisors for value in args if notes.of(value).divisors]
            # In `p * p.log()` of a mean `p`, the other operand depends on the whole batch too.
            is_alone = sum(isinstance(value, Tensor) and value.ndim > 0 for value in args) == 1
            if len(divided) == 1 and (is_alone or isinstance(divided[0][-1].value, Tensor)):
                return Note(divisors=divided[0])
        return None

    def _of_vector(
        self, operation: str, result: Tensor, length: int, args: Any, kwargs: Any
    ) -> Note | None:
        """Return the record for an operation on a vector of losses, as in `weights * losses`.

        The means and sums in each element are followed separately.
        """
        notes = self._notes
        if operation == "dot":
            if result.ndim or not all(value.ndim == 1 for value in args):
                return None
            product = args[0] * args[1]
            notes.set(product, self._of_vector("multiply", product, length, args, {}) or Note())
            return Note(self._reduced("sum", result, product))
        if result.numel() != length:
            return None
        operands = zip(*[notes.scalars(value, length) for value in args], strict=True)
        return Note(elements=[Note(notes.arithmetic(operation, each, kwargs)) for each in operands])

    def _indexed(self, vector: Tensor, index: Any, *written: Any) -> Note | None:
        """Return the record of `losses[i]`, or that of `losses` after `losses[i] = scalar`.

        Returns None unless the vector is known to hold scalar losses or zeros.
        """
        note = self._notes.of(vector)
        is_zeros = note.parts == [] and not torch.compiler.is_compiling()
        if type(index) is not int or vector.ndim != 1 or not (is_zeros or note.elements):
            return None
        if not written:
            parts = note.elements[index].parts if note.elements else []
            return Note(parts, element_of=(vector, index))
        return self._with_element(vector, index, Note(self._notes.parts(written[0])))

    def _with_element(self, vector: Tensor, index: int, element: Note) -> Note | None:
        """Return the record of a vector of losses, with `element` as the record at `index`."""
        note = self._notes.of(vector)
        is_of_loss = any(part.source != CONSTANT for part in element.parts or ())
        if note.elements is None and not (note.parts == [] and is_of_loss):
            return None
        elements = note.elements or [Note([])] * len(vector)
        elements[index] = element
        return Note(elements=elements)


def _reduces_first_dimension(args: Any, kwargs: Any) -> bool:
    dims = args[1] if len(args) > 1 else kwargs.get("dim", kwargs.get("axis"))
    dims = dims if isinstance(dims, tuple | list) else (dims,)
    return 0 in dims or -args[0].ndim in dims


def _part_of_loss(name: str, result: Tensor, args: Any, kwargs: Any) -> Part:
    """Describe the result of a loss in `torch.nn.functional`, with the count that it divided by.

    Those functions pass their options to a function mode by name, so `kwargs` has them.
    """
    scores, reduction, weight = args[0], kwargs.get("reduction", "mean"), kwargs.get("weight")
    if reduction not in ("mean", "batchmean") or kwargs.get("size_average") is False:
        return Part(name, copy_of(result), None, tuple(scores.shape))
    if name in CLASS_LOSSES:
        size = count_class_targets(args[1], weight, kwargs.get("ignore_index", -100))
    elif name == "ctc_loss":
        size = scores.shape[1] if scores.ndim == 3 else 1
    elif reduction == "batchmean":
        size = scores.shape[0] if scores.ndim else 1
    elif name in ("mse_loss", "l1_loss") and weight is not None:
        size = weight.detach().sum()
    else:
        return Part(name, copy_of(result), scores.numel(), tuple(scores.shape))
    return Part(name, copy_of(result), size)
