"""The levels O0 to O3: which options mean what, and the passes that run under them."""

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
from truestep.precision.casting import UNCAST_RULES, Casting, Rule, level_rules
from truestep.precision.lists import Match

logger = logging.getLogger("truestep")

_LEVELS = ("O0", "O1", "O2", "O3")
_DTYPES = {
    "float16": torch.float16,
    "fp16": torch.float16,
    "bfloat16": torch.bfloat16,
    "bf16": torch.bfloat16,
}


class Precision(Stateful):
    """Runs a network's passes at an AMP level.

    The parameters stay the master weights: each operation casts what it uses, and autograd
    brings the gradient back in the parameter's dtype. Between passes the network is untouched.

    Attributes:
        is_native: Whether it casts natively. Once that is given up, it stays so.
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

        self._casting: Casting | None = None
        self._asked = check_choice("amp_casting", casting, ("auto", "native", "rules"))
        self.is_native = self._starts_native = self._choose_native(white + black)
        self._check_entries(level_was_chosen=level.lower() != "auto")
        if self.level != "O0":
            self._plan(white, black)

    def applied(self, targets: Sequence[Tensor] = ()) -> contextlib.AbstractContextManager[Any]:
        """Inside, operations run at the level. No layer casts `targets` to half."""
        if self._casting is None or self._casting.copies is not None:
            return contextlib.nullcontext()
        self._latest = self._native if self.is_native else self._rules
        return self._latest.forward(targets)

    def uncast(self) -> contextlib.AbstractContextManager[Any]:
        """For use inside `applied`: nothing in here is cast to half."""
        if self._casting is None:
            return contextlib.nullcontext()
        return torch.autocast(self._device.type, self.dtype, enabled=False)

    def remedy(self, error: Exception) -> Applied | None:
        """Cast by rules from here on, after an error about dtypes under autocast."""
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
        """Call `fn`, which is or calls the network. Its half outputs come back in fp32."""
        with self.applied():
            output = fn(*args, **kwargs)
        return to_fp32(output)

    def backward(self, loss: Tensor, gradient: Tensor | None = None) -> None:
        """`loss.backward(gradient)`, with checkpointed parts recomputed as they first ran."""
        if self._casting is None:
            torch.autograd.backward(loss, gradient)
            return
        with self._latest.backward():
            torch.autograd.backward(loss, gradient)

    def take_copies(self, wanted: Callable[[Any], bool]) -> list[tuple[Tensor, Tensor]]:
        """Forget the wanted parameters that this pass has cast. Returns each with its copy."""
        copies = self._casting.copies or {} if self._casting else {}
        return [copies.pop(key) for key, (weight, _) in list(copies.items()) if wanted(weight)]

    def report_unused(self) -> None:
        """Warn of listed operations that have not run. Other entries were checked at the start."""
        if self._casting is None:
            return
        for match in self._white + self._black:
            ran = any(self._casting.ran[name] for name in match.operations)
            if match.operations and not match.modules and not ran:
                self._warn_unmatched(match)

    def settings(self) -> dict[str, Any]:
        """The resolved options, as plain values."""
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

    def _choose_native(self, listed: list[Match]) -> bool:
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

    def _plan(self, white: list[Match], black: list[Match]) -> None:
        # A cast list replaces the level's own list: the half layers of O1, the fp32 ones of O2.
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
        self._casting = Casting(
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
        setting = scopes.Setting(self._device.type, self.dtype, self._casting, [])
        self._rules: Caster = RulesCaster(setting, by_module.items())
        self._latest = self._rules
        if self.is_native:
            edges = native.edges(
                self._network, forced, half=self.level != "O1", fp32_norms=fp32_norms
            )
            self._native: Caster = NativeCaster(
                setting, [*by_module.items(), *edges], everywhere=not only_listed
            )

    def _warn_unmatched(self, match: Match) -> None:
        warnings.warn(
            f"{match.text!r} in {match.option} matches no module or operation of the network."
            + lists.nearest_names(match, self._network),
            stacklevel=5,
        )

    def _check_entries(self, *, level_was_chosen: bool) -> None:
        idle = {"O0": self._white + self._black + self._cast, "O3": self._cast}.get(self.level, [])
        if level_was_chosen:  # "auto" may well use the lists on another device
            for option in sorted({match.option for match in idle}):
                warnings.warn(f"{option} has no effect at amp_level={self.level!r}.", stacklevel=5)
        for match in self._white + self._black + self._cast:
            if not match.modules and not match.operations:
                self._warn_unmatched(match)


def _emulated(device: Device, dtype: torch.dtype) -> frozenset[str]:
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
