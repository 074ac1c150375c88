"""Turning the `device` option into a `Device`."""

import logging
from typing import Any

import torch

from truestep._support import launcher
from truestep.devices.accelerator import Accelerator
from truestep.devices.base import HOST, Device
from truestep.devices.cuda import Cuda, Rocm
from truestep.errors import InputError

logger = logging.getLogger("truestep")


def device_for(location: Device | torch.device | str) -> Device:
    """Return the `Device` for a `torch.device` or its name, without checking that it exists."""
    if isinstance(location, Device):
        return location
    location = torch.device(location)
    if location.type == "cpu":
        return HOST
    if location.type == "cuda":
        return Rocm(location) if torch.version.hip else Cuda(location)
    return Accelerator(location)


def resolve_device(option: Any) -> Device:
    """Return this rank's device for the `device` option, or raise an error if it is not there.

    "auto" picks CUDA or the CPU. Any other accelerator must be asked for by name.
    """
    if isinstance(option, Device):
        return option
    if option == "auto":
        option = "cuda" if torch.cuda.is_available() else "cpu"
    present = torch.accelerator.current_accelerator()
    problem = (
        "device must be 'auto', 'cpu', 'cuda', 'cuda:N' or the accelerator that PyTorch reports "
        f"(here {present or 'none'}), got {option!r}."
    )
    try:
        location = torch.device(option)
    except (RuntimeError, TypeError):
        raise InputError(problem) from None
    if location.type == "cpu":
        return HOST
    is_present = present is not None and present.type == location.type
    if not is_present and location.type != "cuda":
        raise InputError(problem)
    count = torch.accelerator.device_count() if is_present else 0
    index = launcher.device_index(count) if location.index is None else location.index
    if index >= count:
        raise InputError(
            f"device={option!r} needs GPU number {index}, and PyTorch finds {count}. Start fewer "
            "ranks, or pass device='cpu'."
        )
    if location.type != "cuda":
        logger.warning(
            "device=%r is untested: truestep drives it through torch.accelerator, as it does any "
            "accelerator.",
            location.type,
        )
    return device_for(torch.device(location.type, index))
