"""The torch function mode that casts each operation's operands.

truestep makes the casts itself, so that a level means the same on every device. Autocast's state
only says which rules apply where. That state is used because activation checkpointing restores it
for the recomputation, `torch.compile` guards on it, and networks switch autocast off around the
parts that need fp32.

    autocast off             nothing is cast to half: black-listed modules, and the backward pass
    autocast on              the level's rules
    autocast on, with cache  white-listed modules (autocast's cache is unused, so its flag is free)
"""

import enum
import functools
import math
import types
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from truestep._support import private
from truestep._support.floats import CASTABLE, HALVES, floats_in, map_floats, to_fp32
from truestep._support.function_modes import BACKWARD, without_dispatch
from truestep.precision import operations


class Rule(enum.Enum):
    """How an operation's operands are cast."""

    HALF = "every operand in half"
    FP32 = "every operand in fp32"
    FIRST = "the other operands follow the first"
    WIDEST = "operands that differ are promoted"
    HALF_PARAMETERS = "parameters follow a half operand"
    HALF_RESULT = "the result is cast, which is smaller than the table it is read from"
    AS_GIVEN = "no cast"


def level_rules(level: str, *, fp32_norms: bool | None) -> dict[str, Rule]:
    """Return the casting rule of each operation at an AMP level, by the operation's name.

    `fp32_norms` says whether all norms run in fp32. With None they follow autocast: BatchNorm and
    InstanceNorm keep their input's dtype, and other norms run in fp32.
    """
    half = level in ("O2", "O3")
    norms = Rule.FP32 if fp32_norms else Rule.HALF if half else Rule.FIRST
    families = [
        (operations.NEUTRAL | operations.FILLS, Rule.AS_GIVEN),
        (operations.LAYERS, Rule.HALF if half else Rule.AS_GIVEN),
        (operations.ARITHMETIC, Rule.HALF_PARAMETERS if half else Rule.AS_GIVEN),
        (operations.SENSITIVE - operations.LAYERS if half else (), Rule.AS_GIVEN),
        (() if half else operations.SENSITIVE, Rule.FP32),
        (operations.LOOKUPS if half else (), Rule.HALF_RESULT),
        (operations.STRICT, Rule.WIDEST),
        (operations.STRICT_IN_PLACE, Rule.FIRST),
        (operations.NORMS, Rule.FP32 if fp32_norms is None else norms),
        (operations.BATCH_NORMS, norms),
        (operations.PRODUCTS | {"prelu"}, Rule.HALF),
        (operations.LOSSES | operations.FP32_ONLY, Rule.FP32),
    ]
    return {name: rule for family, rule in families for name in family}


# The rules where autocast is off. They keep losses in fp32, and give one dtype to the operands of
# calls that would otherwise raise.
UNCAST_RULES = {
    **dict.fromkeys(operations.PRODUCTS | operations.NORMS | operations.STRICT, Rule.WIDEST),
    **dict.fromkeys(operations.STRICT_IN_PLACE, Rule.FIRST),
    **dict.fromkeys(operations.LOSSES | operations.FP32_ONLY, Rule.FP32),
    "prelu": Rule.WIDEST,
}

# PyTorch turns a mode off while it handles a call. These Python functions run with the mode on
# again, so that the operations inside them are cast too.
_RUN_INSIDE_MODE = (*BACKWARD, "multi_head_attention_forward")


