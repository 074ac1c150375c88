"""The AMP levels O0 to O3: checking their options, and running passes under them."""

import contextlib
import functools
import logging
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from truestep._support.attempts import Applied
from truestep._support.checks import check_choice, check_flag
from truestep._support.floats import HALVES, to_fp32
from truestep._support.selection import Entries
from truestep._support.stateful import SavedState, Stateful
from truestep.devices import Device, device_for
from truestep.errors import InputError
from truestep.precision import lists, native, operations, scopes
from truestep.precision.casters import Caster, NativeCaster, RulesCaster
from truestep.precision.casting import UNCAST_RULES, CastingMode, Rule, level_rules
from truestep.precision.lists import EntryMatch

logger = logging.getLogger("truestep")

_LEVELS = ("O0", "O1", "O2", "O3")
_DTYPES = {
    "float16": torch.float16,
    "fp16": torch.float16,
    "bfloat16": torch.bfloat16,
    "bf16": torch.bfloat16,
}


class Precision(Stateful):
    """Runs a network's forward and backward passes at an AMP level.

    The parameters stay the master weights: each operation casts what it uses, and autograd returns
    the gradient in the parameter's dtype. Between passes the network is untouched.

    There are two ways to cast. "By rules", `CastingMode` casts each operation's operands in Python.
    "Natively", PyTorch's autocast does, helped by casts around some layers.

    Attributes:
        level: "O0" to "O3", with "auto" resolved.
        dtype: The half dtype, or float32 at O0.
        is_native: Whether casting is native. After a fallback to the rules, it stays False.
    """

    def __init__(
        self,
        network: nn.Module,
        device: Device | torch.device | str,
        *,
        level: str = "O0",
        dtype: str | torch.dtype = "auto",
        white_list: Entries = None,
        black_list: Entries = None,
        cast_list: Entries = None,
        keep_batchnorm_fp32: bool | None = None,
        casting: str = "rules",
    ) -> None:
        self._network = network
        self._device = device_for(device)
        half = _resolve_dtype(dtype, self._device)
        self.level = _resolve_level(level, half, self._device)
        self.dtype = torch.float32 if self.level == "O0" else half
        if keep_batchnorm_fp32 is not None:
            check_flag("keep_batchnorm_fp32", keep_batchnorm_fp32)
        self._keep_batchnorm_fp32 = keep_batchnorm_fp32

        self._white = lists.match_list("amp_white_list", white_list, network)
        self._black = lists.match_list("amp_black_list", black_list, network)
        self._cast = lists.match_cast_list(cast_list, network)
        white = self._white + (self._cast if self.level == "O1" else [])
        black = self._black + (self._cast if self.level == "O2" else [])
        lists.refuse_overlap(white, black)

        self._casting: CastingMode | None = None
        self._asked = check_choice("amp_casting", casting, ("auto", "native", "rules"))
        self.is_native = self._starts_native = self._choose_native(white + black)
        self._check_entries(level_was_chosen=level.lower() != "auto")
        if self.level != "O0":
            self._build_casters(white, black)

    def applied(self, targets: Sequence[Tensor] = ()) -> contextlib.AbstractContextManager[Any]:
        """Return a context in which operations run at the AMP level.

        No layer casts the tensors in `targets` to half. Inside another such context, or at O0, the
        context does nothing.
        """
        if self._casting is None or self._casting.copies is not None:
            return contextlib.nullcontext()
        self._latest_caster = self._native_caster if self.is_native else self._rules_caster
        return self._latest_caster.forward(targets)

    def uncast(self) -> contextlib.AbstractContextManager[Any]:
        """Return a context that turns casting to half off, for use inside `applied`."""
        if self._casting is None:
            return contextlib.nullcontext()
        return torch.autocast(self._device.type, self.dtype, enabled=False)

    def remedy(self, error: Exception) -> Applied | None:
        """If `error` may be due to autocast's dtypes, switch to truestep's own casts for a retry.

        Returns an `Applied` that announces or reverts the switch, or None if switching can't help.
        """
        kinds = RuntimeError | TypeError | ValueError | AssertionError
        is_candidate = isinstance(error, kinds) and not isinstance(error, InputError)
        if not (self.is_native and is_candidate and native.is_about_dtypes(error)):
            return None
        self.is_native = False
        message = (
            "Casting by rules from here on, which costs Python for each operation: under autocast "
            "the network raised %r. amp_casting='rules' says so from the start."
        )
        return Applied(
            functools.partial(logger.warning, message, str(error).strip().splitlines()[0]),
            functools.partial(setattr, self, "is_native", True),
        )

    def forward(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call `fn`, which runs the network, at the AMP level. Return its outputs in fp32."""
        with self.applied():
            output = fn(*args, **kwargs)
        return to_fp32(output)

    def backward(self, loss: Tensor, gradient: Tensor | None = None) -> None:
        """Run `loss.backward(gradient)`, with checkpointed blocks cast as in the forward pass."""
        if self._casting is None:
            torch.autograd.backward(loss, gradient)
            return
        with self._latest_caster.backward():
            torch.autograd.backward(loss, gradient)

    def take_copies(self, wanted: Callable[[Any], bool]) -> list[tuple[Tensor, Tensor]]:
        """Remove some half copies of parameters from this forward pass's cache, and return them.

        Args:
            wanted: Selects the parameters whose copies to remove.

        Returns:
            Pairs of a parameter and its half copy. Only casting by rules keeps such copies.
        """
        copies = self._casting.copies or {} if self._casting else {}
        return [copies.pop(key) for key, (weight, _) in list(copies.items()) if wanted(weight)]

    def report_unused(self) -> None:
        """Warn about each operation in the white or black list that no pass has called.

        Entries that name modules are checked when this object is made.
        """
        if self._casting is None:
            return
        for match in self._white + self._black:
            ran = any(self._casting.ran[name] for name in match.operations)
            if match.operations and not match.modules and not ran:
                self._warn_unmatched(match)

    def settings(self) -> dict[str, Any]:
        """Return the AMP options in effect as plain values, under `create_trainer`'s names."""
        return {
            "amp_level": self.level,
            "amp_dtype": str(self.dtype).removeprefix("torch."),
            "amp_casting": "native" if self._starts_native else "rules",
            "amp_white_list": [match.text for match in self._white],
            "amp_black_list": [match.text for match in self._black],
            "amp_cast_list": [match.text for match in self._cast],
            "keep_batchnorm_fp32": self._keep_batchnorm_fp32,
        }

    def shared_state(self) -> dict[str, Any]:
        return {"native_casting": self.is_native} if self._starts_native else {}

    def restore(self, saved: SavedState) -> None:
        if not {"amp_casting", "amp_level", "amp_dtype"} & saved.changed_options.keys():
            self.is_native = self._starts_native and saved.entries["native_casting"]

    def _choose_native(self, listed: list[EntryMatch]) -> bool:
        """Return whether to cast with PyTorch's autocast, and not operation by operation in Python.

        That follows `amp_casting`, or the device for "auto". Autocast can't serve a white or black
        list that names an operation: that gives False, or an error if "native" was asked for.
        """
        wanted = self._device.casts_natively if self._asked == "auto" else self._asked == "native"
        if not wanted or self.level == "O0":
            return False
        match = next((match for match in listed if match.operations), None)
        if match and self._asked == "native":
            raise InputError(
                f"amp_casting='native' contradicts the operation {match.text!r} in {match.option}, "
                "since only modules can be listed natively. List the modules that call it, or pass "
                "amp_casting='rules'."
            )
        if match:
            logger.warning(
                "Casting by rules, which costs Python for each operation, since %s names the "
                "operation %r. List modules instead, or pass amp_casting='rules'.",
                match.option,
                match.text,
            )
        return match is None

    def _build_casters(self, white: list[EntryMatch], black: list[EntryMatch]) -> None:
        """Work out the dtype of each operation and module from the level and the lists.

        This builds the caster that casts each operation in Python and, if autocast is used, the one
        for autocast. The first is always needed, as the fallback.
        """
        # A cast list replaces the level's default: the half layers at O1, the fp32 layers at O2.
        only_listed = self.level == "O1" and bool(self._cast)
        fp32_norms = self._keep_batchnorm_fp32
        if fp32_norms is None and self.level != "O1":
            fp32_norms = self.level == "O2" and not self._cast
        rules = level_rules(self.level, fp32_norms=fp32_norms)
        if only_listed:
            rules.update({name: UNCAST_RULES[name] for name in (*operations.PRODUCTS, "prelu")})

        fp32_operations = {name for match in black for name in match.operations}
        listed = {name: Rule.HALF for match in white for name in match.operations}
        listed.update(dict.fromkeys(fp32_operations, Rule.FP32))
        for name in listed:
            if name.endswith("_") and (name == "__setitem__" or not name.endswith("__")):
                raise InputError(
                    f"{name!r} works in place, so no list can change its precision. Put the "
                    "module that calls it in amp_white_list or amp_black_list instead."
                )
        self._casting = CastingMode(
            self._device.type,
            self.dtype,
            rules,
            level_rules("O3", fp32_norms=False),
            listed,
            _emulated(self._device, self.dtype),
        )
        by_module = scopes.level_scopes(
            self._network,
            half_layers=self.level != "O1",
            fp32_norms=bool(fp32_norms),
            fp32_operations=fp32_operations,
        )
        in_half = scopes.in_half_and_back if only_listed else scopes.in_half
        forced = lists.forced_modules(white, black)
        by_module |= {m: in_half if half else scopes.in_fp32 for m, half in forced.items()}
        context = scopes.CastContext(self._device.type, self.dtype, self._casting, [])
        self._rules_caster: Caster = RulesCaster(context, by_module.items())
        self._latest_caster = self._rules_caster
        if self.is_native:
            by_layer = native.layer_scopes(
                self._network, forced, half=self.level != "O1", fp32_norms=fp32_norms
            )
            self._native_caster: Caster = NativeCaster(
                context, [*by_module.items(), *by_layer], everywhere=not only_listed
            )

    def _warn_unmatched(self, match: EntryMatch) -> None:
        warnings.warn(
            f"{match.text!r} in {match.option} matches no module or operation of the network."
            + lists.nearest_names(match, self._network),
            stacklevel=5,
        )

    def _check_entries(self, *, level_was_chosen: bool) -> None:
        """Warn about lists that have no effect at this level, and entries that match nothing."""
        unused = {"O0": self._white + self._black + self._cast, "O3": self._cast}.get(
            self.level, []
        )
        if level_was_chosen:  # "auto" may well use the lists on another device
            for option in sorted({match.option for match in unused}):
                warnings.warn(f"{option} has no effect at amp_level={self.level!r}.", stacklevel=5)
        for match in self._white + self._black + self._cast:
            if not match.modules and not match.operations:
                self._warn_unmatched(match)


def _emulated(device: Device, dtype: torch.dtype) -> frozenset[str]:
    """Return the operations that compute in fp32 because the CPU lacks good half kernels."""
    if not device.is_host:
        return frozenset()
    if device.has_half_units(dtype):
        return operations.INCOMPLETE_ON_CPU
    return operations.INCOMPLETE_ON_CPU | operations.PRODUCTS


def _resolve_dtype(dtype: Any, device: Device) -> torch.dtype:
    if dtype in HALVES:
        return dtype
    name = dtype.lower() if isinstance(dtype, str) else None
    if name == "auto":
        return torch.bfloat16 if device.has_half_units(torch.bfloat16) else torch.float16
    if name not in _DTYPES:
        raise InputError(
            f"amp_dtype must be 'float16', 'bfloat16' or 'auto', but got {dtype!r}. "
            "For fp32, use amp_level='O0'."
        )
    return _DTYPES[name]


def _resolve_level(level: Any, dtype: torch.dtype, device: Device) -> str:
    name = level.upper() if isinstance(level, str) else None
    if name == "AUTO":
        name = "O1" if device.has_half_units(dtype) else "O0"
        chosen = "fp32" if name == "O0" else str(dtype).removeprefix("torch.")
        logger.info("amp_level='auto' is %s (%s) on this %s.", name, chosen, device.type.upper())
    if name not in _LEVELS:
        raise InputError(
            f"amp_level must be 'O0', 'O1', 'O2', 'O3' (with the letter O) or 'auto', "
            f"but got {level!r}."
        )
    return name
