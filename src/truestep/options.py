"""The options of one call to `create_trainer`, as the components of a trainer receive them."""

from types import SimpleNamespace
from typing import Any

from truestep._support.checks import check_count, check_flag, check_function, check_number
from truestep.errors import InputError

FINGERPRINT_EVERY = 100


class Options(SimpleNamespace):
    """The keyword arguments of `create_trainer`, as attributes. Its signature lists them.

    Flags, numbers and functions are checked here. Each other option is checked by the component
    that it configures.
    """

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        flags = ("drop_overflow_update", "data_is_sharded", "deterministic", "compile", "sink")
        for name in (*flags, "allow_changed_data", "reproducible", "keep_freed_memory"):
            check_flag(name, getattr(self, name))
        self.deterministic: bool = self.deterministic or self.reproducible
        if options["fingerprint_every"] is None:
            self.fingerprint_every = FINGERPRINT_EVERY if self.reproducible else 0
        counts = {"gradient_accumulation_steps": 1, "max_consecutive_skips": 1}
        counts |= {"reproducible_threads": 1, "fingerprint_every": 0}
        counts |= {} if self.seed is None else {"seed": 0}
        counts |= {} if self.samples_per_step is None else {"samples_per_step": 1}
        for name, least in counts.items():
            # As a Python int: a NumPy one would hash to other seeds.
            setattr(self, name, check_count(name, getattr(self, name), least))
        if self.samples_per_step and self.gradient_accumulation_steps > 1:
            raise InputError(
                "samples_per_step contradicts gradient_accumulation_steps, which follows from it. "
                "Leave one of them out."
            )
        if self.reproducible_threads > 1 and not self.reproducible:
            raise InputError("reproducible_threads has no effect without reproducible=True.")
        check_number("timeout_seconds", self.timeout_seconds, above=0)
        if self.peak_tflops is not None:
            check_number("peak_tflops", self.peak_tflops, above=0)
        if self.skip_spikes is not None:
            check_number("skip_spikes", self.skip_spikes, above=1)
        for name in ("channels_last", "split_on_oom"):
            if (value := getattr(self, name)) != "auto" and not isinstance(value, bool):
                raise InputError(f"{name} must be True, False or 'auto', got {value!r}.")
        if self.loss_weight is not None:
            check_function("loss_weight", self.loss_weight, "the batch")
        if self.eval_step is not None:
            check_function("eval_step", self.eval_step, "(network, batch)")