class CastingMode(TorchFunctionMode):
    """A torch function mode that runs each operation in the dtype that its rule gives.

    Args:
        dtype: The half dtype.
        rules: The level's rule for each operation, by name.
        white_rules: The rules inside white-listed modules.
        listed: The rules for operations that the white or black list names. They override both.
        emulated: The operations that round their operands to half, compute in fp32 and return half,
            as tensor cores do.
    """

    def __init__(
        self,
        device_type: str,
        dtype: torch.dtype,
        rules: Mapping[str, Rule],
        white_rules: Mapping[str, Rule],
        listed: Mapping[str, Rule],
        emulated: frozenset[str],
    ) -> None:
        super().__init__()
        self.device_type = device_type
        self.dtype = dtype
        self.rules = {**rules, **listed}
        self.white_rules = {**white_rules, **listed}
        self.emulated = emulated
        self.listed = frozenset(listed)
        self.ran = dict.fromkeys(listed, False)
        # Caches the half copies of parameters during a forward pass, since a recurrent cell uses
        # its weights many times. None outside a forward pass.
        self.copies: dict[tuple[int, ...], tuple[Tensor, Tensor]] | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if (
            name in _RUN_INSIDE_MODE
            and name not in self.listed
            and not torch.compiler.is_compiling()
        ):
            return self._run_inside_mode(name, func, args, kwargs)
        if name == "tag_activation_checkpoint":  # how the compiler calls `checkpoint`
            return func(functools.partial(self._call_inside_mode, args[0]), *args[1:], **kwargs)
        if name in self.listed:
            self.ran[name] = True

        casts_to_half = torch.is_autocast_enabled(self.device_type)
        if not casts_to_half:
            rule = UNCAST_RULES.get(name)
        elif torch.is_autocast_cache_enabled():
            rule = self.white_rules.get(name)
        else:
            rule = self.rules.get(name)
        if rule is None:
            return func(*args, **kwargs)
        if kwargs.get("out") is not None or kwargs.get("inplace"):
            rule = Rule.AS_GIVEN  # a cast would send the result to a copy

        if torch.compiler.is_compiling():
            with torch.autocast(self.device_type, self.dtype, enabled=False):
                return self._run(rule, name, func, args, kwargs)
        torch.set_autocast_enabled(self.device_type, False)
        try:
            return self._run(rule, name, func, args, kwargs)
        finally:
            torch.set_autocast_enabled(self.device_type, casts_to_half)

    def _run_inside_mode(self, name: str, func: Any, args: Any, kwargs: Any) -> Any:
        """Run the body of a Python function with this mode on, so its operations are cast."""
        if not isinstance(func, types.FunctionType):
            return func(*args, **kwargs)
        casts_to_half = torch.is_autocast_enabled(self.device_type) and name not in BACKWARD
        with self, torch.autocast(self.device_type, self.dtype, enabled=casts_to_half):
            return without_dispatch(func)(*args, **kwargs)

    def _call_inside_mode(self, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        with self:
            return fn(*args, **kwargs)

    def _run(self, rule: Rule, name: str, func: Any, args: Any, kwargs: Any) -> Any:
        if name in operations.FILLS:
            args = _fill_within_range(args)
        if rule is Rule.HALF_RESULT or (rule is Rule.HALF and name in operations.LOOKUPS):
            return func(*args, **kwargs).to(self.dtype)
        if rule is Rule.HALF_PARAMETERS:
            if any(tensor.dtype == self.dtype for tensor in floats_in(args)):
                args = map_floats(self._parameter_to_half, args)
            return func(*args, **kwargs)

        dtype = self._dtype_for(rule, args, kwargs)
        if dtype is None:
            return func(*args, **kwargs)
        if name in operations.BATCH_NORMS:
            return _batch_norm(func, args, kwargs, dtype)

        emulated = dtype in HALVES and name in self.emulated
        cast = functools.partial(self._cast, dtype=dtype, widen=emulated)
        args, kwargs = map_floats(cast, (args, kwargs))
        if emulated:
            return map_floats(lambda tensor: tensor.to(dtype), func(*args, **kwargs))
        if name in operations.RECURRENT and not torch.compiler.is_compiling():
            with warnings.catch_warnings():
                # cuDNN packs the cast weights on each call, as it does under autocast.
                warnings.filterwarnings("ignore", "RNN module weights are not part of single")
                return func(*args, **kwargs)
        return func(*args, **kwargs)

    def _dtype_for(self, rule: Rule, args: Any, kwargs: Any) -> torch.dtype | None:
        """Return the dtype to which `rule` casts these operands, or None for no cast."""
        if rule is Rule.HALF:
            return self.dtype
        if rule is Rule.FP32:
            return torch.float32
        if rule is Rule.AS_GIVEN:
            return None
        if rule is Rule.FIRST:
            return args[0].dtype if args and args[0].dtype in CASTABLE else None
        dtypes = [tensor.dtype for tensor in floats_in((args, kwargs))]
        if not dtypes:
            return None
        return dtypes[0] if all(dtype == dtypes[0] for dtype in dtypes) else torch.float32

    def _parameter_to_half(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.dtype) if isinstance(tensor, nn.Parameter) else tensor

    def _cast(self, tensor: Tensor, dtype: torch.dtype, widen: bool) -> Tensor:
        """Cast one operand to `dtype`, reusing this pass's half copy if it is a parameter.

        With `widen`, the rounded values are returned in fp32. That is for an operation which a CPU
        computes in fp32 for lack of a good half kernel.
        """
        if tensor.dtype == dtype and not widen:
            return tensor
        if (
            torch.compiler.is_compiling()
            or self.copies is None
            or dtype != self.dtype
            or not isinstance(tensor, nn.Parameter)
        ):
            return tensor.to(dtype).float() if widen else tensor.to(dtype)
        key = (
            id(tensor),
            private.version(tensor),
            widen,
            torch.is_grad_enabled() and tensor.requires_grad,
        )
        if key not in self.copies:
            # The entry holds the parameter, so that Python can't reuse its id.
            self.copies[key] = (tensor, tensor.to(dtype).float() if widen else tensor.to(dtype))
        return self.copies[key][1]


def _batch_norm(func: Any, args: Any, kwargs: Any, dtype: torch.dtype) -> Any:
    """Call a batch or instance norm with its input in `dtype`, and its other tensors in fp32."""
    if not args or args[0].dtype not in CASTABLE:
        return func(*args, **kwargs)
    given = (args[1:], kwargs)
    others, named = widened = to_fp32(given)
    result = func(args[0].to(dtype), *others, **named)
    # The call has updated the fp32 copies of any half running statistics, so copy them back.
    for original, updated in zip(floats_in(given), floats_in(widened), strict=True):
        if original.dtype in HALVES and not original.requires_grad:
            original.copy_(updated)
    return result


def _fill_within_range(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Return the arguments of `masked_fill`, with a finite value clamped to the half range.

    Attention masks are often filled with -1e9, which PyTorch refuses to put in fp16.
    """
    value = args[-1]
    if isinstance(value, (int, float)) and args[0].dtype in HALVES and not math.isinf(value):
        largest = torch.finfo(args[0].dtype).max
        return (*args[:-1], min(max(value, -largest), largest))
    return args
