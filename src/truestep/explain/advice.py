"""The one setting that is most likely to speed up a profiled step, chosen by rules in order."""

import math
from collections.abc import Iterator
from typing import Any

import psutil
import torch

from truestep.devices import Device, device_for
from truestep.recipes.config.settings import Settings
from truestep.training.trainer import Trainer

NOTABLE_SHARE = 0.2
"""The share of a step from which waiting for data, for other ranks or for hooks is the advice."""
SMALL_OPERATOR_SECONDS = 150e-6
"""If an operator's forward and backward take less on average, Python's overhead dominates."""
_MOST_NEW_WORKERS = 8


def advice(profile: dict[str, Any], settings: Settings, trainer: Trainer) -> str:
    """Return a setting, as "workers=4", and then the reason for it in the lines below."""
    share = {k: v / max(profile["step_seconds"], 1e-9) for k, v in profile["seconds"].items()}
    waits = {part: share[part] for part in ("data", "reduce", "hooks")}
    longest = max(waits, key=waits.__getitem__)
    if waits[longest] >= NOTABLE_SHARE:
        setting, reason = _for_waiting(longest, share[longest], settings)
    else:
        setting, reason = next(_for_computing(profile, share, settings, trainer))
    return "\n  ".join([setting, reason, *_about_slowest_layer(profile)])


def _about_slowest_layer(profile: dict[str, Any]) -> Iterator[str]:
    for layer in profile["layers"][:1]:
        share = (layer["forward"] + layer["backward"]) / max(profile["step_seconds"], 1e-9)
        if share >= 2 * NOTABLE_SHARE:
            yield f"The layer {layer['name']} alone takes {share:.0%}, so look at it too."


def _for_waiting(part: str, share: float, settings: Settings) -> tuple[str, str]:
    if part == "hooks":
        return "fewer or rarer callbacks", f"Their hooks take {share:.0%} of the step."
    if part == "reduce":
        reason = f"The ranks spend {share:.0%} of the step exchanging or waiting for each other."
        return _larger_step(settings), f"{reason} Larger steps do that less often."
    reason = f"The step waits for its data {share:.0%} of the time."
    if settings.workers >= (cores := psutil.cpu_count() or 1):
        return "data that is cheaper to load", f"{reason} There is already a worker for each core."
    enough = math.ceil(max(settings.workers, 1) / max(1 - share, 0.01))
    return f"workers={min(enough, cores, settings.workers + _MOST_NEW_WORKERS)}", reason


def _for_computing(
    profile: dict[str, Any], share: dict[str, float], settings: Settings, trainer: Trainer
) -> Iterator[tuple[str, str]]:
    """Yield the settings that could shorten the passes and the update, with the likeliest first."""
    device, is_half = device_for(trainer.device), trainer.settings["amp_level"] != "O0"
    passes = profile["seconds"]["forward"] + profile["seconds"]["backward"]
    if is_half and not _has_half_units(device):
        yield "amp_level=O0", "This device has no half-precision hardware, so casts only cost time."
    may_sink = trainer.world_size == 1 and not (settings.sink or settings.reproducible)
    may_sink &= not any(hasattr(each, "observe_batch") for each in trainer.optimizers)  # THOR
    if may_sink and passes < SMALL_OPERATOR_SECONDS * profile["operators_per_step"]:
        yield "sink=true", "The operators are so small that starting them takes most of the time."
    if share["update"] >= 0.3:
        reason = f"The update takes {share['update']:.0%} of the step, whatever the step's size."
        yield _larger_step(settings), reason
    if not is_half and _has_half_units(device):
        yield "amp_level=O1", "The step runs in fp32, and this device is faster in half precision."
    if settings.activation_checkpointing:
        yield "activation_checkpointing=false", "It saves a forward pass, if the memory allows it."
    if not (profile["is_compiled"] or profile["replayed_steps"]):
        reason = f"The passes take {share['forward'] + share['backward']:.0%} of the step"
        yield "compile=true", f"{reason}, and the compiler fuses their small operators."
    yield f"batch_size={2 * settings.batch_size}", "Larger batches use the device better."


def _larger_step(settings: Settings) -> str:
    if settings.samples_per_step:
        return f"samples_per_step={4 * settings.samples_per_step}"
    return f"gradient_accumulation_steps={4 * settings.gradient_accumulation_steps}"


def _has_half_units(device: Device) -> bool:
    return device.has_half_units(torch.bfloat16) or device.has_half_units(torch.float16)
